"""These functions rewrite a node that OpenVINO gets wrong as nodes that it gets right. The defect rules name them.

Each writes its nodes with a `Replacement`: `op` adds a node, `again` adds the original operator on other inputs, and
`giving` names the result and returns all the nodes.
"""

from typing import TypeAlias

import ml_dtypes
import numpy as np
import onnx

from ultra_infer.graph import Node, Replacement

NewNodes: TypeAlias = list[onnx.NodeProto] | None
"""The nodes to put in a node's place, or None if the repair does not suit that node."""

_FIRST_OPSET_WITH_ALLOWZERO = 14


def saturate_before_cast(node: Node) -> NewNodes:
    """Repair a Cast to an 8-bit float, by first limiting the values to that type's range.

    This is done with Where, because Clip would turn NaN into a number.
    """
    new = Replacement(node)
    limit = float(ml_dtypes.finfo(np.dtype(node.output_dtype())).max)
    values = new.cast(node.input(0), np.float32)
    values = new.op("Where", new.op("Less", limit, values), limit, values)
    values = new.op("Where", new.op("Less", values, -limit), -limit, values)
    return new.giving(*new.again([values]))


def compare_with_less(node: Node) -> NewNodes:
    """Repair Greater or GreaterOrEqual, by writing `a > b` as `b < a`, which is rightly false for NaN."""
    new = Replacement(node)
    operator = node.op_type.replace("Greater", "Less")
    return new.giving(new.op(operator, *reversed(node.proto.input)))


def restore_infinity(node: Node) -> NewNodes:
    """Repair ReduceMax or ReduceMin, whose result must be infinite where they meet no other value.

    The maximum of nothing, or of only -inf, is -inf. A second reduction, over flags that mark every other value,
    finds those places. For ReduceMin the infinity is +inf, and the flags are negated so that a minimum finds them.
    """
    new = Replacement(node)
    is_maximum = node.op_type == "ReduceMax"
    infinity = np.array(-np.inf if is_maximum else np.inf, node.dtype())
    values, *axes = node.proto.input
    (reduced,) = new.again([values, *axes])

    other_value_flags = new.cast(new.op("Not", new.op("Equal", values, infinity)), np.float32)
    if is_maximum:
        (highest_flag,) = new.again([other_value_flags, *axes])
        has_other_value = new.op("Greater", highest_flag, 0.0)
    else:
        (lowest_flag,) = new.again([new.op("Neg", other_value_flags), *axes])
        has_other_value = new.op("Less", lowest_flag, 0.0)
    return new.giving(new.op("Where", has_other_value, reduced, infinity))


def round_before_quantising(node: Node) -> NewNodes:
    """Repair QuantizeLinear, by first rounding the values to multiples of the scale, which leaves no ties."""
    values, scale, zero_point = node.proto.input
    values_shape = node.shape(0)
    scale_shape = node.shape(1)
    if values_shape is None or scale_shape is None or not _can_round_first(node):
        return None

    new = Replacement(node)
    step = scale
    is_per_channel = scale_shape not in ((), (1,))
    if is_per_channel:
        axis = node.attribute("axis", 1) % len(values_shape)
        later_axis_count = len(values_shape) - axis - 1
        step = new.op("Reshape", scale, [-1] + [1] * later_axis_count)
    rounded = new.op("Mul", new.op("Round", new.op("Div", values, step)), step)
    return new.giving(*new.again([rounded, scale, zero_point]))


def _can_round_first(quantise: Node) -> bool:
    is_only_dequantised = not quantise.is_result() and all(
        reader.op_type == "DequantizeLinear" for reader, _ in quantise.consumers()
    )
    if is_only_dequantised:  # The pair must stay as it is, so that the engine makes an int8 kernel of it.
        return False
    scale_is_computed = quantise.producer(1) is not None and quantise.constant(1) is None
    if scale_is_computed:  # The last bit of such a scale would decide the ties.
        return False
    return quantise.dtype(0) == quantise.dtype(1) and not quantise.attribute("block_size")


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
    """Repair Tile, by broadcasting.

    A tensor of [a, b] is reshaped to [1, a, 1, b], expanded to [r, a, s, b], and reshaped to [r * a, s * b].
    """
    known_shape = node.shape(0)
    if known_shape is None:
        return None
    new = Replacement(node)
    rank = len(known_shape)
    ones = [1] * rank
    # Without `allowzero`, Reshape takes a size of 0 to mean "as in the input".
    reshape_attributes = {"allowzero": 1} if node.opset >= _FIRST_OPSET_WITH_ALLOWZERO else {}

    def interleave(first: str | list[int], second: str | list[int]) -> str:
        columns = [new.op("Reshape", sizes, [rank, 1]) for sizes in (first, second)]
        return new.op("Reshape", new.op("Concat", *columns, axis=1), [2 * rank])

    values, repeats = node.proto.input
    shape = new.op("Shape", values)
    with_repeat_axes = new.op("Reshape", values, interleave(ones, shape), **reshape_attributes)
    expanded = new.op("Expand", with_repeat_axes, interleave(repeats, ones))
    tiled_shape = new.op("Mul", shape, repeats)
    return new.giving(new.op("Reshape", expanded, tiled_shape, **reshape_attributes))
