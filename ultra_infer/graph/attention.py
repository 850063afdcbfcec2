"""A decoder's attention over its KV cache, as a pattern of standard operators.

A model family writes the positions and the mask with `write_positions` and `write_mask`. A backend that has a fused
attention kernel recognises the same pattern with `cached_attention`, so the two halves must change together.
"""

from dataclasses import dataclass

from ultra_infer.contract.state import StateSpec
from ultra_infer.graph.builder import GraphBuilder
from ultra_infer.ir.node import Node

HIDDEN_SCORE = -1e4
"""Added to a score, this hides its key from the softmax. Unlike the lowest float32, it fits in float16."""

_PADDING_POSITION = 2**30
"""The position that a padding key gets. It is later than every query's, so the causal mask hides it."""

_TOKEN_AXIS = 1
"""The axis that counts positions in the tokens, which are [batch, new]."""
_CACHE_AXIS = 2
"""The axis that counts positions in cached keys and values, which are [batch, heads, past, head size]."""

# The inputs and the outputs of ONNX's Attention operator, by position.
_QUERY, _KEY, _VALUE, _MASK, _PAST_KEY, _PAST_VALUE = range(6)
_RESULT, _PRESENT_KEY, _PRESENT_VALUE, _SCORES = range(4)

_POSITION_IDS = 3
"""The input of RotaryEmbedding that holds the positions."""


def write_positions(g: GraphBuilder, tokens: str, lengths: str, past: str) -> tuple[str, str]:
    """Write and return the positions of the new tokens, [batch, new], and those of all keys, [batch, past + new].

    `past` is any tensor of the KV cache. Its rows are padded at the end, and `lengths` says how many positions of
    each row are real.
    """
    past_lengths = g.op("Unsqueeze", lengths, [1])
    past_indices = _write_indices(g, past, _CACHE_AXIS)
    token_indices = _write_indices(g, tokens, _TOKEN_AXIS)
    positions = g.op("Add", past_lengths, token_indices)

    is_real = g.op("Less", past_indices, past_lengths)
    past_positions = g.op("Where", is_real, past_indices, _PADDING_POSITION)
    key_positions = g.op("Concat", past_positions, positions, axis=1)
    return positions, key_positions


def _write_indices(g: GraphBuilder, tensor: str, axis: int) -> str:
    """Write the row [[0, 1, ..., n - 1]], where n is the tensor's size along `axis`."""
    size = g.op("Gather", g.op("Shape", tensor), axis)
    indices = g.op("Range", 0, size, 1)
    return g.op("Unsqueeze", indices, [0])


def write_mask(g: GraphBuilder, positions: str, key_positions: str, window: int | None) -> str:
    """Write and return the causal mask, [batch, 1, new, past + new], which is true where a query may see a key.

    With a sliding `window`, a query sees only that many keys, its own included.
    """
    queries = g.op("Unsqueeze", positions, [1, 3])
    keys = g.op("Unsqueeze", key_positions, [1, 2])
    distance = g.op("Sub", queries, keys)
    is_causal = g.op("GreaterOrEqual", distance, 0)
    if window is None:
        return is_causal
    is_in_window = g.op("Less", distance, window)
    return g.op("And", is_causal, is_in_window)


def write_biased_mask(g: GraphBuilder, mask: str, bias: str) -> str:
    """Write and return a mask that adds `bias`, [batch, heads, new, past + new], to the scores that `mask` allows.

    The bias may depend only on the tensors that `write_positions` has returned.
    """
    return g.op("Where", mask, bias, HIDDEN_SCORE)


@dataclass(frozen=True)
class CachedAttention:
    """The parts of a causal attention over a KV cache."""

    query: Node | None
    """The RotaryEmbedding node that makes the queries. None means that they are not rotated, and nor are the keys."""
    key: Node | None
    """The RotaryEmbedding node that makes the new keys, or None."""
    positions: str
    """The tensor that holds the positions of the new tokens."""
    key_positions: str
    """The tensor that holds the positions of all keys, cached and new."""
    window: int | None
    """How many keys a query sees, its own included. None means all that came before it."""
    scale: float | None = None
    """The factor on the scores. None means one over the root of the head size."""
    rotated_size: int | None = None
    """How many features at the start of each head are rotated, if not all are."""
    bias: str | None = None
    """The tensor that is added to the scores, [batch, heads, new, past + new], if there is one."""

    @property
    def is_plain_rotary(self) -> bool:
        """Whether it has the default scale, and rotates whole heads."""
        return self.scale is None and self.query is not None and self.rotated_size is None


@dataclass(frozen=True)
class _Mask:
    """What `write_positions` and `write_mask` wrote for one Attention node."""

    positions: str
    key_positions: str
    window: int | None


def cached_attention(
    node: Node, spec: StateSpec, *, variants: bool = False, biased: bool = False
) -> CachedAttention | None:
    """Return the parts of an Attention node over the KV cache that `spec` describes.

    Return None for any other node, and for an attention that is not written exactly as this module writes it.
    An attention with another scale, or that rotates a part of each head or none of it, is returned only with
    `variants`, by which the caller says that it handles those. One with a bias on its scores needs `biased`.
    """
    if node.op_type != "Attention" or not _appends_to_cache(node, spec):
        return None
    if _attribute_names(node) - {"scale"} != {"q_num_heads", "kv_num_heads"} or node.output(_SCORES):
        return None

    mask_maker = node.producer(_MASK)
    bias = None
    if biased and mask_maker is not None and _adds_bias(mask_maker):
        bias = mask_maker.input(1)
        mask_maker = mask_maker.producer(0)
    mask = _match_mask(mask_maker, spec)
    query = _producer(node, _QUERY, "RotaryEmbedding")
    key = _producer(node, _KEY, "RotaryEmbedding")
    if mask is None or not _rotate_alike(query, key, mask.positions):
        return None
    scale = node.attribute("scale") if "scale" in _attribute_names(node) else None
    attention = CachedAttention(
        query, key, mask.positions, mask.key_positions, mask.window, scale, _rotated_size(query), bias
    )
    return attention if variants or attention.is_plain_rotary else None


def _adds_bias(mask: Node) -> bool:
    """Return whether `write_biased_mask` wrote this node."""
    hidden_score = mask.constant(2) if mask.op_type == "Where" else None
    return hidden_score is not None and hidden_score.tolist() == HIDDEN_SCORE


def _appends_to_cache(attention: Node, spec: StateSpec) -> bool:
    """Return whether the node's present keys and values feed back into its past ones."""
    feedback = {(tensor.input, tensor.output) for tensor in spec.tensors if tensor.axis == _CACHE_AXIS}
    keys = (attention.input(_PAST_KEY), attention.output(_PRESENT_KEY))
    values = (attention.input(_PAST_VALUE), attention.output(_PRESENT_VALUE))
    return keys in feedback and values in feedback


def _rotate_alike(query: Node | None, key: Node | None, positions: str) -> bool:
    """Return whether neither is rotated, or both RotaryEmbedding nodes turn the same features by these positions."""
    if query is None or key is None:
        return query is None and key is None
    if any(_attribute_names(rotation) - {"rotary_embedding_dim"} != {"num_heads"} for rotation in (query, key)):
        return False
    if _rotated_size(query) != _rotated_size(key):
        return False
    return query.proto.input[1:] == key.proto.input[1:] and query.input(_POSITION_IDS) == positions


def _rotated_size(rotation: Node | None) -> int | None:
    """Return how many features of a head a RotaryEmbedding node turns, or None if that is all of them."""
    if rotation is None:
        return None
    return rotation.attribute("rotary_embedding_dim", 0) or None


def _match_mask(mask: Node | None, spec: StateSpec) -> _Mask | None:
    """Follow `write_mask` backwards from the node that makes a mask."""
    is_causal = mask
    window = None
    if mask is not None and mask.op_type == "And":
        is_causal = mask.producer(0)
        window = _match_window(mask)
        if window is None:
            return None

    if is_causal is None or is_causal.op_type != "GreaterOrEqual":
        return None
    least_distance = is_causal.constant(1)
    if least_distance is None or least_distance.any():
        return None

    distance = _producer(is_causal, 0, "Sub")
    positions = _producer(_producer(distance, 0, "Unsqueeze"), 0, "Add")
    key_positions = _producer(_producer(distance, 1, "Unsqueeze"), 0, "Concat")
    if positions is None or key_positions is None or not _match_positions(positions, key_positions, spec):
        return None
    return _Mask(positions.stem, key_positions.stem, window)


def _match_window(conjunction: Node) -> int | None:
    """Return the size of the sliding window, if both sides of an And node compare the same distance."""
    is_in_window = _producer(conjunction, 1, "Less")
    if is_in_window is None:
        return None
    is_causal = conjunction.producer(0)
    size = is_in_window.constant(1)
    if size is None or is_causal is None or is_in_window.input(0) != is_causal.input(0):
        return None
    return int(size)


def _match_positions(positions: Node, key_positions: Node, spec: StateSpec) -> bool:
    """Return whether the new positions count on from the cache's lengths, and are appended to the keys' positions."""
    past_lengths = _producer(positions, 0, "Unsqueeze")
    if past_lengths is None or past_lengths.input(0) != spec.lengths:
        return False
    return key_positions.input(1) == positions.stem


def _producer(node: Node | None, index: int, op_type: str) -> Node | None:
    """Return the node that makes an input of `node`, if it is an `op_type`. Calls nest, since None gives None."""
    if node is None:
        return None
    producer = node.producer(index)
    if producer is None or producer.op_type != op_type:
        return None
    return producer


def _attribute_names(node: Node) -> set[str]:
    return {attribute.name for attribute in node.proto.attribute}
