"""Recipes for the layers that optimisers fuse into one kernel. Each detail is now and then a little off."""

import math

import numpy as np

from ultra_infer.conformance.random_graphs.draft import FLOATS, Draft, Operand, as_size, require
from ultra_infer.conformance.random_graphs.recipes import elementwise, layers, layout, windows
from ultra_infer.conformance.random_graphs.recipes.registry import pattern


def _number(draft: Draft, x: Operand, value: float) -> Operand:
    """Return a constant of a pattern. It may have another value, or axes that add to the rank of `x`."""
    if draft.chance(0.1):
        value = draft.pick(value * 1.05, value * 2, value + 1)
    rank = draft.pick(0, 0, 0, 0, 0, 0, 1, x.rank + 1)
    return draft.literal(np.full([1] * rank, value), x.dtype, 0.97)


def _either_way(draft: Draft, op_type: str, first: Operand, second: Operand) -> Operand:
    """Add a node whose operands come in either order."""
    return draft.op(op_type, *draft.random.sample([first, second], 2))


def _along(draft: Draft, x: Operand, axis: int, domain: str = "any") -> Operand:
    """Return a weight with one value for each index of an axis, or else with any shape that broadcasts."""
    if x.rank and draft.chance(0.6):
        axis %= x.rank
        return draft.weight(x.dtype, [x.shape[axis], *[1] * (x.rank - axis - 1)], domain)
    return draft.weight(x.dtype, draft.broadcastable(x.shape), domain)


def _add_epilogue(draft: Draft, y: Operand, channel_axis: int) -> None:
    """Add what engines fold into a convolution or a matrix product."""
    for _ in range(draft.between(1, 3)):
        step = draft.pick("Add", "Add", "Mul", "Sub", "Div", "normalise", "activate", "activate", "residual")
        if step == "normalise":
            y = layers.batch_normalised(draft, y)
        elif step == "activate":
            y = elementwise.activate(draft, y)
        elif step == "residual":
            y = _either_way(draft, "Add", y, draft.partner(y))
        elif step == "Div":
            y = draft.op("Div", y, _along(draft, y, channel_axis, "nonzero"))
        else:
            y = _either_way(draft, step, y, _along(draft, y, channel_axis))


@pattern(10)
def around_a_convolution(draft: Draft) -> None:
    x = draft.operand(FLOATS, windows.IMAGE_RANKS)
    if draft.chance(0.25):
        x = _either_way(draft, draft.pick("Mul", "Mul", "Add"), x, _along(draft, x, 1))
        require(x.rank <= 5)
    y = draft.pick(windows.convolved, windows.convolved, windows.convolved, windows.deconvolved)(draft, x)
    _add_epilogue(draft, y, 1)


@pattern(6)
def pad_before_a_window(draft: Draft) -> None:
    x = draft.operand(FLOATS, windows.IMAGE_RANKS)
    x = layout.padded(draft, x, range(draft.pick(2, 2, 2, 2, 1, 0), x.rank))
    draft.pick(windows.convolved, windows.convolved, windows.pooled, windows.pooled, windows.deconvolved)(draft, x)


@pattern(12)
def around_a_matmul(draft: Draft) -> None:
    x = draft.operand(FLOATS, range(1, 5), may_be_empty=True)
    before = draft.pick("nothing", "transpose", "transpose", "scale", "reshape")
    if before == "transpose":
        x = layout.transposed(draft, x)
    elif before == "scale":
        x = draft.op(draft.pick("Mul", "Div"), x, draft.pick(_number(draft, x, 3), _along(draft, x, -1, "nonzero")))
    elif before == "reshape":
        x = layout.reshaped(draft, x)

    if x.rank >= 2 and draft.chance(0.25):
        other = draft.tensor(x.dtype, [*x.shape[:-2], draft.pick(x.shape[-1], draft.size()), x.shape[-1]])
        y = draft.op("MatMul", x, layout.transposed(draft, other))
    elif x.rank == 2 and draft.chance(0.4):
        y = layers.gemm_of(draft, x)
    else:
        y = layers.multiplied(draft, x)
    if draft.chance(0.2):
        y = draft.pick(layout.transposed, layout.reshaped)(draft, y)
    if before == "nothing" or draft.chance(0.6):
        _add_epilogue(draft, y, -1)


@pattern(9)
def spelt_out_normalisation(draft: Draft) -> None:
    """This is layer normalisation, or RMS normalisation if the mean is not taken off."""
    x = draft.operand(FLOATS, range(1, 5))
    axes = draft.pick([-1], [-1], [x.rank - 1], draft.axes(x.rank))

    def mean(tensor: Operand) -> Operand:
        op_type = "ReduceMean" if draft.chance(0.95) else "ReduceSum"
        own_axes = axes if draft.chance(0.9) else draft.axes(x.rank)
        return draft.op(op_type, tensor, axes=own_axes, keepdims=int(draft.chance(0.85)))

    if draft.chance(0.55):
        x = draft.op("Sub", x, mean(x))
    square = (
        draft.op("Mul", x, x)
        if draft.chance(0.3)
        else draft.op("Pow", x, draft.literal(draft.pick(2, 2, 2, 2, 4), x.dtype))
    )
    variance = mean(square)
    epsilon = _number(draft, variance, draft.pick(1e-5, 1e-3, 0.5))
    if draft.chance(0.85):
        deviation = draft.op("Sqrt", _either_way(draft, "Add", variance, epsilon))
    else:
        deviation = draft.op("Add", draft.op("Sqrt", variance), epsilon)
    form = draft.pick("Div", "Div", "Reciprocal", "Pow")
    if form == "Div":
        y = draft.op("Div", x, deviation)
    else:
        exponent = draft.literal(-1, x.dtype) if form == "Pow" else None
        y = _either_way(draft, "Mul", x, draft.op(form, deviation, exponent))
    if draft.chance(0.85):
        y = _either_way(draft, "Mul", y, _along(draft, y, -1))
    if draft.chance(0.5):
        _either_way(draft, "Add", y, _along(draft, y, -1))


@pattern(3)
def residual_then_normalisation(draft: Draft) -> None:
    require(draft.opset >= 17)
    x = draft.operand(FLOATS, [2, 3, 3, 4] if draft.chance(0.3) else [3])
    if draft.chance(0.4):
        x = draft.op("Add", x, _along(draft, x, -1))
    other = draft.tensor(x.dtype, draft.pick(x.shape, x.shape, draft.broadcastable(x.shape)), constant=0.1)
    layers.layer_normalised(draft, _either_way(draft, "Add", x, other))


@pattern(2)
def spelt_out_l2_normalisation(draft: Draft) -> None:
    x = draft.operand(FLOATS, range(1, 5))
    axes, keepdims = draft.axes(x.rank), int(draft.chance(0.8))
    guard = draft.pick("Add", "Max")
    epsilon = _number(draft, x, draft.pick(1e-4, 0.5))
    if draft.chance(0.5):
        norm = draft.op(guard, draft.op("ReduceL2", x, axes=axes, keepdims=keepdims), epsilon)
    else:
        total = draft.op("ReduceSum", draft.op("Pow", x, draft.literal(2, x.dtype)), axes=axes, keepdims=keepdims)
        norm = draft.op("Sqrt", draft.op(guard, total, epsilon))
    draft.op("Div", x, norm)


@pattern(4)
def spelt_out_gelu(draft: Draft) -> None:
    x = draft.operand()
    if draft.chance(0.3):
        x = draft.op("Add", x, _along(draft, x, -1))
    if draft.chance(0.3):
        cube = draft.op("Pow", x, draft.literal(draft.pick(3, 3, 3, 2), x.dtype))
        inner = _either_way(draft, "Add", x, _either_way(draft, "Mul", cube, _number(draft, x, 0.044715)))
        curve = draft.op("Tanh", _either_way(draft, "Mul", inner, _number(draft, x, math.sqrt(2 / math.pi))))
    elif draft.chance(0.7):
        curve = draft.op("Erf", draft.op("Div", x, _number(draft, x, math.sqrt(2))))
    else:
        curve = draft.op("Erf", draft.op("Mul", x, _number(draft, x, math.sqrt(0.5))))
    gate = _either_way(draft, "Add", curve, _number(draft, x, 1))
    first, second, third = draft.random.sample([_itself(draft, x), gate, _number(draft, x, 0.5)], 3)
    _either_way(draft, "Mul", draft.op("Mul", first, second), third)


def _itself(draft: Draft, x: Operand) -> Operand:
    """Return `x` for its second use in a pattern, or now and then another tensor of its shape."""
    return x if draft.chance(0.88) else draft.tensor(x.dtype, x.shape, constant=0)


@pattern(3)
def spelt_out_swish(draft: Draft) -> None:
    x = draft.operand()
    scaled = x
    if draft.chance(0.6):
        scaled = _either_way(draft, "Mul", x, draft.pick(_number(draft, x, 1.702), _along(draft, x, -1)))
    if draft.chance(0.6):
        _either_way(draft, "Mul", _itself(draft, x), draft.op("Sigmoid", scaled))
    else:
        decay = draft.op("Exp", draft.op("Neg", scaled))
        draft.op("Div", _itself(draft, x), _either_way(draft, "Add", decay, _number(draft, x, 1)))


@pattern(3)
def spelt_out_hard_swish(draft: Draft) -> None:
    x = draft.operand()
    form = draft.pick("Clip", "Relu", "Max", "HardSigmoid")
    if form == "HardSigmoid":
        gate = draft.op("HardSigmoid", x, alpha=draft.pick(1 / 6, 1 / 6, None), beta=draft.pick(None, 0.5, 0.6))
        _either_way(draft, "Mul", _itself(draft, x), gate)
        return
    y = _either_way(draft, "Add", x, _number(draft, x, 3))
    if form == "Clip":
        y = draft.op(
            "Clip", y, draft.literal(draft.pick(0, 0, 0, -1), x.dtype), draft.literal(draft.pick(6, 6, 6, 5), x.dtype)
        )
    else:
        y = draft.op(form, y, _number(draft, x, 0) if form == "Max" else None)
        y = draft.op("Min", y, _number(draft, x, 6))
    if draft.chance(0.6):
        y = _either_way(draft, "Mul", _itself(draft, x), y)
    if draft.chance(0.5):
        draft.op("Div", y, _number(draft, x, 6))
    else:
        draft.op("Mul", y, _number(draft, x, 1 / 6))


@pattern(2)
def spelt_out_softplus_or_mish(draft: Draft) -> None:
    x = draft.operand()
    if draft.chance(0.7):
        y = draft.op("Log", _either_way(draft, "Add", draft.op("Exp", x), _number(draft, x, 1)))
    else:
        y = draft.op("Softplus", x)
    if draft.chance(0.6):
        _either_way(draft, "Mul", _itself(draft, x), draft.op("Tanh", y))


@pattern(4)
def spelt_out_leaky_relu(draft: Draft) -> None:
    x = draft.operand()
    slope = draft.pick(_number(draft, x, draft.pick(0.1, 1.5, -0.5)), _along(draft, x, draft.pick(1, -1)))
    form = draft.pick("Max", "Where", "two_relus", "Min", "Abs")
    if form == "Max":
        _either_way(draft, draft.pick("Max", "Max", "Min"), x, _either_way(draft, "Mul", _itself(draft, x), slope))
    elif form == "Where":
        is_positive = draft.op(draft.pick("Greater", "Less"), x, _number(draft, x, 0))
        draft.op("Where", is_positive, x, draft.op("Mul", x, slope))
    elif form == "two_relus":
        positive = draft.op("Relu", x)
        negative = draft.op("Relu", draft.op("Neg", _itself(draft, x)))
        draft.op(draft.pick("Sub", "Add"), positive, draft.op("Mul", negative, slope))
    elif form == "Min":
        negative = draft.op("Min", x, _number(draft, x, 0))
        draft.op("Add", draft.op("Relu", x), draft.op("Mul", negative, slope))
    else:
        twice_negative = draft.op("Sub", x, draft.op("Abs", x))
        negative = draft.op("Mul", draft.op("Mul", twice_negative, slope), _number(draft, x, 0.5))
        draft.op("Add", draft.op("Relu", x), negative)


@pattern(3)
def spelt_out_softmax(draft: Draft) -> None:
    x = draft.operand(FLOATS, range(1, 5))
    axes = draft.pick([-1], [draft.axis(x.rank)], draft.axes(x.rank))
    if draft.chance(0.6):
        own_axes = axes if draft.chance(0.8) else draft.axes(x.rank)
        x = draft.op("Sub", x, draft.op("ReduceMax", x, axes=own_axes, keepdims=int(draft.chance(0.85))))
    powers = draft.op("Exp", x)
    total = draft.op("ReduceSum", powers, axes=axes, keepdims=int(draft.chance(0.8)))
    if draft.chance(0.7):
        draft.op("Div", powers, total)
    else:
        draft.op("Sub", x, draft.op("Log", total))


@pattern(6)
def spelt_out_attention(draft: Draft) -> None:
    query = draft.operand(FLOATS, [4] if draft.chance(0.6) else [2, 3])
    *batch, queries, width = query.shape
    keys = draft.pick(queries, width, draft.size())
    if draft.chance(0.2):
        batch = [draft.pick(size, as_size(1)) for size in batch]
    if draft.chance(0.7):
        swap = [*range(query.rank - 2), query.rank - 1, query.rank - 2]
        key = draft.op("Transpose", draft.tensor(query.dtype, [*batch, keys, width], constant=0.05), perm=swap)
    else:
        key = draft.tensor(query.dtype, [*batch, width, keys], constant=0.05)
    if draft.chance(0.3):
        query = draft.op("Mul", query, _number(draft, query, 0.5))
    scores = draft.op("MatMul", query, key)
    if draft.chance(0.7):
        scale = (
            _number(draft, scores, draft.pick(0.35, 2, -1))
            if draft.chance(0.8)
            else _along(draft, scores, 1, "nonzero")
        )
        scores = draft.op(draft.pick("Mul", "Div"), scores, scale)
    masking = draft.pick("none", "Add", "Add", "Where")
    mask_shape = draft.broadcastable(scores.shape, may_grow=draft.chance(0.3))
    if masking == "Add":
        scores = _either_way(draft, "Add", scores, draft.tensor(scores.dtype, mask_shape, constant=0.2))
    elif masking == "Where":
        hidden = draft.literal(draft.pick(-1e4, -1e4, -3, -np.inf), scores.dtype)
        scores = draft.op("Where", draft.tensor("bool", mask_shape), *draft.random.sample([scores, hidden], 2))
    weights = draft.op("Softmax", scores, axis=draft.pick(-1, -1, scores.rank - 1, draft.axis(scores.rank)))
    value = draft.tensor(query.dtype, [*batch, keys, draft.pick(width, draft.size())], constant=0.05)
    draft.op("MatMul", weights, value)


@pattern(2)
def spelt_out_rotary_embedding(draft: Draft) -> None:
    x = draft.operand(FLOATS, [4] if draft.chance(0.8) else [3])
    width = x.length(-1)
    require(width >= 2)
    cut = draft.pick(width // 2, width // 2, draft.between(1, width - 1))
    axis = draft.literal([-1], constant=1)
    first = draft.op("Slice", x, draft.literal([0], constant=1), draft.literal([cut], constant=1), axis)
    second = draft.op("Slice", x, draft.literal([cut], constant=1), draft.literal([2**63 - 1], constant=1), axis)
    halves = [draft.op("Neg", second), first]
    rotated = draft.op("Concat", *(halves if draft.chance(0.85) else halves[::-1]), axis=-1)
    table_shape = draft.pick([as_size(1)] * (x.rank - 2) + list(x.shape[-2:]), draft.broadcastable(x.shape))
    cos, sin = (draft.tensor(x.dtype, table_shape, "unit") for _ in range(2))
    draft.op("Add", draft.op("Mul", x, cos), draft.op("Mul", rotated, sin))
