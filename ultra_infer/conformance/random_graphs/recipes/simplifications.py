"""Recipes for chains that optimisers shorten, reorder or remove, and for chains that only look like those."""

import math

import numpy as np

from ultra_infer.conformance.random_graphs.draft import (
    ANY_TYPE,
    CALLS,
    FLOATS,
    NUMBERS,
    SIGNED,
    Draft,
    as_size,
    require,
)
from ultra_infer.conformance.random_graphs.recipes import elementwise, layout, reductions, windows
from ultra_infer.conformance.random_graphs.recipes.registry import pattern

_RANKS_WITH_AXES = range(1, 6)
_NEUTRAL_ELEMENTS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}
_SEEMING_INVERSES = (
    *(("Neg", "Neg"), ("Exp", "Log"), ("Reciprocal", "Reciprocal"), ("Abs", "Abs"), ("Neg", "Abs"), ("Relu", "Relu")),
    *(("Neg", "Relu"), ("Neg", "Sigmoid"), ("Abs", "Sqrt"), ("Floor", "Ceil"), ("Softmax", "Log"), ("Relu", "Sign")),
)


@pattern(6)
def neutral_element(draft: Draft) -> None:
    """Multiplying by one or adding zero changes nothing, unless it broadcasts or the operands are swapped."""
    x = draft.operand(NUMBERS, may_be_empty=True)
    if draft.chance(0.5):
        x = draft.op("Abs", x)
    op_type = draft.pick(*_NEUTRAL_ELEMENTS)
    value = _NEUTRAL_ELEMENTS[op_type] if op_type == "Div" or draft.chance(0.8) else draft.pick(0, 1)
    if x.dtype in FLOATS and draft.chance(0.1):
        value += 0.004  # type: ignore[assignment]
    shape = draft.pick(draft.broadcastable(x.shape), [as_size(1)] * draft.between(0, x.rank + 1))
    operands = [x, draft.filled(shape, lambda lengths, _: np.full(lengths, value, x.dtype), 1)]
    may_swap = x.dtype in FLOATS or op_type in ("Add", "Sub", "Mul")
    y = draft.op(op_type, *(operands[::-1] if may_swap and draft.chance(0.35) else operands))
    if draft.chance(0.7):
        draft.op(draft.pick("Mul", "Add"), y, draft.partner(y))


@pattern(5)
def constant_arithmetic(draft: Draft) -> None:
    """Folding the constants together is wrong for an integer division, and may be for a broadcast."""
    x = draft.operand(NUMBERS, may_be_empty=True)
    for _ in range(draft.between(2, 3)):
        op_type = draft.pick("Add", "Sub", "Mul", "Mul", "Div", "Div", "Min", "Max")
        operands = [x, draft.weight(x.dtype, draft.pick([], draft.broadcastable(x.shape)), "nonzero")]
        x = draft.op(op_type, *(operands[::-1] if op_type != "Div" and draft.chance(0.3) else operands))
    if x.dtype in FLOATS and draft.chance(0.3):
        draft.op(draft.pick("Floor", "Ceil", "Round"), x)


@pattern(5)
def cast_chain(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, may_be_empty=True)
    y = elementwise.cast_to(draft, x, draft.pick(*ANY_TYPE, "int32", "int64", "bool", "float16"))
    if draft.chance(0.3):
        y = layout.rearranged(draft, y)
    y = elementwise.cast_to(draft, y, draft.pick(x.dtype, x.dtype, draft.dtype(ANY_TYPE)))
    if draft.chance(0.4):
        draft.op("Add", y, draft.partner(y))


@pattern(8)
def layout_chain(draft: Draft) -> None:
    x = draft.operand(NUMBERS, _RANKS_WITH_AXES, may_be_empty=True)
    repeated = draft.pick(layout.transposed, layout.reshaped, layout.sliced, layout.concatenated, layout.rearranged)
    for _ in range(draft.between(2, 4)):
        x = draft.pick(repeated, layout.rearranged)(draft, x)


@pattern(8)
def between_transposes(draft: Draft) -> None:
    """Optimisers push a Transpose through the next node, and must then renumber that node's axes."""
    x = draft.operand(NUMBERS, range(2, 6))
    order = draft.random.sample(range(x.rank), x.rank)
    y = draft.op("Transpose", x, perm=order)
    middle = draft.pick("reduce", "reduce", "move", "move", "pad", "split", "along_axis", "arithmetic", "window")
    axis = draft.axis(y.rank)
    if middle == "reduce":
        y = reductions.reduced(draft, y)
    elif middle == "move":
        y = layout.rearranged(draft, y)
    elif middle == "pad":
        y = layout.padded(draft, y, draft.axes(y.rank))
    elif middle == "split":
        y = layout.split_up(draft, y, axis)[0]
    elif middle == "along_axis":
        op_type = draft.pick("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "Gather", "CumSum")
        indices = draft.indices(draft.pick([], [2]), y.shape[axis]) if op_type == "Gather" else None
        y = draft.op(op_type, y, indices, axis=axis)
    elif middle == "arithmetic":
        y = draft.op(draft.pick("Add", "Mul", "Sub", "Max"), y, draft.partner(y))
    else:
        require(y.rank >= 3)
        y = draft.pick(windows.pooled, windows.convolved)(draft, y)
    if y.rank == x.rank and draft.chance(0.7):
        draft.op("Transpose", y, perm=np.argsort(order).tolist())
    elif draft.chance(0.5):
        layout.transposed(draft, y)


@pattern(4)
def clip_chain(draft: Draft) -> None:
    x = draft.operand((*FLOATS, *SIGNED), may_be_empty=True)
    for _ in range(draft.between(2, 3)):
        op_type = draft.pick("Clip", "Clip", "Relu", "Min", "Max")
        if op_type == "Clip":
            x = elementwise.clip_between(draft, x)
        else:
            x = draft.op(op_type, x, None if op_type == "Relu" else draft.weight(x.dtype, draft.pick([], [1])))


@pattern(2)
def seeming_inverses(draft: Draft) -> None:
    x = draft.operand(FLOATS, range(2, 5))
    for op_type in draft.pick(*_SEEMING_INVERSES):
        x = draft.op(op_type, x)


@pattern(2)
def power_chain(draft: Draft) -> None:
    """The root of a square is not the number itself."""
    x = draft.operand()
    square = draft.pick(None, draft.literal(draft.pick(2, 2, 4, -2), x.dtype))
    y = draft.op("Pow", x, square) if square else draft.op("Mul", x, x)
    if draft.chance(0.4):
        draft.op("Sqrt", y)
    else:
        draft.op("Pow", y, draft.literal(draft.pick(0.5, 0.5, -0.5, 1.5, 2), x.dtype))


@pattern(4)
def reduction_chain(draft: Draft) -> None:
    x = draft.operand(NUMBERS, range(2, 6))
    if draft.chance(0.4):
        x = draft.pick(layout.unsqueezed, layout.reshaped, layout.concatenated)(draft, x)
    op_type = draft.pick(
        "ReduceSum",
        "ReduceMax",
        "ReduceMin",
        *(("ReduceMean", "ReduceL2", "ReduceSumSquare") if x.dtype in FLOATS else ()),
    )
    require(x.shortest > 0)
    x = draft.op(op_type, x, axes=draft.axes(x.rank), keepdims=draft.pick(0, 1))
    if draft.chance(0.6):
        draft.op(op_type, x, axes=draft.axes(x.rank), keepdims=draft.pick(0, 1))
    else:
        draft.pick(layout.unsqueezed, layout.reshaped, reductions.reduced)(draft, x)


@pattern(3)
def split_and_join(draft: Draft) -> None:
    """The parts come from a Split, or from a Gather or a Slice each, and may be joined in another order."""
    x = draft.operand(NUMBERS, _RANKS_WITH_AXES)
    axis = draft.axis(x.rank)
    cutter = draft.pick("Split", "Gather", "Slice")
    if cutter == "Split":
        parts = layout.split_up(draft, x, axis)
    else:
        require(x.length(axis) <= 4)
        starts = [draft.pick(start, start, start, 0) for start in range(x.length(axis))]
        if cutter == "Gather":
            shape = draft.pick([], [1])
            parts = [
                draft.op("Gather", x, draft.literal(np.full(shape, start), constant=1), axis=axis) for start in starts
            ]
        else:
            bounds = [[draft.literal([value], constant=1) for value in (start, start + 1, axis)] for start in starts]
            parts = [draft.op("Slice", x, *each) for each in bounds]
    if draft.chance(0.4):
        draft.random.shuffle(parts)
    if draft.chance(0.8):
        draft.op("Concat", *parts, axis=draft.pick(axis, axis, draft.axis(x.rank)))


@pattern(3)
def computed_shape(draft: Draft) -> None:
    """This is how exporters write a Reshape whose target depends on the input's shape."""
    x = draft.operand(NUMBERS, range(2, 5))
    kept = draft.random.sample(range(x.rank), draft.between(1, x.rank - 1))
    lengths = draft.op("Gather", draft.op("Shape", x), draft.literal([axis - draft.pick(0, x.rank) for axis in kept]))
    rest = tuple(math.prod(size[call] for axis, size in enumerate(x.shape) if axis not in kept) for call in CALLS)
    sizes = [x.shape[axis] for axis in kept]
    minus_one = draft.literal([-1], constant=1)
    if draft.chance(0.5):
        draft.op("Reshape", x, draft.op("Concat", lengths, minus_one, axis=0), shape=[*sizes, rest])
    else:
        draft.op("Reshape", x, draft.op("Concat", minus_one, lengths, axis=0), shape=[rest, *sizes])


@pattern(2)
def shuffled_channels(draft: Draft) -> None:
    """With the right order of axes this is DepthToSpace, or a channel shuffle."""
    batch, channels, height, width = draft.several(4, 1, 3)
    x = draft.tensor("float32", [batch, 4 * channels, height, width], constant=0)
    blocks, order, result = draft.pick(
        ([batch, 2, 2, channels, height, width], [0, 3, 4, 1, 5, 2], [batch, channels, 2 * height, 2 * width]),
        ([batch, channels, 2, 2, height, width], [0, 1, 4, 2, 5, 3], [batch, channels, 2 * height, 2 * width]),
        ([batch, 2, 2 * channels, height, width], [0, 2, 1, 3, 4], [batch, 4 * channels, height, width]),
    )
    if draft.chance(0.4):
        first, second = draft.random.sample(range(len(order)), 2)
        order[first], order[second] = order[second], order[first]
    y = draft.op("Transpose", draft.op("Reshape", x, draft.literal(blocks)), perm=order)
    draft.op("Reshape", y, draft.literal(result))


@pattern(2)
def negated_condition(draft: Draft) -> None:
    x = draft.operand(NUMBERS, may_be_empty=True)
    condition = (
        elementwise.compare(draft, x) if draft.chance(0.6) else draft.tensor("bool", draft.broadcastable(x.shape))
    )
    for _ in range(draft.between(1, 2)):
        condition = draft.op("Not", condition)
    draft.op("Where", condition, x, draft.partner(x))


@pattern(3)
def near_twins(draft: Draft) -> None:
    """Two nodes on one input may be merged only if their attributes and constants are the same too."""
    x = draft.operand(FLOATS, _RANKS_WITH_AXES)
    step = draft.pick(
        elementwise.activate, reductions.reduced, layout.transposed, layout.sliced, elementwise.clip_between
    )
    first, second = step(draft, x), step(draft, x)
    if first.shape == second.shape:
        draft.op(draft.pick("Add", "Sub", "Mul"), first, second)
