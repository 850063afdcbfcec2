"""Recipes for the operators that combine the elements along an axis."""

from ultra_infer.conformance.random_graphs.draft import ANY_TYPE, FLOATS, NUMBERS, Draft, Operand, require
from ultra_infer.conformance.random_graphs.recipes.registry import operator

_RANKS_WITH_AXES = range(1, 6)
_FOR_ALL_NUMBERS = ("ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceSumSquare")
_FOR_FLOATS = ("ReduceMean", "ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
"""The specification does not say how these round an integer result."""
_ZERO_OR_ONE_IF_EMPTY = ("ReduceSum", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare")


def reduced(draft: Draft, x: Operand) -> Operand:
    """Add a reduction over some axes, over all, or over none."""
    op_type = draft.pick(*_FOR_ALL_NUMBERS, *(_FOR_FLOATS if x.dtype in FLOATS else ()))
    axes = draft.maybe(draft.axes(x.rank), 0.8) if x.rank else None
    reduces_nothing = any(min(x.shape[axis]) == 0 for axis in axes or range(x.rank))
    if reduces_nothing and op_type not in _ZERO_OR_ONE_IF_EMPTY:
        require(op_type != "ReduceMean" and draft.opset >= 20)
    if op_type == "ReduceLogSum":
        x = draft.op("Abs", x)
    noop = draft.maybe(1, 0.1 if axes else 0.4)
    if axes is None and draft.opset >= 18 and draft.chance(0.3):
        axes = []
    return draft.op(op_type, x, axes=axes, keepdims=draft.pick(None, 0, 0, 1), noop_with_empty_axes=noop)


@operator(14)
def reduction(draft: Draft) -> None:
    reduced(draft, draft.operand(ANY_TYPE, may_be_empty=True))


@operator(4)
def arg_extreme(draft: Draft) -> None:
    x = draft.operand(NUMBERS, _RANKS_WITH_AXES)
    axis = draft.maybe(draft.axis(x.rank), 0.85)
    draft.op(
        draft.pick("ArgMax", "ArgMin"),
        x,
        axis=axis,
        keepdims=draft.pick(None, 0),
        select_last_index=draft.maybe(1, 0.4),
    )


@operator(6)
def softmax(draft: Draft) -> None:
    x = draft.operand(FLOATS, _RANKS_WITH_AXES, may_be_empty=True)
    axis = draft.maybe(draft.axis(x.rank), 0.8 if x.rank > 1 else 1)
    draft.op(draft.pick("Softmax", "Softmax", "LogSoftmax", "LogSoftmax", "Hardmax"), x, axis=axis)


@operator(3)
def running_total(draft: Draft) -> None:
    x = draft.operand(NUMBERS, _RANKS_WITH_AXES, may_be_empty=True)
    axis = draft.literal(draft.axis(x.rank), draft.pick("int64", "int32"))
    op_type = draft.pick("CumSum", "CumSum", "CumProd")
    draft.op(op_type, x, axis, exclusive=draft.maybe(1, 0.4), reverse=draft.maybe(1, 0.4))


@operator(1)
def loss(draft: Draft) -> None:
    x = draft.operand(FLOATS, range(2, 5))
    classes = x.length(1)
    labels = draft.filled(
        [x.shape[0], *x.shape[2:]], lambda dims, _: draft.numpy_random.randint(0, classes, dims).astype("int64")
    )
    reduction = draft.pick(None, "none", "sum", "mean")
    ignored = draft.maybe(0) if reduction in ("none", "sum") else None  # A mean of nothing is undefined.
    weights = draft.maybe(draft.weight(x.dtype, [classes], "positive"))
    op_type = draft.pick("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    draft.op(op_type, x, labels, weights, reduction=reduction, ignore_index=ignored)
