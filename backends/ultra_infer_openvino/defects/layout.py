"""These rules cover the operators that only rearrange values."""

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement, expand
from ultra_infer_openvino.defects.neighbours import depends_on_the_call
from ultra_infer_openvino.defects.writer import NewNodes, Writer


def _has_computed_repeats(node: Node) -> bool:
    """Only the oldest version of Tile has a third input, and its second means something else."""
    return bool(node.input(1)) and not node.input(2) and node.constant(1) is None


def _may_both_pad_and_crop(node: Node) -> bool:
    if node.attribute("mode") != "constant" or not node.input(1):
        return False
    pads = node.constant(1)
    return pads is None or bool((pads < 0).any() and (pads > 0).any())


def _may_split_unevenly(node: Node) -> bool:
    if not node.attribute("num_outputs", 0):
        return False
    shape = node.shape()
    return shape is None or shape[node.attribute("axis")] < 0


def pad_then_crop(node: Node) -> NewNodes:
    """Repair Pad, by applying its positive amounts first, and its negative ones, which crop, in a second Pad."""
    new = Replacement(node)
    values, pads, *other_inputs = node.proto.input
    is_negative = new.op("Less", pads, 0)
    positive_pads = new.op("Where", is_negative, 0, pads)
    (padded,) = new.again([values, positive_pads, *other_inputs])
    negative_pads = new.op("Where", is_negative, pads, 0)
    return new.giving(*new.again([padded, negative_pads, *other_inputs]))


def tile_by_broadcast(node: Node) -> NewNodes:
    """Repair Tile, by broadcasting along one axis at a time. The engine fails at the rank that all at once would need.

    For its first axis, a tensor of [a, b] is reshaped to [1, a, b], expanded to [r, a, b], and reshaped to [r * a, b].
    """
    known_shape = node.shape(0)
    if known_shape is None:
        return None
    new = Writer(node)
    rank = len(known_shape)
    values, repeats = node.proto.input
    for axis in range(rank):
        count = new.op("Gather", repeats, [axis])
        is_this_axis = np.arange(rank) == axis
        new_shape = new.op("Mul", new.op("Shape", values), new.op("Where", is_this_axis, count, 1))
        copies = new.op("Concat", count, [1] * (rank - axis), axis=0)
        values = new.reshape(new.op("Expand", new.unsqueeze(values, [axis]), copies), new_shape)
    return new.giving(new.op("Identity", values))


def split_by_slices(node: Node) -> NewNodes:
    """Repair Split, by slicing. Each part has the length of the axis over their number, rounded up, but the last."""
    new = Writer(node)
    values, axis, count = node.proto.input[0], node.attribute("axis"), node.attribute("num_outputs")
    part_length = new.op("Div", new.op("Add", new.sizes(values, [axis]), count - 1), count)
    bounds = [new.op("Mul", part_length, index) for index in range(count + 1)]
    return new.giving(*(new.op("Slice", values, bounds[index], bounds[index + 1], [axis]) for index in range(count)))


def fill_by_selecting(node: Node) -> NewNodes:
    """Repair Pad, by padding with zeros and then putting the value where a padded mask of ones is zero."""
    new = Writer(node)
    values, pads, fill, *axes = node.proto.input
    (padded,) = new.again([values, pads, None, *axes])
    (mask,) = new.again([new.op("Expand", 1.0, new.op("Shape", values)), pads, None, *axes])
    return new.giving(new.op("Where", new.op("Less", mask, 0.5), fill, padded))


def _repeats_one_channel_of_a_dynamic_image(node: Node) -> bool:
    shape = node.shape() or ()
    return len(shape) in (4, 5) and shape[1] == 1 and min(shape) < 0 and not node.input(2)


RULES = (
    ui.Defect("SpaceToDepth", "it ignores the mode", when=lambda node: node.attribute("mode") == "CRD", repair=expand),
    ui.Defect(
        "Tile",
        "it can leave the result unwritten when the repeats are not stored",
        when=_has_computed_repeats,
        repair=tile_by_broadcast,
    ),
    ui.Defect("Pad", "it crashes on cropping more than an axis has", when=_may_both_pad_and_crop, repair=pad_then_crop),
    ui.Defect(
        "Split",
        "it fails to split a dynamic axis into unequal parts",
        when=_may_split_unevenly,
        repair=split_by_slices,
    ),
    ui.Defect(
        "Pad",
        "it ignores a value that is not stored",
        when=lambda node: node.attribute("mode") == "constant" and depends_on_the_call(node, 2),
        repair=fill_by_selecting,
    ),
    ui.Defect(
        "Tile",
        "it mixes up its memory layouts where a dynamic image has one channel",
        when=_repeats_one_channel_of_a_dynamic_image,
        repair=tile_by_broadcast,
    ),
)
