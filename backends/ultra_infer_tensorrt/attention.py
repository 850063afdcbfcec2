"""Rewrites a decoder's attention for TensorRT, whose Attention operator takes no KV cache and has only one output.

The past and the new keys and values are joined by Concat nodes in front of it.
"""

import math
from dataclasses import dataclass

import onnx

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement, cached_attention, replace_nodes

MASKS_PADDING = "ultra_infer.tensorrt.masks_padding"
"""A key of the metadata. It marks a lowered decoder in which no layer sees the cache beyond each row's length."""

_FUSED_HEAD_SIZES = range(16, 257, 8)
"""The sizes for which TensorRT has a fused kernel. It has them only in fp16 and bf16."""

# The inputs of ONNX's Attention operator, by position.
_QUERY, _KEY, _VALUE, _MASK, _PAST_KEY, _PAST_VALUE = range(6)

_SWAP_TOKENS_AND_HEADS = [0, 2, 1, 3]
_POSITION_AXIS = 2
# In the shape of a Reshape, these keep a dimension as it is, and fill one with whatever is left.
_KEEP, _REST = 0, -1


@dataclass(frozen=True)
class _Heads:
    """How many heads a layer has for its queries and for its keys and values, and how wide each is."""

    queries: int
    keys: int
    size: int


def lower_cached_attention(graph: ui.Graph, may_fuse: bool) -> tuple[ui.Graph, set[str]]:
    """Return the graph with every attention over its KV cache rewritten, and the tensors that must stay in fp32.

    Without `may_fuse`, or where no fused kernel fits, the attention is spelt out. Its scores might overflow fp16.
    """
    spec = ui.StateSpec.from_metadata(graph.metadata)
    if spec is None:
        return graph, set()
    fp32_tensors: set[str] = set()
    lowered_layers: list[Node] = []

    def rewrite(node: Node) -> list[onnx.NodeProto] | None:
        attention = cached_attention(node, spec, variants=True, biased=True)
        heads = _heads_of(node) if attention else None
        if attention is None or heads is None:
            return None
        new = Replacement(node)
        query = _split_heads(new, node.input(_QUERY), heads.queries, heads.size)
        keys = _append_to_cache(new, node.input(_PAST_KEY), node.input(_KEY), heads)
        values = _append_to_cache(new, node.input(_PAST_VALUE), node.input(_VALUE), heads)
        if may_fuse and heads.size in _FUSED_HEAD_SIZES and attention.bias is None:
            attended = new.op("Attention", query, keys, values, node.input(_MASK), scale=attention.scale)
        else:
            scale = 1 / math.sqrt(heads.size) if attention.scale is None else attention.scale
            weights, intermediates = _attention_weights(new, query, keys, node, heads, scale)
            fp32_tensors.update(intermediates)
            attended = _weighted_sum(new, weights, values, heads)
        lowered_layers.append(node)
        return new.giving(_merge_heads(new, attended, heads), keys, values)

    lowered = replace_nodes(graph, rewrite)
    covers_all_state = 2 * len(lowered_layers) == len(spec.tensors)  # A layer has its keys and its values.
    if lowered_layers and covers_all_state:
        lowered.model.metadata_props.add(key=MASKS_PADDING, value="true")
    return lowered, fp32_tensors


def _heads_of(attention: Node) -> _Heads | None:
    """Return the layer's heads, or None unless its keys and values are fp32 heads of one known size."""
    key_shape = attention.shape(_PAST_KEY)
    if not key_shape or key_shape[-1] < 1 or key_shape != attention.shape(_PAST_VALUE):
        return None
    if attention.dtype(_PAST_KEY) != "float32":
        return None
    return _Heads(attention.attribute("q_num_heads"), attention.attribute("kv_num_heads"), key_shape[-1])


def _split_heads(new: Replacement, x: str | None, count: int, size: int) -> str:
    """Turn [batch, new, heads * size] into [batch, heads, new, size]."""
    return new.op("Transpose", new.op("Reshape", x, [_KEEP, _KEEP, count, size]), perm=_SWAP_TOKENS_AND_HEADS)


def _merge_heads(new: Replacement, x: str, heads: _Heads) -> str:
    """Turn [batch, heads, new, size] into [batch, new, heads * size]."""
    by_token = new.op("Transpose", x, perm=_SWAP_TOKENS_AND_HEADS)
    return new.op("Reshape", by_token, [_KEEP, _KEEP, heads.queries * heads.size])


def _append_to_cache(new: Replacement, past: str | None, x: str | None, heads: _Heads) -> str:
    return new.op("Concat", past, _split_heads(new, x, heads.keys, heads.size), axis=_POSITION_AXIS)


def _attention_weights(
    new: Replacement, query: str, keys: str, attention: Node, heads: _Heads, scale: float
) -> tuple[str, list[str]]:
    """Return the softmax of the scores, [batch, heads, new, past + new], and the tensors on the way to it.

    The query heads that share a key head are stacked as further rows of one product, so the keys are not repeated.
    """
    stacked_query = new.op("Reshape", query, [_KEEP, heads.keys, _REST, heads.size])
    products = new.op("MatMul", stacked_query, new.op("Transpose", keys, perm=[0, 1, 3, 2]))
    by_head = new.op("Reshape", products, [_KEEP, heads.queries, _REST, _KEEP])
    scores = new.op("Mul", by_head, scale)
    mask = attention.input(_MASK)
    if attention.dtype(_MASK) == "float32":
        masked = new.op("Add", scores, mask)
    else:
        masked = new.op("Where", mask, scores, -math.inf)  # Each query sees its own key, so no row is all masked.
    weights = new.op("Softmax", masked, axis=-1)
    return weights, [products, by_head, scores, masked, weights]


def _weighted_sum(new: Replacement, weights: str, values: str, heads: _Heads) -> str:
    """Return each query's mix of the values, [batch, heads, new, size]."""
    stacked_weights = new.op("Reshape", weights, [_KEEP, heads.keys, _REST, _KEEP])
    mixed = new.op("MatMul", stacked_weights, values)
    return new.op("Reshape", mixed, [_KEEP, heads.queries, _REST, heads.size])
