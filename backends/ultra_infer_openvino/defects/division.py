"""These rules cover quotients and remainders of floats, where an error in the last bit can grow into a large one."""

import math

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node
from ultra_infer_openvino.defects.neighbours import (
    FLOATS,
    MOVERS,
    depends_on_the_call,
    reaches,
)
from ultra_infer_openvino.defects.writer import NewNodes, Writer
from ultra_infer_openvino.true_division import TRUE_DIVISION

_STEP_FUNCTIONS = frozenset(
    {"ArgMax", "ArgMin", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "Less", "LessOrEqual"}
    | {"Mod", "NonZero", "OneHot", "Range", "Round", "Shrink", "Sign", "ThresholdedRelu"}
)
"""The operators whose result jumps where an input passes some value."""

_KEEP_EXACT_VALUES = MOVERS | {"Abs", "Add", "Cast", "Clip", "Div", "Max", "Min", "Mul", "Neg", "Relu", "Sub", "Sum"}
"""The operators that make a round number of a round number, which may then be just where a result jumps."""

_MOST_LONG_DIVISION_STEPS = 1024
"""The exponents of float32 span 277, and long division goes up and down them once."""


def _is_step_function(node: Node) -> bool:
    if node.op_type in ("Cast", "CastLike"):
        return node.output_dtype() not in FLOATS
    return node.op_type in _STEP_FUNCTIONS


def _quotient_must_be_exact(node: Node) -> bool:
    if node.dtype() not in FLOATS or TRUE_DIVISION in node.stem:
        return False
    return any(_is_step_function(reader) for reader in reaches(node, through=_KEEP_EXACT_VALUES))


def divide_exactly(node: Node) -> NewNodes:
    """Repair Div, by marking it as a true division."""
    new = Writer(node)
    dividend, divisor = node.proto.input
    if not depends_on_the_call(node, 0):  # Fused into the divisor's own kernel, the operands would be swapped.
        divisor = new.barrier(divisor)
    return new.giving(new.divide(dividend, divisor))


def remainder_by_long_division(node: Node) -> NewNodes:
    """Repair Mod on floats by binary long division, in which every step is exact.

    The divisor is doubled until it is over half of the remainder. Then it is subtracted if it fits, and halved.
    """
    new = Writer(node)
    dividend, divisor = (new.cast(name, np.float32) for name in node.proto.input)
    dividend_size, divisor_size = new.op("Abs", dividend), new.op("Abs", divisor)
    is_defined = new.op("And", new.op("Less", dividend_size, math.inf), new.op("Less", 0.0, divisor_size))
    first_remainder = new.op("Reshape", new.op("Where", is_defined, dividend_size, 0.0), [-1])
    least_step = new.op("Reshape", new.op("Where", is_defined, divisor_size, 1.0), [-1])

    def take_a_step(_count: str, _going_on: str, remainder: str, step: str) -> list[str]:
        rest = new.op("Sub", remainder, step)
        is_last_fit = new.op("Less", rest, step)
        next_remainder = new.op(
            "Where", new.op("And", is_last_fit, new.op("Not", new.op("Less", rest, 0.0))), rest, remainder
        )
        smaller_step = new.op("Max", new.op("Mul", step, 0.5), least_step)
        next_step = new.op("Where", is_last_fit, smaller_step, new.op("Mul", step, 2.0))
        is_unfinished = new.cast(new.op("Not", new.op("Less", next_remainder, least_step)), np.float32)
        return [new.op("Less", 0.0, new.op("ReduceSum", is_unfinished, keepdims=0)), next_remainder, next_step]

    body = new.loop_body(take_a_step, [("float32", 1)] * 2)
    flat_size, _ = new.op_n(2, "Loop", _MOST_LONG_DIVISION_STEPS, np.True_, first_remainder, least_step, body=body)
    size = new.reshape(flat_size, new.op("Shape", is_defined))
    remainder = new.op("Where", new.op("Less", dividend, 0.0), new.op("Neg", size), size)
    if not node.attribute("fmod"):  # The result then has the sign of the divisor.
        has_other_sign = new.op("Less", new.op("Mul", new.op("Sign", remainder), divisor), 0.0)
        remainder = new.op("Where", has_other_sign, new.op("Add", remainder, divisor), remainder)
    return new.giving(new.cast(new.op("Where", is_defined, remainder, math.nan), new.dtype))


RULES = (
    ui.Defect(
        "Div",
        "it multiplies by the reciprocal, so a quotient that should be whole can round to the next number",
        when=_quotient_must_be_exact,
        repair=divide_exactly,
    ),
    ui.Defect(
        "Mod",
        "it takes the remainder of floats from a rounded quotient",
        when=lambda node: node.dtype() in ("float16", "bfloat16", "float32"),
        repair=remainder_by_long_division,
    ),
)
