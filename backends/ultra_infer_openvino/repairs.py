"""Other ways to write a node, which OpenVINO gets right."""

import ml_dtypes
import numpy as np
import onnx

from ultra_infer.graph import Node, Replacement

Nodes = list[onnx.NodeProto] | None


def saturate_first(node: Node) -> Nodes:
    """Cast to an 8-bit float. Clip would turn NaN into a number."""
    new, limit = Replacement(node), float(ml_dtypes.finfo(np.dtype(node.output_dtype())).max)
    x = new.cast(node.input(0), np.float32)
    x = new.op("Where", new.op("Less", limit, x), limit, x)
    return new.giving(*new.again([new.op("Where", new.op("Less", x, -limit), -limit, x)]))


def compare_reversed(node: Node) -> Nodes:
    new = Replacement(node)
    return new.giving(new.op(node.op_type.replace("Greater", "Less"), *reversed(node.proto.input)))


def keep_infinity(node: Node) -> Nodes:
    """ReduceMax and ReduceMin: a second reduction finds where there is nothing but the infinity to start from."""
    new, sign = Replacement(node), -1 if node.op_type == "ReduceMax" else 1
    start = np.array(sign * np.inf, node.dtype())
    x, *axes = node.proto.input
    (result,) = new.again([x, *axes])
    others = new.cast(new.op("Not", new.op("Equal", x, start)), np.float32)
    (any_other,) = new.again([others if sign < 0 else new.op("Neg", others), *axes])
    return new.giving(new.op("Where", new.op("Greater" if sign < 0 else "Less", any_other, 0.0), result, start))


def round_first(node: Node) -> Nodes:
    """QuantizeLinear. Before a DequantizeLinear it stays as it is, so that the pair becomes an int8 kernel."""
    x, scale, zero = node.proto.input
    shape, scales = node.shape(0), node.shape(1)
    paired = not node.is_result() and all(user.op_type == "DequantizeLinear" for user, _ in node.consumers())
    computed = node.producer(1) is not None and node.constant(1) is None  # Its last bit would decide the ties.
    if (
        paired
        or computed
        or shape is None
        or scales is None
        or node.dtype(0) != node.dtype(1)
        or node.attribute("block_size")
    ):
        return None
    new, step = Replacement(node), scale
    if scales not in ((), (1,)):
        axis = node.attribute("axis", 1) % len(shape)
        step = new.op("Reshape", scale, [-1] + [1] * (len(shape) - axis - 1))
    return new.giving(*new.again([new.op("Mul", new.op("Round", new.op("Div", x, step)), step), scale, zero]))


def pad_then_crop(node: Node) -> Nodes:
    new = Replacement(node)
    x, pads, *rest = node.proto.input
    negative = new.op("Less", pads, 0)
    (padded,) = new.again([x, new.op("Where", negative, 0, pads), *rest])
    return new.giving(*new.again([padded, new.op("Where", negative, pads, 0), *rest]))


def tile_by_broadcast(node: Node) -> Nodes:
    """Gives each axis a twin of size one, expands the twins, and merges each pair."""
    if node.shape(0) is None:
        return None
    new, rank = Replacement(node), len(node.shape(0) or ())
    x, repeats = node.proto.input
    shape, ones = new.op("Shape", x), [1] * rank
    zeros = {"allowzero": 1} if node.opset >= 14 else {}

    def woven(even: str | list[int], odd: str | list[int]) -> str:
        columns = [new.op("Reshape", part, [rank, 1]) for part in (even, odd)]
        return new.op("Reshape", new.op("Concat", *columns, axis=1), [2 * rank])

    spread = new.op("Expand", new.op("Reshape", x, woven(ones, shape), **zeros), woven(repeats, ones))
    return new.giving(new.op("Reshape", spread, new.op("Mul", shape, repeats), **zeros))
