"""These rules cover pooling. One repair serves them all: it pads the input itself, and pools with no padding."""

import math

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node
from ultra_infer_openvino.defects.neighbours import FLOATS
from ultra_infer_openvino.defects.writer import NewNodes, Writer

_INDICES = 1
"""The position of MaxPool's second output."""


def _may_have_window_outside_input(node: Node) -> bool:
    """Return whether a pool's `ceil_mode` can add a last window that starts past the end of the input."""
    if not node.attribute("ceil_mode", 0) or node.attribute("auto_pad", "NOTSET") != "NOTSET":
        return False
    kernel = node.attribute("kernel_shape", ())
    rank = len(kernel)
    strides = node.attribute("strides", [1] * rank)
    dilations = node.attribute("dilations", [1] * rank)
    pads = node.attribute("pads", [0] * (2 * rank))
    input_shape = node.shape() or ()
    sizes = input_shape[2:] or [-1] * rank  # The first two axes are the batch and the channels.

    axes = zip(sizes, kernel, strides, dilations, pads[:rank], pads[rank:], strict=False)
    for size, width, stride, dilation, pad_before, pad_after in axes:
        window = (width - 1) * dilation + 1
        # For a dynamic axis, one length for each remainder of the stride stands for all lengths.
        lengths = [size] if size >= 0 else range(window, window + stride)
        for length in lengths:
            last_start = math.ceil((pad_before + length + pad_after - window) / stride) * stride
            if last_start >= pad_before + length:
                return True
    return False


def _counts_padding_in_overhanging_window(node: Node) -> bool:
    return bool(node.attribute("ceil_mode", 0) and node.attribute("count_include_pad"))


def _is_dilated(node: Node) -> bool:
    return any(dilation > 1 for dilation in node.attribute("dilations", ()))


def _counts_padding_beside_overhang(node: Node) -> bool:
    has_padding = any(node.attribute("pads", ()))
    return has_padding and _counts_padding_in_overhanging_window(node) and not _is_dilated(node)


def _has_misplaced_indices(node: Node) -> bool:
    if not node.output(_INDICES):
        return False
    return bool(node.attribute("storage_order")) or node.attribute("auto_pad").startswith("SAME")


def pool_in_floats(node: Node) -> NewNodes:
    """Repair a MaxPool of 8-bit integers, by pooling them as float32.

    The engine gives a wrong index for a window that holds only the lowest value of its type. No 8-bit integer is the
    lowest float32, so no such window is left.
    """
    new = Writer(node)
    maxima, indices = new.again([new.barrier(new.cast(node.input(0), np.float32))])
    return new.giving(new.cast(maxima, new.dtype), indices)


def pad_before_pooling(node: Node) -> NewNodes:
    """Repair a pool, by padding the input so that whole windows cover it."""
    dtype = node.dtype()
    if node.opset < 11 or dtype is None:
        return None
    new = Writer(node)
    values = node.proto.input[0]
    before, after, overhang = _write_padding(new)
    all_after = new.op("Add", after, overhang)

    def pool(padded: str) -> list[str]:
        return new.again([padded], auto_pad=None, pads=None, ceil_mode=None, storage_order=None)

    if node.op_type == "MaxPool":
        lowest = -np.inf if dtype in FLOATS else np.iinfo(dtype).min
        maxima, *indices = pool(new.barrier(new.pad_image(values, before, all_after, new.number(lowest))))
        if not node.output(_INDICES):
            return new.giving(maxima)
        # Padding wins only a tie at the lowest value, and then stands for the element that is nearest to it.
        pads = new.op("Concat", [0, 0], before, [0, 0], all_after, axis=0)
        padded_indices = new.op("Pad", _write_element_indices(new), pads, mode="edge")
        return new.giving(maxima, new.op("Gather", new.op("Reshape", padded_indices, [-1]), indices[0]))

    zero = new.number(0)
    if node.op_type == "LpPool":
        return new.giving(*pool(new.barrier(new.pad_image(values, before, all_after, zero))))

    ones = new.op("Expand", new.number(1), new.op("Shape", values))
    counted = new.pad_image(ones, before, after, new.number(node.attribute("count_include_pad")))
    no_padding = [0] * len(node.attribute("kernel_shape"))
    (share_counted,) = pool(new.barrier(new.pad_image(counted, no_padding, overhang, zero)))
    (mean,) = pool(new.barrier(new.pad_image(values, before, all_after, zero)))
    return new.giving(new.op("Div", mean, share_counted))


def _write_padding(new: Writer) -> tuple[str, str, str]:
    """Write each spatial axis's padding at the start and at the end, and how far the last window overhangs that."""
    node = new.node
    kernel = np.array(node.attribute("kernel_shape"), np.int64)
    rank = len(kernel)
    strides = np.array(node.attribute("strides", [1] * rank), np.int64)
    windows = (kernel - 1) * node.attribute("dilations", 1) + 1
    sizes = new.sizes(node.proto.input[0], range(2, 2 + rank))
    none = new.op("Identity", [0] * rank)

    def round_down_to_stride(positions: str) -> str:
        return new.op("Mul", new.op("Div", positions, strides), strides)

    if node.attribute("auto_pad").startswith("SAME"):
        last_start = round_down_to_stride(new.op("Sub", sizes, 1))
        total = new.at_least(new.op("Sub", new.op("Add", last_start, windows), sizes), 0)
        half = new.op("Div", total, 2)
        rest = new.op("Sub", total, half)
        return (half, rest, none) if node.attribute("auto_pad") == "SAME_UPPER" else (rest, half, none)

    before, after = np.array(node.attribute("pads", [0] * (2 * rank)), np.int64).reshape(2, rank)
    overhang = none
    if node.attribute("ceil_mode", 0):
        last_whole_start = new.op("Add", sizes, before + after - windows)
        last_start = round_down_to_stride(new.op("Add", last_whole_start, strides - 1))
        starts_inside = new.op("Less", last_start, new.op("Add", sizes, before))
        overhang = new.op("Where", starts_inside, new.op("Sub", last_start, last_whole_start), 0)
    return new.op("Identity", before), new.op("Identity", after), overhang


def _write_element_indices(new: Writer) -> str:
    """Write a tensor like the input, in which each element is its own index, counted as `storage_order` says."""
    values = new.node.proto.input[0]
    spatial_axes = list(range(2, 2 + len(new.node.attribute("kernel_shape"))))
    axis_order = [0, 1, *(reversed(spatial_axes) if new.node.attribute("storage_order") else spatial_axes)]
    indices = new.reshape(new.op("Range", 0, new.op("Size", values), 1), new.sizes(values, axis_order))
    return new.op("Transpose", indices, perm=axis_order)


RULES = (
    ui.Defect(
        "MaxPool",
        "it gives a channel's first index for a window that holds only the lowest integer",
        when=lambda node: node.output(_INDICES) and node.dtype() in ("int8", "uint8"),
        repair=pool_in_floats,
    ),
    ui.Defect(
        "MaxPool",
        "it keeps a last window that lies wholly outside the input",
        when=_may_have_window_outside_input,
        repair=pad_before_pooling,
    ),
    ui.Defect(
        "MaxPool",
        "where it gives indices, it mishandles storage_order and auto_pad",
        when=_has_misplaced_indices,
        repair=pad_before_pooling,
    ),
    ui.Defect(
        "AveragePool",
        "it divides by the wrong count where a dilated window overhangs the padding",
        when=lambda node: _counts_padding_in_overhanging_window(node) and _is_dilated(node),
    ),
    ui.Defect(
        "AveragePool",
        "it counts what overhangs the padding as padding",
        when=_counts_padding_beside_overhang,
        repair=pad_before_pooling,
    ),
    ui.Defect(
        "LpPool",
        "it scales up the norm of a window that overhangs the input",
        when=lambda node: node.attribute("ceil_mode", 0),
        repair=pad_before_pooling,
    ),
)
