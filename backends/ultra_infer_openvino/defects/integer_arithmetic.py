"""These rules cover integers, which the engine computes in 32 bits, as float32, or with saturation."""

import ultra_infer as ui
from ultra_infer.graph import Node, computing_in
from ultra_infer_openvino.defects.writer import NewNodes, Writer
from ultra_infer_openvino.integers import (
    COMPUTED_IN_FLOAT32,
    EXACT_IN_FLOAT32,
    MULTIPLICATIONS,
    NARROWED_DTYPES,
    computes_on_data,
    stores_integer_above,
)

_INT32_MAX = 2**31 - 1
_HALF_OF_INT32_RANGE = 2**30
_VALUE_BITS = 31

_WIDE_UNSIGNED = ("uint32", "uint64")

_WIDER_TYPES = {"int8": "int32", "uint8": "int32", "int16": "int32", "uint16": "int32"}
"""For each short integer, the type in which its arithmetic does not saturate."""


def _product_may_be_inexact(node: Node) -> bool:
    is_narrowed = node.dtype() in NARROWED_DTYPES
    is_int32_through_float32 = node.dtype() == "int32" and node.op_type in COMPUTED_IN_FLOAT32
    return (is_narrowed or is_int32_through_float32) and computes_on_data(node)


def _may_shift_signed_integer_too_far(node: Node) -> bool:
    if not (node.dtype() or "").startswith("int"):
        return False
    amounts = node.constant(1)
    if amounts is None:
        return True
    computed_bits = min(8 * amounts.itemsize, 32)
    is_safe = (amounts >= 0) & (amounts < computed_bits - 1)
    return not is_safe.all()


def _may_shift_all_bits_out(node: Node) -> bool:
    if node.attribute("direction") != "RIGHT" or node.dtype() not in _WIDE_UNSIGNED:
        return False
    amounts = node.constant(1)
    return amounts is None or bool((amounts >= _VALUE_BITS).any())


def _may_set_top_bit_for_a_reader(node: Node) -> bool:
    """Return whether an unsigned result may look negative in 32 bits. As an output of the model it is still right."""
    if node.output_dtype() not in _WIDE_UNSIGNED or not node.consumers():
        return False
    return node.op_type == "BitwiseNot" or ((node.dtype() or "").startswith("int") and computes_on_data(node))


def zero_after_long_shift(node: Node) -> NewNodes:
    """Repair a BitShift to the right, by giving zero where it would shift out all bits that the engine has."""
    new = Writer(node)
    (shifted,) = new.again(node.proto.input)
    return new.giving(new.op("Where", new.op("Less", node.input(1), new.number(_VALUE_BITS)), shifted, new.number(0)))


def give_a_scalar(node: Node) -> NewNodes:
    """Repair a node whose result should have no axes."""
    new = Writer(node)
    return new.giving(new.op("Reshape", *new.again(node.proto.input), []))


RULES = (
    ui.Defect(
        "*",
        "it computes integers in 32 bits, and a stored value does not fit",
        when=stores_integer_above(_INT32_MAX, NARROWED_DTYPES),
    ),
    ui.Defect(
        "Add Sub Sum",
        "it adds integers in 32 bits, and a stored value is near that limit",
        when=stores_integer_above(_HALF_OF_INT32_RANGE, NARROWED_DTYPES),
        warn=True,
    ),
    ui.Defect(
        " ".join(sorted(COMPUTED_IN_FLOAT32 - {"Clip"})),
        "it computes this on integers as float32, and a stored value is past 2**24",
        when=stores_integer_above(EXACT_IN_FLOAT32, (*NARROWED_DTYPES, "int32")),
        warn=True,
    ),
    ui.Defect(
        " ".join(MULTIPLICATIONS),
        "it computes integers in 32 bits or as float32, and a product can outgrow that",
        when=_product_may_be_inexact,
        warn=True,
    ),
    ui.Defect(
        "Abs Add Div Mul Neg Sub",
        "its short integers saturate and round, where other engines wrap around and truncate",
        when=lambda node: node.dtype() in _WIDER_TYPES,
        repair=computing_in(**_WIDER_TYPES),
    ),
    ui.Defect(
        "BitShift",
        "it mishandles negative and oversized shifts of signed integers",
        when=_may_shift_signed_integer_too_far,
    ),
    ui.Defect(
        "BitShift",
        "it shifts in at most 32 bits, and saturates where bits should be dropped",
        when=lambda node: node.attribute("direction") == "LEFT" and computes_on_data(node),
        warn=True,
    ),
    ui.Defect(
        "BitShift",
        "it fills an unsigned integer with ones if it is shifted out entirely",
        when=_may_shift_all_bits_out,
        repair=zero_after_long_shift,
    ),
    ui.Defect(
        "BitShift",
        "it shifts bytes to the right by a division that rounds",
        when=lambda node: node.attribute("direction") == "RIGHT" and node.dtype() == "uint8",
        repair=computing_in(uint8="uint32"),
    ),
    ui.Defect(
        "BitwiseNot Cast",
        "it computes wide unsigned integers as int32, and this one can look negative",
        when=_may_set_top_bit_for_a_reader,
        warn=True,
    ),
    ui.Defect(
        "BitShift",
        "it gives a vector for a shift of scalars",
        when=lambda node: node.shape(0) == node.shape(1) == (),
        repair=give_a_scalar,
    ),
)
