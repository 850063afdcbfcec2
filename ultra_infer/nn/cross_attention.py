"""The attention of a decoder to what its encoder has read, which is called the source.

The encoder's graph gives each decoder layer's keys and values as its outputs. The decoder's graph takes them as
inputs of the same names, and its state holds them as the constants of a sequence.
"""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np

from ultra_infer.graph import GraphBuilder
from ultra_infer.nn.name_scope import NameScope

_MASK = "source.mask"
_MASK_SHAPE: list[int | str] = ["batch", 1, 1, "source"]
_HEADS_FIRST = [0, 2, 1, 3]
_HEADS_FIRST_AND_TRANSPOSED = [0, 2, 3, 1]


@dataclass(frozen=True)
class CrossAttention:
    """Writes both sides of the cross-attention of all layers.

    `source_length` is the number of positions in every source. Without it sources differ, and have a mask.
    """

    _: KW_ONLY
    layers: int
    heads: int
    head_size: int
    source_length: int | None = None
    scale: float | None = None
    """The factor on the scores. By default it is one over the root of the head size."""

    def write_source(self, scope: NameScope, layer: int, key: str, value: str) -> None:
        """In the encoder, make outputs of a layer's keys and values, which are [batch, source, heads * head size]."""
        scale = 1 / math.sqrt(self.head_size) if self.scale is None else self.scale
        keys = self._split_heads(scope, scope.op("Mul", key, scale), _HEADS_FIRST_AND_TRANSPOSED)
        values = self._split_heads(scope, value, _HEADS_FIRST)
        for tensor, (name, shape) in zip((keys, values), self._shapes(layer).items(), strict=True):
            scope.graph.output(tensor, name, np.float32, shape)

    def write_mask(self, graph: GraphBuilder, key_mask: str) -> None:
        """In the encoder, make an output of `TextInputs.key_mask`."""
        graph.output(key_mask, _MASK, np.float32, _MASK_SHAPE)

    def add_inputs(self, graph: GraphBuilder) -> list[str]:
        """In the decoder, add the inputs for the source. Return their names, for `AttentionCache`'s `constants`."""
        shapes = {name: shape for layer in range(self.layers) for name, shape in self._shapes(layer).items()}
        if self.source_length is None:
            shapes[_MASK] = _MASK_SHAPE
        return [graph.input(name, np.float32, shape) for name, shape in shapes.items()]

    def attend(self, scope: NameScope, layer: int, query: str) -> str:
        """In the decoder, return the attention of a layer's queries to the source."""
        keys, values = self._shapes(layer)
        scores = scope.op("MatMul", self._split_heads(scope, query, _HEADS_FIRST), keys)
        if self.source_length is None:
            scores = scope.op("Add", scores, _MASK)
        mixed = scope.op("MatMul", scope.op("Softmax", scores, axis=-1), values)
        return scope.op("Reshape", scope.op("Transpose", mixed, perm=_HEADS_FIRST), [0, 0, self.heads * self.head_size])

    def _shapes(self, layer: int) -> dict[str, list[int | str]]:
        """Return the shapes of a layer's keys and values by their names. The keys are stored scaled and transposed."""
        source = self.source_length or "source"
        return {
            f"source.{layer}.key": ["batch", self.heads, self.head_size, source],
            f"source.{layer}.value": ["batch", self.heads, source, self.head_size],
        }

    def _split_heads(self, scope: NameScope, x: str, order: list[int]) -> str:
        return scope.op("Transpose", scope.op("Reshape", x, [0, 0, self.heads, self.head_size]), perm=order)
