"""These rules cover quantising, and the kernels for 8-bit integers."""

import ultra_infer as ui
from ultra_infer.graph import SATURATION, Node, Replacement
from ultra_infer_openvino.defects.writer import NewNodes

_ZERO_POINT = 2


def _may_have_odd_zero_point(node: Node) -> bool:
    if not node.input(_ZERO_POINT) or "int" not in (node.dtype(_ZERO_POINT) or ""):
        return False
    zero_point = node.constant(_ZERO_POINT)
    return zero_point is None or bool((zero_point.astype(int) % 2).any())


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


RULES = (
    SATURATION,
    ui.Defect(
        "QuantizeLinear",
        "it adds the zero point before it rounds, so a value halfway between two steps can go the other way",
        when=_may_have_odd_zero_point,
        repair=round_before_quantising,
        warn=True,
    ),
    ui.Defect("DynamicQuantizeLinear", "it rounds ties the other way, and can give a scale of zero", warn=True),
)
