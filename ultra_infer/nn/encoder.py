"""What the text tasks expect of an encoder's graph, and the attention that such a graph is made of."""

import numpy as np

from ultra_infer.graph import GraphBuilder
from ultra_infer.graph.attention import HIDDEN_SCORE, write_mask
from ultra_infer.nn.decoder import CONTEXT_KEY
from ultra_infer.nn.name_scope import NameScope

ENCODER = "encoder"
"""The role of the graph that reads the source of an encoder-decoder."""

ENCODER_PRECISIONS = ("fp32", "int8")
"""The precisions in which a text encoder stores its weights. The first is the default."""


class TextInputs:
    """The inputs of a graph that reads whole texts, which are padded at their ends. Making it adds them to the graph.

    `max_tokens` is the length of the longest text that the graph takes.
    """

    def __init__(self, graph: GraphBuilder, max_tokens: int) -> None:
        self.graph = graph
        self.token_ids = graph.input("input_ids", np.int64, ["batch", "tokens"])
        self._attention_mask = graph.input("attention_mask", np.int64, ["batch", "tokens"])
        graph.metadata[CONTEXT_KEY] = str(max_tokens)

    def token_types(self) -> str:
        """Add the input that says which text of a pair each token belongs to, and return it."""
        return self.graph.input("token_type_ids", np.int64, ["batch", "tokens"])

    def positions(self) -> str:
        """Write and return the place of each token in its text, [1, tokens]."""
        graph = self.graph
        token_count = graph.op("Gather", graph.op("Shape", self.token_ids), 1)
        return graph.op("Unsqueeze", graph.op("Range", 0, token_count, 1), [0])

    def key_mask(self) -> str:
        """Write and return what hides the padding when it is added to attention's scores, [batch, 1, 1, tokens]."""
        graph = self.graph
        is_token = graph.op("Unsqueeze", graph.op("Greater", self._attention_mask, 0), [1, 2])
        return graph.op("Where", is_token, 0.0, HIDDEN_SCORE)

    def padding_mask(self) -> str:
        """Do as `key_mask` does, with a row for each query, as `self_attention` needs: [batch, 1, tokens, tokens]."""
        graph = self.graph
        token_count = graph.op("Gather", graph.op("Shape", self.token_ids), [1])
        return graph.op("Expand", self.key_mask(), graph.op("Concat", [1, 1], token_count, [1], axis=0))


def self_attention(
    scope: NameScope, query: str, key: str, value: str, mask: str | None, *, heads: int, scale: float | None = None
) -> str:
    """Return multi-head attention as one node, which engines run fused. The graph's opset must be 23 or more.

    `mask` is added to the scores, and is [batch, 1 or heads, tokens, tokens]. `scale` multiplies them, and by default
    is one over the root of the head size.
    """
    masks = [] if mask is None else [mask]
    return scope.op("Attention", query, key, value, *masks, q_num_heads=heads, kv_num_heads=heads, scale=scale)


class UncachedAttention:
    """Stands in for an `AttentionCache` where a decoder's blocks read whole texts at once, as an embedder's do."""

    def __init__(self, inputs: TextInputs, *, key_heads: int) -> None:
        graph = inputs.graph
        self._graph = graph
        self._key_heads = key_heads
        self.positions = graph.op("Expand", inputs.positions(), graph.op("Shape", inputs.token_ids))
        """The place of each token in its text, [batch, tokens]."""
        self._key_mask = inputs.key_mask()
        self._mask_by_window: dict[int | None, str] = {}

    def causal_mask(self, window: int | None = None) -> str:
        """Return the mask that lets a token see itself and those before it: all, or `window` tokens in total."""
        if window not in self._mask_by_window:
            is_visible = write_mask(self._graph, self.positions, self.positions, window)
            self._mask_by_window[window] = self._graph.op("Where", is_visible, self._key_mask, HIDDEN_SCORE)
        return self._mask_by_window[window]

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
        """Return the attention of `heads` query heads to these keys and values alone."""
        return scope.op(
            "Attention", query, key, value, mask, q_num_heads=heads, kv_num_heads=self._key_heads, scale=scale
        )
