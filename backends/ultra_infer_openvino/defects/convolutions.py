"""These rules cover convolutions."""

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node
from ultra_infer_openvino.defects.neighbours import depends_on_the_call, other_summands, post_operations
from ultra_infer_openvino.defects.writer import NewNodes, Writer, keep_apart

_WEIGHTS, _BIAS = 1, 2


def _has_implied_padding(node: Node) -> bool:
    return bool(node.attribute("output_shape", ())) or node.attribute("auto_pad").startswith("SAME")


def crop_full_result(node: Node) -> NewNodes:
    """Repair ConvTranspose, by working out the padding that its attributes imply, and cropping that from the result.

    If the padding is odd, only SAME_UPPER crops more at the end than at the start.
    """
    weights_shape = node.shape(_WEIGHTS)
    if weights_shape is None or min(weights_shape[2:]) < 0:
        return None
    rank = len(weights_shape) - 2
    crops_more_at_end = node.attribute("auto_pad") == "SAME_UPPER"
    new = Writer(node)
    wanted_sizes = node.attribute("output_shape", [])[-rank:]
    if not wanted_sizes:  # The result is then as long as the input times the stride, whatever that length is.
        windows = (np.array(weights_shape[2:]) - 1) * node.attribute("dilations", 1) + 1
        excess = np.maximum(windows + node.attribute("output_padding", 0) - node.attribute("strides", 1), 0)
        at_start = excess // 2 if crops_more_at_end else excess - excess // 2
        pads = [*at_start.tolist(), *(excess - at_start).tolist()]
        return new.giving(*new.again(node.proto.input, auto_pad=None, pads=pads))
    if node.opset < 11:
        return None

    (full,) = new.again(node.proto.input[:_BIAS], auto_pad=None, pads=None, output_shape=None)
    spatial_axes = list(range(2, 2 + rank))
    full_sizes = new.sizes(full, spatial_axes)
    surplus = new.at_least(new.op("Sub", full_sizes, wanted_sizes), 0)
    starts = new.op("Div", new.op("Add", surplus, 0 if crops_more_at_end else 1), 2)
    padded = new.pad_image(full, [0] * rank, new.at_least(new.op("Sub", wanted_sizes, full_sizes), 0), new.number(0))
    result = new.op("Slice", padded, starts, new.op("Add", starts, wanted_sizes), spatial_axes)
    if bias := node.input(_BIAS):
        result = new.op("Add", result, new.along(bias, axis=1, rank=rank + 2))
    return new.giving(result)


def _is_summed_from_one_dynamic_channel(node: Node) -> bool:
    weights_shape = node.stored_shape(_WEIGHTS)
    if node.attribute("group") != 1 or not weights_shape or weights_shape[1] != 1:
        return False
    fused_nodes = [node, *post_operations(node)]
    summands = other_summands(fused_nodes[-1])
    if not any(depends_on_the_call(reader, position) for reader, position in summands):
        return False
    shape = node.shape()
    return not shape or min(shape) < 0


def _has_one_channel_that_is_expanded(node: Node) -> bool:
    is_expanded = any(reader.op_type == "Expand" and position == 0 for reader, position in node.consumers())
    if not is_expanded:
        return False
    weights_shape = node.shape(_WEIGHTS)
    return not weights_shape or weights_shape[1] == 1


RULES = (
    ui.Defect(
        "ConvTranspose",
        "it misplaces or ignores the padding that output_shape and auto_pad imply",
        when=_has_implied_padding,
        repair=crop_full_result,
    ),
    ui.Defect(
        "Conv",
        "it fuses a sum into the convolution of one dynamic channel, and gets that wrong for a small image",
        when=_is_summed_from_one_dynamic_channel,
        repair=keep_apart,
    ),
    ui.Defect(
        "ConvTranspose",
        "it mixes up its memory layouts where a result of one channel is expanded",
        when=_has_one_channel_that_is_expanded,
        repair=keep_apart,
    ),
)
