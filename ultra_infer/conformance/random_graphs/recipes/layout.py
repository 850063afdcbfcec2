"""Recipes for the operators that reshape, reorder, join, cut or pad a tensor."""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from ultra_infer.conformance.random_graphs.draft import (
    ANY_TYPE,
    CALLS,
    NUMBERS,
    Draft,
    Operand,
    as_size,
    is_fixed,
    require,
)
from ultra_infer.conformance.random_graphs.recipes.registry import operator

_INT64 = np.iinfo(np.int64)
_INT32 = np.iinfo(np.int32)
_RANKS_WITH_AXES = range(1, 6)


def transposed(draft: Draft, x: Operand) -> Operand:
    """Add a Transpose: of the last two axes, of the channels to or from the end, or of any."""
    axes = list(range(x.rank))
    require(axes)
    last_two_swapped = axes[:-2] + axes[-2:][::-1]
    channels_last = axes[:1] + axes[2:] + axes[1:2]
    channels_first = axes[:1] + axes[1:][-1:] + axes[1:-1]
    shuffled = draft.random.sample(axes, x.rank)
    return draft.op(
        "Transpose", x, perm=draft.pick(None, last_two_swapped, channels_last, channels_first, shuffled, shuffled)
    )


def reshaped(draft: Draft, x: Operand) -> Operand:
    """Add a Reshape that merges, splits or adds axes. Its target may copy a length with 0, or leave one out with -1."""
    sizes = list(x.shape)
    for _ in range(draft.between(1, 2)):
        axis = draft.between(0, len(sizes))
        change = draft.pick("merge", "merge", "split", "split", "add", "swap")
        if change == "merge":
            sizes[axis : axis + 2] = [tuple(math.prod(size[call] for size in sizes[axis : axis + 2]) for call in CALLS)]
        elif change == "swap":
            sizes[axis : axis + 2] = sizes[axis : axis + 2][::-1]
        elif change == "split" and axis < len(sizes):
            factor = draft.pick(*(n for n in (1, 2, 3, 4) if all(length % n == 0 for length in sizes[axis])))
            sizes[axis : axis + 1] = [as_size(factor), tuple(length // factor for length in sizes[axis])]
        else:
            sizes.insert(axis, as_size(1))

    allow_zero = draft.opset >= 14 and draft.chance(0.5 if x.shortest == 0 else 0.1)
    target = []
    for axis, size in enumerate(sizes):
        can_copy = not allow_zero and axis < x.rank and x.shape[axis] == size
        can_infer = -1 not in target and all(min(other) > 0 for other in sizes[:axis] + sizes[axis + 1 :])
        can_state = is_fixed(size) and (allow_zero or size[0] > 0)
        if can_copy and (not can_state or draft.chance(0.3)):
            target.append(0)
        elif can_infer and (not can_state or draft.chance(0.2)):
            target.append(-1)
        else:
            require(can_state)
            target.append(size[0])
    return draft.op("Reshape", x, draft.literal(target), allowzero=1 if allow_zero else None, shape=sizes)


def sliced(draft: Draft, x: Operand) -> Operand:
    """Add a Slice, whose bounds may lie outside the tensor and whose steps may be negative."""
    axes = draft.axes(x.rank)
    dtype = draft.pick("int64", "int64", "int64", "int32")
    limits = np.iinfo(dtype)
    starts, ends, steps = [], [], []
    for axis in axes:
        length = max(x.shape[axis])
        step = draft.pick(1, 1, 1, 2, 3, -1, -1, -2)
        if draft.chance(0.2):
            bounds = (limits.min, limits.max, _INT32.max, *draft.several(4, -length - 2, length + 2))
            start, end = draft.pick(*bounds), draft.pick(*bounds)
        elif step > 0:
            start, end = draft.between(0, length // 2), draft.pick(limits.max, length, length // 2 + 1, -1)
        else:
            start, end = draft.pick(-1, length, length // 2), draft.pick(limits.min, -length - 1, 0)
        starts.append(start)
        ends.append(end)
        steps.append(step)
    step_operand = None if set(steps) == {1} and draft.chance(0.6) else draft.literal(steps, dtype, 0.96)
    axes_operand = None if axes == list(range(len(axes))) and draft.chance(0.5) else draft.literal(axes, dtype, 0.98)
    return draft.op("Slice", x, draft.literal(starts, dtype), draft.literal(ends, dtype), axes_operand, step_operand)


def padded(draft: Draft, x: Operand, axes: Sequence[int]) -> Operand:
    """Add a Pad of these axes in any mode. Only a constant one also crops."""
    mode = draft.pick("constant", "constant", None, "reflect", "edge", "wrap" if draft.opset >= 19 else None)
    is_constant = mode in ("constant", None)
    require(is_constant or x.shortest > 0)
    names_axes = draft.opset >= 18 and draft.chance(0.3)
    listed = list(axes) if names_axes else list(range(x.rank))
    begins, ends = [], []
    for axis in listed:
        length = min(x.shape[axis])
        lowest = -1 if is_constant and length > 2 and draft.chance(0.2) else 0
        highest = min(2, length - 1) if mode == "reflect" else 2
        is_padded = axis in axes or axis - x.rank in axes
        begins.append(draft.between(lowest, highest) if is_padded else 0)
        ends.append(draft.between(lowest, highest) if is_padded else 0)
    value = draft.maybe(draft.literal(draft.pick(0, 0, 1, 2.5), x.dtype)) if is_constant else None
    return draft.op("Pad", x, draft.literal(begins + ends), value, mode=mode, axes=listed if names_axes else None)


def concatenated(draft: Draft, x: Operand) -> Operand:
    """Add a Concat of `x` with itself, or with new tensors that may be empty."""
    axis = draft.axis(x.rank)
    parts = [x]
    for _ in range(draft.pick(0, 1, 1, 1, 2)):
        shape = list(x.shape)
        shape[axis] = as_size(0) if draft.chance(0.08) else draft.size(may_be_empty=True)
        parts.append(x if draft.chance(0.2) else draft.tensor(x.dtype, shape))
    draft.random.shuffle(parts)
    return draft.op("Concat", *parts, axis=axis)


def split_up(draft: Draft, x: Operand, axis: int) -> list[Operand]:
    """Add a Split into stated lengths, or into equal parts of which the last may be shorter."""
    count = draft.between(1, 3)
    if draft.chance(0.5):
        cuts = sorted(draft.several(count - 1, 0, x.length(axis)))
        lengths = np.diff([0, *cuts, x.length(axis)]).tolist()
        return draft.multi_op("Split", count, x, axis=axis, split=lengths)
    for length in x.shape[axis]:
        last_part = length - math.ceil(length / count) * (count - 1)
        require(length % count == 0 or (draft.opset >= 18 and last_part > 0))
    return draft.multi_op("Split", count, x, axis=axis, num_outputs=count)


def unsqueezed(draft: Draft, x: Operand) -> Operand:
    """Add an Unsqueeze of one or two axes."""
    count = draft.pick(1, 1, 2)
    rank = x.rank + count
    axes = [axis - draft.pick(0, rank) for axis in draft.random.sample(range(rank), count)]
    return draft.op("Unsqueeze", x, axes=axes)


def squeezed(draft: Draft, x: Operand) -> Operand:
    """Add a Squeeze of some axes of length 1, or of all."""
    ones = [axis - draft.pick(0, x.rank) for axis, size in enumerate(x.shape) if size == as_size(1)]
    require(ones)
    return draft.op("Squeeze", x, axes=draft.maybe(draft.random.sample(ones, draft.between(1, len(ones))), 0.85))


def expanded(draft: Draft, x: Operand) -> Operand:
    """Add an Expand."""
    target = [size[0] if is_fixed(size) else 1 for size in draft.broadcastable(x.shape)]
    if draft.chance(0.5):
        target = [draft.between(1, 3) if size == as_size(1) else 1 for size in (as_size(1), *x.shape)]
    return draft.op("Expand", x, draft.literal(target))


def flattened(draft: Draft, x: Operand) -> Operand:
    """Add a Flatten."""
    return draft.op("Flatten", x, axis=draft.maybe(draft.between(-x.rank, x.rank), 0.8))


def rearranged(draft: Draft, x: Operand) -> Operand:
    """Add any node that only moves the elements of `x`."""
    moves = (
        transposed,
        transposed,
        reshaped,
        reshaped,
        sliced,
        concatenated,
        unsqueezed,
        squeezed,
        expanded,
        flattened,
    )
    return draft.pick(*moves)(draft, x)


@operator(32)
def rearrangement(draft: Draft) -> None:
    rearranged(draft, draft.operand(ANY_TYPE, may_be_empty=True))


@operator(3)
def slice_(draft: Draft) -> None:
    sliced(draft, draft.operand(ANY_TYPE, _RANKS_WITH_AXES, may_be_empty=True))


@operator(5)
def pad(draft: Draft) -> None:
    x = draft.operand(NUMBERS, _RANKS_WITH_AXES, may_be_empty=True)
    padded(draft, x, draft.axes(x.rank))


@operator(4)
def split(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, _RANKS_WITH_AXES, may_be_empty=True)
    split_up(draft, x, draft.axis(x.rank))


@operator(2)
def tile(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, _RANKS_WITH_AXES, may_be_empty=True)
    draft.op("Tile", x, draft.literal(draft.several(x.rank, 0 if draft.chance(0.1) else 1, draft.pick(1, 2, 3))))


@operator(2)
def trilu(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, range(2, 6), may_be_empty=True)
    draft.op("Trilu", x, draft.maybe(draft.literal(draft.between(-4, 4))), upper=draft.pick(None, 0, 1))


@operator(2)
def depth_and_space(draft: Draft) -> None:
    x = draft.operand(NUMBERS, [4])
    block = draft.pick(1, 2, 2, 2, 3)
    if draft.chance(0.5):
        if any(length % block**2 for length in x.shape[1]):
            x = draft.op("Concat", *[x] * block**2, axis=1)
        draft.op("DepthToSpace", x, blocksize=block, mode=draft.pick(None, "DCR", "CRD"))
    else:
        if any(length % block for length in (*x.shape[2], *x.shape[3])):
            x = draft.op("Tile", x, draft.literal([1, 1, block, block]))
        draft.op("SpaceToDepth", x, blocksize=block, mode=draft.pick(None, "DCR", "CRD"))


@operator(1)
def center_crop_pad(draft: Draft) -> None:
    x = draft.operand(NUMBERS, _RANKS_WITH_AXES)
    axes = draft.axes(x.rank)
    draft.op("CenterCropPad", x, draft.literal(draft.several(len(axes), 1, 6)), axes=axes)


@operator(3)
def shape_or_size(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, may_be_empty=True)
    start, end = (draft.maybe(bound, 0.4) for bound in draft.several(2, -x.rank - 1, x.rank + 1))
    draft.op(draft.pick("Shape", "Shape", "Size"), x, start=start, end=end)


@operator(2)
def constant_of_shape(draft: Draft) -> None:
    x = draft.operand(ANY_TYPE, may_be_empty=True)
    value = onnx.numpy_helper.from_array(np.array([draft.pick(0, 1, 2.5)]).astype(draft.dtype(ANY_TYPE)))
    draft.op("ConstantOfShape", draft.op("Shape", x), value=draft.maybe(value, 0.8), shape=x.shape)


@operator(1)
def eye_like(draft: Draft) -> None:
    draft.op("EyeLike", draft.operand(NUMBERS, [2], may_be_empty=True), k=draft.maybe(draft.between(-3, 3)))


@operator(1)
def range_(draft: Draft) -> None:
    dtype = draft.pick("int64", "int32", "float32")
    step = draft.pick(1, 2, 3, -1, -2) * (draft.pick(1, 0.5, 0.25) if dtype == "float32" else 1)
    start = draft.between(-4, 4)
    limit = start + draft.between(-1, 7) * (1 if step > 0 else -1)
    draft.op("Range", *(draft.literal(value, dtype, 0.4) for value in (start, limit, step)))
