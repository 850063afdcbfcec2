"""Multi-head attention: without a cache for an encoder, and causal over a KV cache for a decoder.

Queries, keys, values and results are all [batch, tokens, heads * head size].
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ultra_infer.contract.state import StateSpec, StateTensor
from ultra_infer.graph.attention import write_biased_mask, write_mask, write_positions
from ultra_infer.nn.decoder import DecoderInputs
from ultra_infer.nn.encoder import self_attention
from ultra_infer.nn.name_scope import NameScope

_KEEP = 0
"""In the shape of a Reshape, this leaves a dimension as it is."""
_HEADS_FIRST = [0, 2, 1, 3]
_HEADS_FIRST_AND_TRANSPOSED = [0, 2, 3, 1]
_CACHE_TOKEN_AXIS = 2


def attend(
    scope: NameScope, query: str, key: str, value: str, *, size: int, heads: int, tokens: int | None = None
) -> str:
    """Return scaled dot-product attention in which every query sees every key.

    `size` is the width of all heads together. Give `tokens` where queries and keys have one fixed number of them.
    """
    if scope.rotates_weights:  # Such a graph's opset has attention as one node.
        return self_attention(scope, query, key, value, mask=None, heads=heads)

    head_size = size // heads
    token_count = _KEEP if tokens is None else tokens

    def split_heads(x: str, order: list[int]) -> str:
        return scope.op("Transpose", scope.op("Reshape", x, [_KEEP, token_count, heads, head_size]), perm=order)

    query = split_heads(query, _HEADS_FIRST)
    key = split_heads(key, _HEADS_FIRST_AND_TRANSPOSED)
    value = split_heads(value, _HEADS_FIRST)
    scores = scope.op("Mul", scope.op("MatMul", query, key), 1 / math.sqrt(head_size))
    mixed = scope.op("MatMul", scope.op("Softmax", scores, axis=-1), value)
    return scope.op("Reshape", scope.op("Transpose", mixed, perm=_HEADS_FIRST), [_KEEP, token_count, size])


class AttentionCache:
    """The KV cache of all of a decoder's layers, and attention over it. Making it adds its inputs to the graph.

    Backends recognise these nodes, and replace them with their engine's fused attention. `constants` names the
    graph's inputs that are set once for each sequence, such as those of a `CrossAttention`.
    """

    def __init__(
        self, inputs: DecoderInputs, *, layers: int, key_heads: int, head_size: int, constants: Sequence[str] = ()
    ) -> None:
        self._graph = inputs.graph
        self._key_heads = key_heads
        self._head_size = head_size
        tensors = tuple(tensor for layer in range(layers) for tensor in _cache_tensors(layer))
        self._spec = StateSpec(tensors, inputs.token_ids, lengths=inputs.past_lengths, constants=tuple(constants))
        for tensor in tensors:
            self._graph.input(tensor.input, np.float32, ["batch", key_heads, "past", head_size])
        positions, key_positions = write_positions(self._graph, inputs.token_ids, inputs.past_lengths, tensors[0].input)
        self.positions = positions
        """The place of each new token in its sequence, [batch, new]."""
        self._key_positions = key_positions
        self._mask_by_window: dict[int | None, str] = {}
        self._extended: dict[StateTensor, str] = {}

    def causal_mask(self, window: int | None = None) -> str:
        """Return the mask that lets a token see itself and those before it: all, or `window` tokens in total."""
        if window not in self._mask_by_window:
            self._mask_by_window[window] = write_mask(self._graph, self.positions, self._key_positions, window)
        return self._mask_by_window[window]

    def biased_causal_mask(self, bias: Callable[[str, str], str]) -> str:
        """Return a causal mask that also adds to the scores. `bias` gets the positions of the queries and the keys."""
        return write_biased_mask(self._graph, self.causal_mask(), bias(self.positions, self._key_positions))

    def attend(
        self,
        scope: NameScope,
        layer: int,
        query: str,
        key: str,
        value: str,
        mask: str,
        *,
        heads: int,
        scale: float | None = None,
    ) -> str:
        """Append the new keys and values to a layer's cache, and return the attention of `heads` query heads to it.

        `scale` multiplies the scores. By default it is one over the root of the head size.
        """
        keys, values = _cache_tensors(layer)
        inputs = [query, key, value, mask, keys.input, values.input]
        with scope.naming():
            attended, all_keys, all_values = self._graph.op_n(
                3, "Attention", *inputs, q_num_heads=heads, kv_num_heads=self._key_heads, scale=scale
            )
        self._extended[keys] = all_keys
        self._extended[values] = all_values
        return attended

    def write_outputs(self) -> None:
        """Make each layer's keys and values outputs, and record in the graph which input each of them feeds."""
        shape: list[int | str] = ["batch", self._key_heads, "total", self._head_size]
        for tensor in self._spec.tensors:
            self._graph.output(self._extended[tensor], tensor.output, np.float32, shape)
        self._graph.metadata |= self._spec.to_metadata()


def _cache_tensors(layer: int) -> tuple[StateTensor, StateTensor]:
    """Return the input and output names of a layer's keys, and those of its values."""
    keys = StateTensor(f"past.{layer}.key", f"present.{layer}.key", _CACHE_TOKEN_AXIS)
    values = StateTensor(f"past.{layer}.value", f"present.{layer}.value", _CACHE_TOKEN_AXIS)
    return keys, values
