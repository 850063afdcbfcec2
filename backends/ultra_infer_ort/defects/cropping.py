"""A repair for Resize in the mode `tf_crop_and_resize`. It samples one axis at a time, with Gather."""

import numpy as np
import onnx

from ultra_infer.graph import Node, Replacement
from ultra_infer_ort.defects.tracing import stored
from ultra_infer_ort.defects.writing import along_axes

_ROI, _SIZES = 1, 3
_FILTER_RADIUS = {"linear": 1, "cubic": 2}

_ROUNDINGS = {
    "round_prefer_floor": (-0.5, "Ceil"),
    "round_prefer_ceil": (0.5, "Floor"),
    "floor": (0.0, "Floor"),
    "ceil": (0.0, "Ceil"),
}
"""For each `nearest_mode`, what to add to a position, and the operator that then rounds it."""


def crop_axis_by_axis(node: Node) -> list[onnx.NodeProto] | None:
    """Return nodes that crop and resize, or None if the rank is not known or integers would be interpolated."""
    shape, dtype = node.shape(0), node.dtype()
    is_nearest = node.attribute("mode") == "nearest"
    if shape is None or dtype is None or not (is_nearest or "float" in dtype):
        return None
    new = Replacement(node)
    rank = len(shape)
    axes = [axis % rank for axis in node.attribute("axes", range(rank))]
    lengths = new.cast(new.op("Gather", new.op("Shape", node.input(0)), axes), np.float64)
    new_lengths = new.cast(_write_new_lengths(new, node, axes), np.float64)
    region = new.cast(node.input(_ROI), np.float64)

    values = node.proto.input[0]
    is_outside = new.op("Identity", np.False_)
    for index, axis in enumerate(axes):
        if _stays_as_it_is(node, index, len(axes), shape[axis]):
            continue
        length, new_length = new.op("Gather", lengths, index), new.op("Gather", new_lengths, index)
        start, end = new.op("Gather", region, index), new.op("Gather", region, len(axes) + index)
        last = new.op("Sub", length, np.float64(1))
        positions = _write_positions(new, last, new_length, start, end)
        # With these axes added, what has a value for each position broadcasts along the axis.
        if later_axes := range(1, rank - axis):
            positions = along_axes(new, node, "Unsqueeze", positions, later_axes)
        last = new.cast(last, np.float32)

        if is_nearest:
            offset, rounding = _ROUNDINGS[node.attribute("nearest_mode")]
            # In float32, adding the offset could round a position that lies just beside a tie.
            rounded = new.op(rounding, new.op("Add", new.cast(positions, np.float64), np.float64(offset)))
            nearest = _write_indices(new, new.cast(rounded, np.float32), last)
            values = new.op("Gather", values, new.op("Reshape", nearest, [-1]), axis=axis)
        else:
            shrinkage = new.cast(new.op("Div", length, new_length), np.float32)
            values = _write_interpolation(new, node, values, axis, positions, last, shrinkage)
        is_outside = new.op("Or", is_outside, _write_is_outside(new, positions, last))

    filler = np.array(node.attribute("extrapolation_value")).astype(dtype)
    return new.giving(new.op("Where", is_outside, filler, values))


def _write_new_lengths(new: Replacement, node: Node, axes: list[int]) -> str:
    """Write the result's length along each of the axes. Unless the sizes state them, a simpler Resize tells."""
    if node.input(_SIZES) and node.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
        return node.proto.input[_SIZES]
    simpler = {"mode": "nearest", "coordinate_transformation_mode": None, "antialias": None, "exclude_outside": None}
    (resized,) = new.again(list(node.proto.input), **simpler)
    return new.op("Gather", new.op("Shape", resized), axes)


def _stays_as_it_is(node: Node, index: int, axis_count: int, length: int) -> bool:
    region, sizes = stored(node, _ROI), stored(node, _SIZES)
    if region is None or sizes is None or node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    is_whole = region[index::axis_count].tolist() == [0, 1]
    return bool(is_whole and sizes[index : index + 1].tolist() == [length])


def _write_positions(new: Replacement, last: str, new_length: str, start: str, end: str) -> str:
    """Write where in the input each element of the result lies. A single element lies in the region's middle."""
    zero, one = np.float64(0), np.float64(1)
    is_single = new.cast(new.op("Less", new_length, np.float64(2)), np.float64)
    steps = new.op("Add", new.op("Range", zero, new_length, one), is_single)
    step_count = new.op("Add", new.op("Sub", new_length, one), new.op("Add", is_single, is_single))
    distances = new.op("Div", new.op("Mul", steps, new.op("Mul", new.op("Sub", end, start), last)), step_count)
    return new.cast(new.op("Add", new.op("Mul", start, last), distances), np.float32)


def _write_is_outside(new: Replacement, positions: str, last: str) -> str:
    return new.op("Or", new.op("Less", positions, 0.0), new.op("Greater", positions, last))


def _write_indices(new: Replacement, whole_positions: str, last: str) -> str:
    """Write positions as indices. One that lies past an end of the axis stands for that end."""
    return new.cast(new.op("Min", new.op("Max", whole_positions, 0.0), last), np.int64)


def _write_interpolation(
    new: Replacement, node: Node, values: str, axis: int, positions: str, last: str, shrinkage: str
) -> str:
    """Write the weighted sum of the elements around each position. Antialiasing widens the filter as the axis shrinks.

    The neighbours of a position lie along a new axis, just before the one that is resized.
    """
    width = new.op("Max", shrinkage, 1.0) if node.attribute("antialias") else new.op("Identity", 1.0)
    reach = new.op("Ceil", new.op("Mul", width, float(_FILTER_RADIUS[node.attribute("mode")])))
    offsets = new.op("Range", new.op("Sub", 1.0, reach), new.op("Add", reach, 1.0), 1.0)
    rank = len(node.shape(0) or ())
    offsets = along_axes(new, node, "Unsqueeze", offsets, range(1, rank - axis + 1))
    neighbours = new.op("Add", new.op("Floor", positions), offsets)

    weights = _write_filter(new, node, new.op("Div", new.op("Abs", new.op("Sub", neighbours, positions)), width))
    if node.attribute("exclude_outside"):
        weights = new.op("Where", _write_is_outside(new, neighbours, last), 0.0, weights)
    totals = along_axes(new, node, "ReduceSum", weights, [0])
    weights = new.op("Div", weights, new.op("Where", new.op("Equal", totals, 0.0), 1.0, totals))

    dtype = np.dtype(node.dtype())
    taken = new.op("Gather", values, new.op("Flatten", _write_indices(new, neighbours, last), axis=1), axis=axis)
    taken = new.op("Where", new.op("Equal", weights, 0.0), np.zeros((), dtype), taken)  # Zero times infinity is NaN.
    return along_axes(new, node, "ReduceSum", new.op("Mul", taken, new.cast(weights, dtype)), [axis], keepdims=0)


def _write_filter(new: Replacement, node: Node, distances: str) -> str:
    """Write the weight of an element at each distance: a triangle, or Keys' cubic convolution kernel."""
    if node.attribute("mode") == "linear":
        return new.op("Relu", new.op("Sub", 1.0, distances))

    def polynomial(*coefficients: float) -> str:
        total = new.op("Identity", coefficients[0])
        for coefficient in coefficients[1:]:
            total = new.op("Add", new.op("Mul", total, distances), coefficient)
        return total

    a = node.attribute("cubic_coeff_a")
    near, far = polynomial(a + 2, -a - 3, 0.0, 1.0), polynomial(a, -5 * a, 8 * a, -4 * a)
    weights = new.op("Where", new.op("Less", distances, 1.0), near, far)
    return new.op("Where", new.op("Less", distances, 2.0), weights, 0.0)
