"""Recipes for the operators that read or write at indices, or that find indices."""

import math

import numpy as np

from ultra_infer.conformance.random_graphs.draft import ANY_TYPE, NUMBERS, Draft, as_size
from ultra_infer.conformance.random_graphs.recipes.registry import operator
from ultra_infer.ir.tensor import Array

_RANKS_WITH_AXES = range(1, 6)


def _index_type(draft: Draft) -> str:
    return draft.pick("int64", "int64", "int32")


def _scatter_reduction(draft: Draft, dtype: str) -> str | None:
    if draft.opset < 16 or dtype == "bool":
        return None
    return draft.pick(None, "add", "mul", *(("max", "min") if draft.opset >= 18 else ()))


@operator(5)
def gather(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, _RANKS_WITH_AXES, may_be_empty=True)
    axis = draft.axis(x.rank)
    shape = [draft.size(may_be_empty=True) for _ in range(draft.pick(0, 1, 1, 2))]
    draft.op("Gather", x, draft.indices(shape, x.shape[axis], _index_type(draft)), axis=axis)


@operator(2)
def gather_elements(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, _RANKS_WITH_AXES)
    axis = draft.axis(x.rank)
    shape = [size if draft.chance(0.8) else as_size(draft.between(1, min(size))) for size in x.shape]
    shape[axis] = draft.size(may_be_empty=True)
    draft.op("GatherElements", x, draft.indices(shape, x.shape[axis], _index_type(draft)), axis=axis)


@operator(2)
def gather_nd(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, _RANKS_WITH_AXES)
    batch_dims = draft.between(0, min(2, x.rank - 1)) if draft.opset >= 12 else 0
    depth = draft.between(1, x.rank - batch_dims)
    lengths = np.array([min(size) for size in x.shape[batch_dims : batch_dims + depth]])
    lowest = -lengths * draft.pick(0, 1)
    shape = [*x.shape[:batch_dims], *(draft.size() for _ in range(draft.between(0, 2))), as_size(depth)]
    indices = draft.filled(shape, lambda dims, _: draft.numpy_random.randint(lowest, lengths, dims).astype("int64"))
    draft.op("GatherND", x, indices, batch_dims=batch_dims or None)


@operator(3)
def scatter_elements(draft: Draft) -> None:
    """Indices repeat only under a reduction, since the order of plain writes is undefined."""
    x = draft.operand(ANY_TYPE, _RANKS_WITH_AXES)
    axis = draft.axis(x.rank)
    reduction = _scatter_reduction(draft, x.dtype)
    length = min(x.shape[axis])
    shape = [size if draft.chance(0.7) else as_size(draft.between(1, min(size))) for size in x.shape]
    shape[axis] = as_size(draft.between(1, length))
    dtype = _index_type(draft)
    offset = draft.pick(0, length)

    def distinct(lengths: tuple[int, ...], _: int) -> Array:
        full = list(lengths)
        full[axis] = length
        orders = draft.numpy_random.random_sample(full).argsort(axis)
        return np.asarray(orders.take(range(lengths[axis]), axis) - offset, dtype)

    indices = draft.indices(shape, x.shape[axis], dtype) if reduction else draft.filled(shape, distinct)
    draft.op("ScatterElements", x, indices, draft.tensor(x.dtype, shape), axis=axis, reduction=reduction)


@operator(2)
def scatter_nd(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, _RANKS_WITH_AXES)
    reduction = _scatter_reduction(draft, x.dtype)
    depth = draft.between(1, x.rank)
    lengths = [min(size) for size in x.shape[:depth]]
    count = draft.between(0 if draft.chance(0.1) else 1, min(4, math.prod(lengths)))
    offset = np.array(lengths) * draft.pick(0, 0, 1)

    def positions(*_: object) -> Array:
        flat = draft.numpy_random.choice(math.prod(lengths), count, replace=bool(reduction))
        return np.asarray(np.stack(np.unravel_index(flat, lengths), -1) - offset, "int64")

    updates = draft.tensor(x.dtype, [count, *x.shape[depth:]])
    draft.op("ScatterND", x, draft.filled([count, depth], positions), updates, reduction=reduction)


@operator(2)
def one_hot(draft: Draft) -> None:
    x = draft.operand(["int64", "int32"], range(4))
    depth = draft.literal(draft.between(1, 6), draft.pick("int64", "int64", "int32", "float32"))
    off_and_on = draft.literal(draft.pick([0, 1], [2, 5], [1, 0]), draft.pick("float32", "int64", "int32"))
    draft.op("OneHot", x, depth, off_and_on, axis=draft.maybe(draft.axis(x.rank + 1)))


@operator(3)
def top_k(draft: Draft) -> None:
    x = draft.operand(NUMBERS, _RANKS_WITH_AXES)
    axis = draft.axis(x.rank)
    k = draft.literal([draft.between(1, min(x.shape[axis]))])
    draft.multi_op("TopK", 2, x, k, axis=axis, largest=draft.pick(None, 0, 1))


@operator(1)
def non_zero(draft: Draft) -> None:
    draft.op("NonZero", draft.operand(ANY_TYPE, _RANKS_WITH_AXES, may_be_empty=True))


@operator(1)
def compress(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, _RANKS_WITH_AXES)
    axis = draft.maybe(draft.axis(x.rank), 0.7)
    length = x.shape[axis or 0]
    condition = draft.tensor("bool", [draft.pick(length, as_size(draft.between(1, min(length))))])
    draft.op("Compress", x, condition, axis=axis, shape=[-1] * (1 if axis is None else x.rank))


@operator(1)
def unique(draft: Draft) -> None:
    x = draft.operand(NUMBERS, range(1, 4))
    axis = draft.maybe(draft.axis(x.rank), 0.4)
    draft.multi_op("Unique", draft.between(1, 4), x, axis=axis, sorted=draft.pick(None, 0, 1))


@operator(1)
def reverse_sequence(draft: Draft) -> None:
    x = draft.operand(NUMBERS, range(2, 5))
    batch_axis = draft.pick(0, 1)
    steps = min(x.shape[1 - batch_axis])
    lengths = draft.filled(
        [x.shape[batch_axis]], lambda dims, _: draft.numpy_random.randint(1, steps + 1, dims).astype("int64")
    )
    draft.op("ReverseSequence", x, lengths, batch_axis=batch_axis, time_axis=1 - batch_axis)


@operator(1)
def non_max_suppression(draft: Draft) -> None:
    """The scores all differ, since the order of equal ones is undefined."""
    batch, classes, count = draft.between(1, 2), draft.between(1, 2), draft.size()
    is_centred = draft.chance(0.3)
    random = draft.numpy_random
    boxes = draft.filled([batch, count, 4], lambda dims, _: random.uniform(0.5, 4, dims).astype("float32"), 0.1)
    scores = draft.filled([batch, classes, count], lambda dims, _: random.uniform(-0.2, 1, dims).astype("float32"), 0.1)
    limit = draft.literal([draft.pick(0, 1, 2, 10, 2**63 - 1)])
    overlap = draft.literal([draft.pick(0, 0.1, 0.5)], "float32")
    lowest_score = draft.maybe(draft.literal([draft.pick(0, 0.4)], "float32"))
    draft.op("NonMaxSuppression", boxes, scores, limit, overlap, lowest_score, center_point_box=int(is_centred))
