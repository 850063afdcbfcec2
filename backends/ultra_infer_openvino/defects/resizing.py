"""These rules cover resampling. The repair for Resize gathers and weighs each element's neighbours, axis by axis."""

import math

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node
from ultra_infer_openvino.defects.neighbours import FLOATS, output_shape
from ultra_infer_openvino.defects.writer import NewNodes, Writer

# The positions of Resize's inputs, from version 11 on.
_SCALES, _SIZES = 2, 3

_COORDINATE_MODES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
"""The modes that the engine knows. The repair knows these, and half_pixel_symmetric."""


def _is_given_sizes(node: Node) -> bool:
    return bool(node.input(_SIZES)) and node.shape(_SIZES) != (0,)


def _keeps_aspect_ratio(node: Node) -> bool:
    """The policy applies only to a Resize that is given sizes, and not scales."""
    return node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch" and _is_given_sizes(node)


def _resized_axes(node: Node) -> list[int]:
    rank = len(node.shape() or ())
    return [axis % rank for axis in node.attribute("axes", range(rank))] if rank else []


def _known_scales(node: Node) -> list[float | None]:
    """Return the scale of each of the resized axes, or None for one that depends on the call."""
    axes = _resized_axes(node)
    stored = node.constant(_SIZES if _is_given_sizes(node) else _SCALES)
    if stored is not None and not _is_given_sizes(node):
        return [float(scale) for scale in stored]
    lengths, new_lengths = node.shape() or (), output_shape(node)
    if new_lengths is None or not _is_given_sizes(node):
        return [None] * len(axes)
    return [new_lengths[axis] / lengths[axis] if min(new_lengths[axis], lengths[axis]) > 0 else None for axis in axes]


def _is_power_of_two(scale: float | None) -> bool:
    return scale is not None and math.frexp(scale)[0] == 0.5


def _may_round_a_tie_wrongly(node: Node) -> bool:
    if node.opset < 11 or node.attribute("mode") != "nearest":
        return False
    mode = node.attribute("coordinate_transformation_mode")
    scales = _known_scales(node)
    if mode == "asymmetric" and node.attribute("nearest_mode") == "floor":
        # This is what PyTorch exports, and with a dynamic scale it rounds as the engine does.
        return any(scale is not None and not scale.is_integer() and not _is_power_of_two(scale) for scale in scales)
    return mode == "align_corners" or not all(_is_power_of_two(scale) for scale in scales)


def _may_be_cubic_on_outer_axes(node: Node) -> bool:
    """The engine's cubic kernel is for the last two axes of a tensor of two or four."""
    if node.opset < 11 or node.attribute("mode") != "cubic":
        return False
    rank = len(node.shape() or ())
    scales = dict(zip(_resized_axes(node), _known_scales(node), strict=False))
    outer_scales = [scale for axis, scale in scales.items() if axis < rank - 2]
    return rank not in (0, 2, 4) or any(scale not in (1, None) for scale in outer_scales)


def _resizes_batch_or_channels(node: Node) -> bool:
    if node.opset < 11 or len(node.shape() or ()) < 4:
        return False
    scales = dict(zip(_resized_axes(node), _known_scales(node), strict=False))
    return any(scales.get(axis) not in (1, None) for axis in (0, 1))


def state_adaptive_sampling(node: Node) -> NewNodes:
    """Repair RoiAlign, by stating ONNX's default for `sampling_ratio`."""
    new = Writer(node)
    return new.giving(*new.again(node.proto.input, sampling_ratio=0))


def resize_axis_by_axis(node: Node) -> NewNodes:
    """Repair Resize, by working out for one axis at a time which elements to take, and with which weights."""
    mode = node.attribute("coordinate_transformation_mode")
    is_filtered = node.attribute("antialias", 0) and node.attribute("mode") != "nearest"
    axes = _resized_axes(node)
    if not axes or is_filtered or _keeps_aspect_ratio(node) or mode not in (*_COORDINATE_MODES, "half_pixel_symmetric"):
        return None
    is_nearest = node.attribute("mode") == "nearest"
    if not is_nearest and node.dtype() not in FLOATS:
        return None

    new = Writer(node)
    values = node.proto.input[0]
    for index, (axis, scale) in enumerate(zip(axes, _known_scales(node), strict=True)):
        if scale == 1 and mode != "tf_half_pixel_for_nn":
            continue
        length = new.cast(new.sizes(node.proto.input[0], axis), np.float32)
        positions = _write_source_positions(new, index, length)
        if is_nearest:
            values = _take(new, values, axis, length, _round_to_nearest(new, positions))
        else:
            values = _interpolate(new, values, axis, length, positions)
    return new.giving(new.op("Identity", values))


def _write_source_positions(new: Writer, index: int, length: str) -> str:
    """Write where in the input each element of the output lies, for the resized axis at `index`.

    The scale is kept as a fraction, so that a position takes a single division, and one that is a tie is exactly so.
    """
    node = new.node
    if _is_given_sizes(node):
        new_length = new.cast(new.op("Gather", node.input(_SIZES), index), np.float32)
        numerator, denominator = new_length, length
    else:
        numerator, denominator = new.op("Gather", node.input(_SCALES), index), new.op("Identity", 1.0)
        new_length = new.op("Floor", new.op("Mul", length, numerator))
    targets = new.cast(new.op("Range", np.int32(0), new.cast(new_length, np.int32), np.int32(1)), np.float32)

    mode = node.attribute("coordinate_transformation_mode")
    if mode == "align_corners":
        last_target = new.op("Max", new.op("Sub", new_length, 1.0), 1.0)
        return new.divide(new.op("Mul", targets, new.op("Sub", length, 1.0)), last_target)
    if mode == "asymmetric":
        return new.divide(new.op("Mul", targets, denominator), numerator)
    if mode == "half_pixel_symmetric":  # The middle of the output lies on the middle of the input.
        from_middle = new.op("Sub", new.op("Add", targets, 0.5), new.op("Mul", new_length, 0.5))
        middle = new.op("Mul", new.op("Sub", length, 1.0), 0.5)
        return new.op("Add", new.divide(new.op("Mul", from_middle, denominator), numerator), middle)
    centres = new.divide(new.op("Mul", new.op("Add", targets, 0.5), denominator), numerator)
    if mode == "tf_half_pixel_for_nn":
        return centres
    positions = new.op("Sub", centres, 0.5)
    if mode == "pytorch_half_pixel":
        return new.op("Where", new.op("Less", 1.0, new_length), positions, 0.0)
    return positions


def _round_to_nearest(new: Writer, positions: str) -> str:
    mode = new.node.attribute("nearest_mode")
    if mode == "round_prefer_floor":
        return new.op("Ceil", new.op("Sub", positions, 0.5))
    if mode == "round_prefer_ceil":
        return new.op("Floor", new.op("Add", positions, 0.5))
    return new.op("Floor" if mode == "floor" else "Ceil", positions)


def _clamp(new: Writer, positions: str, length: str) -> str:
    return new.op("Min", new.op("Max", positions, 0.0), new.op("Sub", length, 1.0))


def _take(new: Writer, values: str, axis: int, length: str, positions: str) -> str:
    """Write the elements at whole positions along an axis. A position past either end stands for that end."""
    return new.op("Gather", values, new.cast(_clamp(new, positions, length), np.int32), axis=axis)


def _interpolate(new: Writer, values: str, axis: int, length: str, positions: str) -> str:
    """Write the weighted sum of the two (linear) or four (cubic) elements around each position."""
    node = new.node
    is_linear = node.attribute("mode") == "linear"
    below = new.op("Floor", positions)
    neighbours = [new.op("Add", below, offset) for offset in ((0.0, 1.0) if is_linear else (-1.0, 0.0, 1.0, 2.0))]
    distances = [new.op("Abs", new.op("Sub", positions, neighbour)) for neighbour in neighbours]
    weights = [new.op("Sub", 1.0, distance) if is_linear else _cubic_weight(new, distance) for distance in distances]
    if node.attribute("exclude_outside"):
        inside = [new.op("Equal", neighbour, _clamp(new, neighbour, length)) for neighbour in neighbours]
        weights = [new.op("Where", is_inside, weight, 0.0) for is_inside, weight in zip(inside, weights, strict=True)]
        total = new.op("Sum", *weights)
        weights = [new.op("Div", weight, total) for weight in weights]

    rank = len(node.shape() or ())
    terms = []
    for neighbour, weight in zip(neighbours, weights, strict=True):
        factor = new.along(new.cast(weight, new.dtype), axis, rank)
        terms.append(new.op("Mul", _take(new, values, axis, length, neighbour), factor))
    return new.op("Sum", *terms)


def _cubic_weight(new: Writer, distance: str) -> str:
    """Write Keys' cubic convolution kernel, for a distance of up to 2."""
    a = new.node.attribute("cubic_coeff_a")

    def polynomial(*coefficients: float) -> str:
        total = new.op("Identity", coefficients[0])
        for coefficient in coefficients[1:]:
            total = new.op("Add", new.op("Mul", total, distance), coefficient)
        return total

    near, far = polynomial(a + 2, -(a + 3), 0.0, 1.0), polynomial(a, -5 * a, 8 * a, -4 * a)
    return new.op("Where", new.op("Less", distance, 1.0), near, far)


RULES = (
    ui.Defect(
        "Resize",
        "it ignores antialias",
        when=lambda node: node.attribute("antialias", 0) and node.attribute("mode") != "nearest",
    ),
    ui.Defect(
        "Resize",
        "it ignores keep_aspect_ratio_policy",
        when=_keeps_aspect_ratio,
    ),
    ui.Defect(
        "Resize",
        "it ignores exclude_outside",
        when=lambda node: node.attribute("exclude_outside", 0) and node.attribute("mode") == "cubic",
        repair=resize_axis_by_axis,
    ),
    ui.Defect(
        "Resize",
        "it lacks half_pixel_symmetric",
        when=lambda node: node.attribute("coordinate_transformation_mode") == "half_pixel_symmetric",
        repair=resize_axis_by_axis,
    ),
    ui.Defect(
        "Resize",
        "it divides by a rounded scale, so at a tie it can take the wrong neighbour",
        when=_may_round_a_tie_wrongly,
        repair=resize_axis_by_axis,
    ),
    ui.Defect(
        "Resize",
        "its cubic mode leaves the result unwritten, except on the last two axes",
        when=_may_be_cubic_on_outer_axes,
        repair=resize_axis_by_axis,
    ),
    ui.Defect(
        "Resize",
        "it fails or crashes on resizing the batch or the channels of an image",
        when=_resizes_batch_or_channels,
        repair=resize_axis_by_axis,
    ),
    ui.Defect("RoiAlign", "its max mode interpolates first", when=lambda node: node.attribute("mode") == "max"),
    ui.Defect(
        "RoiAlign",
        "it takes one sample for each bin by default, where the number should adapt",
        when=lambda node: node.attribute("sampling_ratio", -1) < 0 and node.attribute("mode") == "avg",
        repair=state_adaptive_sampling,
    ),
)
