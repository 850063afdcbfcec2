"""Recipes for the operators that work on each element by itself."""

from typing import Any

import numpy as np
import onnx

from ultra_infer.conformance.random_graphs.draft import ANY_TYPE, FLOATS, INTEGERS, NUMBERS, UNSIGNED, Draft, Operand
from ultra_infer.conformance.random_graphs.recipes.registry import operator

_ACTIVATIONS: dict[str, dict[str, tuple[Any, ...]]] = {
    "Relu": {},
    "Sigmoid": {},
    "Tanh": {},
    "Softplus": {},
    "Softsign": {},
    "HardSwish": {},
    "Mish": {},
    "Gelu": {"approximate": ("none", "tanh")},
    "LeakyRelu": {"alpha": (0.1, 0.0, 1.0, 2.5, -0.5)},
    "Elu": {"alpha": (0.5, 2.0, -1.0)},
    "Celu": {"alpha": (0.5, 2.0)},
    "Selu": {"alpha": (0.5, 2.0), "gamma": (1.0, 3.0)},
    "HardSigmoid": {"alpha": (1 / 6, 0.5, -0.25), "beta": (0.5, 0.0, 0.8)},
    "ThresholdedRelu": {"alpha": (0.0, 0.5, -1.0)},
    "Shrink": {"lambd": (0.0, 1.0, 1.5), "bias": (1.0, -0.5)},
    "Swish": {"alpha": (1.0, 0.5, -2.0)},
}
"""Each activation, with the values that its attributes may take."""

_TOTAL_FUNCTIONS = ("Exp", "Exp", "Erf", "Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Asinh", "Expm1", "Reciprocal")
_PARTIAL_FUNCTIONS = {
    "Sqrt": "Abs",
    "Log": "Abs",
    "Log1p": "Abs",
    "Asin": "Sin",
    "Acos": "Cos",
    "Atanh": "Softsign",
    "Acosh": "Cosh",
}
"""The functions that are not defined everywhere, each with one whose results lie in its domain."""


def element_type(dtype: str) -> int:
    """Return ONNX's number for a type."""
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def activate(draft: Draft, x: Operand) -> Operand:
    """Add an activation, and most often one that engines fuse into the node before it."""
    if draft.chance(0.2):
        return clip_between(draft, x)
    op_type = draft.pick("Relu", draft.pick(*_ACTIVATIONS), draft.pick(*_ACTIVATIONS))
    attributes = {name: draft.maybe(draft.pick(*options), 0.7) for name, options in _ACTIVATIONS[op_type].items()}
    return draft.op(op_type, x, **attributes)


def clip_between(draft: Draft, x: Operand) -> Operand:
    """Add a Clip. Either bound may be absent, and the lower may be above the upper."""
    lows = (0, 0, 1, 3) if x.dtype in UNSIGNED else (0, 0, -1, -2.5, 0.5, 3)
    low = draft.maybe(draft.literal(draft.pick(*lows), x.dtype), 0.8)
    high = draft.maybe(draft.literal(draft.pick(6, 6, 1, 0, 2.5), x.dtype), 0.8)
    return draft.op("Clip", x, low, high)


@operator(14)
def activation(draft: Draft) -> None:
    activate(draft, draft.operand(may_be_empty=True))


@operator(7)
def function(draft: Draft) -> None:
    draft.op(draft.pick(*_TOTAL_FUNCTIONS), draft.operand(may_be_empty=True))


@operator(4)
def partial_function(draft: Draft) -> None:
    op_type = draft.pick("Sqrt", "Log", *_PARTIAL_FUNCTIONS)
    x = draft.operand(may_be_empty=True)
    if draft.chance(0.8):
        x = draft.op(_PARTIAL_FUNCTIONS[op_type], x)
    draft.op(op_type, x)


@operator(8)
def sign_or_rounding(draft: Draft) -> None:
    op_type = draft.pick("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Relu", "Identity")
    draft.op(op_type, draft.operand(NUMBERS, may_be_empty=True))


@operator(3)
def clip(draft: Draft) -> None:
    clip_between(draft, draft.operand(NUMBERS, may_be_empty=True))


@operator(16)
def arithmetic(draft: Draft) -> None:
    x = draft.operand(NUMBERS, may_be_empty=True)
    operands = [x, draft.partner(x)]
    draft.random.shuffle(operands)
    draft.op(draft.pick("Add", "Sub", "Mul"), *operands)


@operator(7)
def division(draft: Draft) -> None:
    x = draft.operand(NUMBERS, may_be_empty=True)
    divisor = draft.tensor(x.dtype, draft.broadcastable(x.shape), "nonzero")
    if draft.chance(0.35):
        draft.op("Mod", x, divisor, fmod=1 if x.dtype in FLOATS else draft.pick(None, 0, 1))
    elif x.dtype in FLOATS and draft.chance(0.2):
        draft.op("Div", divisor, x)
    else:
        draft.op("Div", x, divisor)


@operator(3)
def power(draft: Draft) -> None:
    x = draft.operand((*FLOATS, "int32", "int64"), may_be_empty=True)
    if x.dtype in FLOATS and draft.chance(0.25):
        draft.op("Pow", draft.weight(x.dtype, draft.broadcastable(x.shape), "positive"), x)
        return
    dtype = draft.pick(x.dtype, x.dtype, "int64", "float32")
    exponents = (0, 1, 2, 2, 3, -1, -2, 0.5, -0.5, 1.5) if {x.dtype, dtype} <= set(FLOATS) else (0, 1, 2, 3)
    shape = draft.pick([], draft.broadcastable(x.shape))
    draft.op(
        "Pow",
        x,
        draft.filled(shape, lambda lengths, _: np.asarray(draft.numpy_random.choice(exponents, lengths), dtype)),
    )


@operator(5)
def variadic(draft: Draft) -> None:
    x = draft.operand(NUMBERS, may_be_empty=True)
    operands = [x, *(draft.partner(x) for _ in range(draft.pick(0, 1, 1, 1, 2, 3)))]
    draft.random.shuffle(operands)
    draft.op(draft.pick("Min", "Max", "Min", "Max", "Sum", "Mean"), *operands)


@operator(2)
def prelu(draft: Draft) -> None:
    x = draft.operand(may_be_empty=True)
    draft.op("PRelu", x, draft.weight(x.dtype, draft.broadcastable(x.shape, may_grow=False)))


@operator(1)
def gated_activation(draft: Draft) -> None:
    x = draft.operand(may_be_empty=True)
    draft.op(draft.pick("SwiGLU", "GeGLU"), x, draft.tensor(x.dtype, x.shape))


def compare(draft: Draft, x: Operand) -> Operand:
    """Add a comparison of `x` with another tensor."""
    return draft.op(draft.pick("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"), x, draft.partner(x))


@operator(4)
def comparison(draft: Draft) -> None:
    compare(draft, draft.operand(ANY_TYPE, may_be_empty=True))


@operator(1)
def float_test(draft: Draft) -> None:
    x = draft.operand(may_be_empty=True)
    draft.op(draft.pick("IsNaN", "IsInf"), x, detect_negative=draft.maybe(0, 0.3), detect_positive=draft.maybe(0, 0.3))


@operator(4)
def logic(draft: Draft) -> None:
    x = draft.operand(["bool"], may_be_empty=True)
    op_type = draft.pick("Not", "And", "Or", "Xor")
    draft.op(op_type, x, None if op_type == "Not" else draft.partner(x))


@operator(3)
def bitwise(draft: Draft) -> None:
    x = draft.operand(INTEGERS, may_be_empty=True)
    op_type = draft.pick("BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift")
    if op_type == "BitShift":
        bits = 8 * np.dtype(x.dtype).itemsize
        shape = draft.broadcastable(x.shape)
        amount = draft.filled(shape, lambda lengths, _: draft.numpy_random.randint(0, bits, lengths).astype(x.dtype))
        draft.op(op_type, x, amount, direction=draft.pick("LEFT", "RIGHT"))
    else:
        draft.op(op_type, x, None if op_type == "BitwiseNot" else draft.partner(x))


@operator(5)
def where(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, may_be_empty=True)
    if x.dtype == "bool" and draft.chance(0.8):
        condition = x
        x = draft.tensor(draft.dtype(NUMBERS), draft.broadcastable(x.shape))
    elif draft.chance(0.5):
        condition = compare(draft, x)
    else:
        condition = draft.tensor("bool", draft.broadcastable(x.shape))
    branches = [x, draft.partner(x)]
    draft.random.shuffle(branches)
    draft.op("Where", condition, *branches)


def cast_to(draft: Draft, x: Operand, dtype: str) -> Operand:
    """Add a Cast or a CastLike. A float that becomes unsigned loses its sign first, since that cast is undefined."""
    if x.dtype in FLOATS and dtype in UNSIGNED:
        x = draft.op("Abs", x)
    if draft.opset >= 15 and draft.chance(0.15):
        return draft.op("CastLike", x, draft.tensor(dtype, [1]))
    return draft.op("Cast", x, to=element_type(dtype))


@operator(8)
def cast(draft: Draft) -> None:
    dtype = draft.pick(draft.dtype(ANY_TYPE), draft.pick("int32", "int64", "bool", "float16"), draft.pick(*ANY_TYPE))
    cast_to(draft, draft.operand(ANY_TYPE, may_be_empty=True), dtype)


@operator(1)
def dropout(draft: Draft) -> None:
    x = draft.operand(may_be_empty=True)
    if draft.opset < 12:
        draft.op("Dropout", x, ratio=draft.maybe(0.25))
    else:
        training = draft.maybe(draft.literal(False, "bool"))
        draft.multi_op("Dropout", draft.pick(1, 1, 2), x, draft.maybe(draft.literal(0.25, "float32")), training)
