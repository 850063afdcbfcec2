"""Recipes for matrix products, normalisations, recurrent layers and attention."""

import numpy as np

from ultra_infer.conformance.random_graphs.draft import FLOATS, Draft, Operand, Size, as_size, require
from ultra_infer.conformance.random_graphs.recipes.registry import operator
from ultra_infer.ir.tensor import Array

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_ACTIVATION_COUNTS = {"RNN": 1, "GRU": 2, "LSTM": 3}
_EQUATIONS = (
    *("ij,jk->ik", "ij,kj->ik", "ij,jk", "ij->ji", "ij->", "ij,ij->i", "ij,j->i", "i,j->ij", "i,i", "ii->i", "ii"),
    *("bij,bjk->bik", "bij,bkj->bki", "ijk->kj", "ijk,k->ji", "kj,ji", "bhid,bhjd->bhij", "ij,jk,kl->il"),
    *("...ij,...jk->...ik", "...ij,kj->...ki", "...i->...", "i...,i->...", "...ii->...i"),
)


def epsilon(draft: Draft) -> float | None:
    """Return a normalisation's epsilon, or None for its default."""
    return draft.pick(None, None, 1e-6, 1e-3, 0.5)


def multiplied(draft: Draft, x: Operand) -> Operand:
    """Add a MatMul of `x`, on either side, with a vector, a matrix or a batch of matrices."""
    require(x.rank)
    batch = draft.broadcastable(x.shape[:-2]) if draft.chance(0.3) else []
    is_vector = draft.chance(0.15)
    other_length = draft.size(may_be_empty=True)
    if draft.chance(0.75):
        shape = [x.shape[-1]] if is_vector else [*batch, x.shape[-1], other_length]
        return draft.op("MatMul", x, draft.tensor(x.dtype, shape, constant=0.7))
    inner = x.shape[-min(2, x.rank)]
    shape = [inner] if is_vector else [*batch, other_length, inner]
    return draft.op("MatMul", draft.tensor(x.dtype, shape, constant=0.7), x)


def gemm_of(draft: Draft, x: Operand) -> Operand:
    """Add a Gemm."""
    require(x.rank == 2)
    transposes_a, transposes_b = draft.chance(0.3), draft.chance(0.5)
    rows, inner = x.shape[::-1] if transposes_a else x.shape
    columns = draft.size()
    b = draft.weight(x.dtype, [columns, inner] if transposes_b else [inner, columns])
    c = draft.maybe(draft.weight(x.dtype, draft.broadcastable([rows, columns], may_grow=False)), 0.7)
    alpha, beta = (draft.pick(None, None, 0.5, -2.0, 0.0) for _ in range(2))
    return draft.op("Gemm", x, b, c, transA=int(transposes_a), transB=int(transposes_b), alpha=alpha, beta=beta)


def batch_normalised(draft: Draft, x: Operand) -> Operand:
    """Add a BatchNormalization that uses stored statistics."""
    require(x.rank >= 2)
    scale, bias, mean = (draft.weight(x.dtype, [x.shape[1]]) for _ in range(3))
    variance = draft.weight(x.dtype, [x.shape[1]], "positive")
    return draft.op(
        "BatchNormalization", x, scale, bias, mean, variance, epsilon=epsilon(draft), momentum=draft.maybe(0.5, 0.2)
    )


def layer_normalised(draft: Draft, x: Operand) -> Operand:
    """Add a LayerNormalization or an RMSNormalization, whose weights may broadcast."""
    require(x.rank and x.shortest > 0)
    axis = draft.pick(-1, draft.axis(x.rank))
    shape = list(x.shape[axis:])
    if draft.chance(0.25):
        shape = draft.pick(shape[-1:], draft.broadcastable(shape, may_grow=False))
    scale = draft.weight(x.dtype, shape)
    if draft.opset >= 23 and draft.chance(0.5):
        return draft.op("RMSNormalization", x, scale, axis=axis, epsilon=epsilon(draft))
    bias = draft.maybe(draft.weight(x.dtype, shape), 0.7)
    count = draft.pick(1, 1, 1, 1, 3)
    return draft.multi_op("LayerNormalization", count, x, scale, bias, axis=axis, epsilon=epsilon(draft))[0]


@operator(7)
def matmul(draft: Draft) -> None:
    multiplied(draft, draft.operand((*FLOATS, "int32", "int64"), range(1, 6), may_be_empty=True))


@operator(3)
def gemm(draft: Draft) -> None:
    gemm_of(draft, draft.operand(FLOATS, [2], may_be_empty=True))


@operator(3)
def einsum(draft: Draft) -> None:
    x = draft.operand((*FLOATS, "int32", "int64"), range(1, 5), may_be_empty=True)
    equation = draft.pick(*_EQUATIONS)
    first, *others = equation.partition("->")[0].split(",")
    before, ellipsis, after = first.partition("...")
    spare = x.rank - len(before) - len(after)
    require(spare >= 0 if ellipsis else spare == 0)
    batch = x.shape[len(before) : len(before) + spare]
    sizes: dict[str, Size] = {}
    for letter, size in zip(before + after, x.shape[: len(before)] + x.shape[len(before) + spare :], strict=True):
        require(sizes.setdefault(letter, size) == size)
    operands = [x]
    for term in others:
        shape = [sizes.setdefault(letter, draft.size()) for letter in term.removeprefix("...")]
        operands.append(draft.tensor(x.dtype, [*batch, *shape] if "..." in term else shape))
    output = _einsum_output(equation)
    result = [size for letter in output.replace("...", ".") for size in (batch if letter == "." else [sizes[letter]])]
    draft.op("Einsum", *operands, equation=equation, shape=result)


def _einsum_output(equation: str) -> str:
    """Return the output's letters. Where they are not stated, they are those that occur once, in alphabetical order."""
    inputs, arrow, output = equation.partition("->")
    return (
        output
        if arrow
        else "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    )


@operator(1)
def determinant(draft: Draft) -> None:
    x = draft.operand(["float32"], range(2, 5))
    require(x.shape[-1] == x.shape[-2] and max(x.shape[-1]) <= 4)
    draft.op("Det", x)


@operator(3)
def batch_normalisation(draft: Draft) -> None:
    batch_normalised(draft, draft.operand(FLOATS, range(2, 6)))


@operator(4)
def layer_normalisation(draft: Draft) -> None:
    layer_normalised(draft, draft.operand(FLOATS, range(1, 6)))


@operator(3)
def channel_normalisation(draft: Draft) -> None:
    x = draft.operand(FLOATS, range(3, 6))
    channels = x.length(1)
    op_type = draft.pick("InstanceNormalization", "GroupNormalization")
    groups = draft.pick(*(count for count in range(1, channels + 1) if channels % count == 0))
    scale, bias = draft.weight(x.dtype, [channels]), draft.weight(x.dtype, [channels])
    draft.op(op_type, x, scale, bias, num_groups=groups, epsilon=epsilon(draft), shape=x.shape)


@operator(2)
def lp_normalisation(draft: Draft) -> None:
    x = draft.operand(FLOATS, range(1, 6))
    draft.op("LpNormalization", x, axis=draft.maybe(draft.axis(x.rank)), p=draft.pick(None, 1, 2))


@operator(1)
def mean_variance_normalisation(draft: Draft) -> None:
    x = draft.operand(["float32"], range(2, 5))
    axes = sorted(axis % x.rank for axis in draft.axes(x.rank))
    require(any(min(x.shape[axis]) > 1 for axis in axes))
    draft.op("MeanVarianceNormalization", x, axes=axes, shape=x.shape)


@operator(1)
def local_response_normalisation(draft: Draft) -> None:
    alpha, beta, bias = draft.maybe(0.5), draft.pick(None, 0.5, 1.0), draft.maybe(2.0)
    draft.op("LRN", draft.operand(FLOATS, [4]), size=draft.pick(1, 2, 3, 3, 5), alpha=alpha, beta=beta, bias=bias)


@operator(4)
def recurrent(draft: Draft) -> None:
    x = draft.operand(["float32"], [3])
    op_type = draft.pick(*_GATES)
    is_batch_first = draft.opset >= 14 and draft.chance(0.15)
    steps, batch = (x.shape[1], x.shape[0]) if is_batch_first else x.shape[:2]
    require(max(steps) <= 6)  # A long recurrence amplifies rounding.
    direction = draft.pick("forward", "forward", "reverse", "bidirectional")
    directions = 2 if direction == "bidirectional" else 1
    hidden = draft.between(1, 4)
    rows = _GATES[op_type] * hidden
    state_shape: list[Size | int] = [batch, directions, hidden] if is_batch_first else [directions, batch, hidden]
    lengths = draft.filled([batch], lambda dims, _: draft.numpy_random.randint(1, min(steps) + 1, dims).astype("int32"))
    inputs = [
        x,
        draft.weight(x.dtype, [directions, rows, x.length(2)]),
        draft.weight(x.dtype, [directions, rows, hidden]),
        draft.maybe(draft.weight(x.dtype, [directions, 2 * rows])),
        draft.maybe(lengths, 0.3),
        draft.maybe(draft.weight(x.dtype, state_shape)),
    ]
    if op_type == "LSTM":
        inputs.append(draft.maybe(draft.weight(x.dtype, state_shape)))
        inputs.append(draft.maybe(draft.weight(x.dtype, [directions, 3 * hidden]), 0.2))
    activations = [
        draft.pick("Tanh", "Sigmoid", "Relu", "Softsign") for _ in range(_ACTIVATION_COUNTS[op_type] * directions)
    ]
    draft.multi_op(
        op_type,
        draft.between(1, 3 if op_type == "LSTM" else 2),
        *inputs,
        hidden_size=hidden,
        direction=direction,
        layout=1 if is_batch_first else None,
        activations=draft.maybe(activations, 0.25),
        clip=draft.maybe(0.75, 0.15),
        linear_before_reset=draft.maybe(1),
    )


@operator(4)
def attention(draft: Draft) -> None:
    require(draft.opset >= 23)
    query = draft.operand(FLOATS, [3, 4])
    dtype, batch = query.dtype, query.shape[0]
    keys = draft.size()
    if query.rank == 4:
        heads, width, queries = query.length(1), query.length(3), query.shape[2]
    else:
        heads = draft.pick(*(count for count in (1, 2, 3, 4) if query.length(2) % count == 0))
        width, queries = query.length(2) // heads, query.shape[1]
    kv_heads = draft.pick(*(count for count in range(1, heads + 1) if heads % count == 0))
    widths = (width, draft.pick(width, draft.between(1, 4)))
    key, value = (
        draft.tensor(
            dtype, [batch, kv_heads, keys, each] if query.rank == 4 else [batch, keys, kv_heads * each], constant=0.1
        )
        for each in widths
    )

    past: list[Operand] = []
    if draft.chance(0.3):
        past_length = draft.size()
        past = [draft.tensor(dtype, [batch, kv_heads, past_length, each], constant=0.1) for each in widths]
        keys = tuple(new + old for new, old in zip(keys, past_length, strict=True))

    def sees_the_first_key(lengths: tuple[int, ...], _: int) -> Array:
        return np.asarray((draft.numpy_random.random_sample(lengths) < 0.6) | (np.arange(lengths[-1]) == 0))

    mask_shape = [*draft.pick([], [batch, as_size(1)], [batch, as_size(heads)]), queries, keys]
    mask = draft.pick(None, draft.weight(dtype, mask_shape), draft.filled(mask_shape, sees_the_first_key))
    draft.multi_op(
        "Attention",
        3 if past else 1,
        *(query, key, value, mask, *past),
        is_causal=draft.maybe(1, 0.4),
        scale=draft.maybe(0.3, 0.4),
        softcap=draft.maybe(2.0, 0.2),
        q_num_heads=heads if query.rank == 3 else None,
        kv_num_heads=kv_heads if query.rank == 3 else None,
    )


@operator(2)
def rotary_embedding(draft: Draft) -> None:
    require(draft.opset >= 23)
    x = draft.operand(FLOATS, [4])
    batch, _, steps, _ = x.shape
    require(x.length(3) % 2 == 0)
    turned = 2 * draft.between(1, x.length(3) // 2)
    rows = max(steps) + 2
    positions = draft.maybe(
        draft.filled([batch, steps], lambda dims, _: draft.numpy_random.randint(0, rows, dims).astype("int64"))
    )
    table_shape: list[Size | int] = [rows, turned // 2] if positions else [batch, steps, turned // 2]
    cos, sin = (draft.weight(x.dtype, table_shape, "unit") for _ in range(2))
    stated = turned if turned < x.length(3) else draft.maybe(turned)
    draft.op("RotaryEmbedding", x, cos, sin, positions, interleaved=draft.maybe(1), rotary_embedding_dim=stated)
