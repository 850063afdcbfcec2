"""A layer's place in a model: where its weights are in the checkpoint, and what its nodes are called."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

from ultra_infer.graph import GraphBuilder
from ultra_infer.graph.builder import Operand
from ultra_infer.graph.rotating_builder import RotatingBuilder
from ultra_infer.ir.tensor import Array
from ultra_infer.nn.weights import Weights


@dataclass(frozen=True)
class NameScope:
    """A dotted prefix such as `model.layers.0.mlp`, in a checkpoint and in the graph that is written from it.

    `Checkpoint.graph` gives the root, and `scope / "mlp"` goes one level down. Nodes are named after their scope,
    so that a trace reads like the model's layers.
    """

    graph: GraphBuilder
    """The graph that is being written. Use it for inputs, outputs, and nodes that belong to no layer."""
    precision: str
    """The precision in which projections and embeddings store their weights."""
    _weights: Weights
    name: str = ""
    _weight_prefix: str = ""
    _kept_at_int8: frozenset[str] = frozenset()
    scales_by_channel: bool = False
    """Whether quantised projections have eight bits and a scale for each output, and not one for each block."""
    centres_int4: bool = False
    """Whether int4 weights go without zero points, and keep fewer layers at int8, which decodes faster on a CPU."""

    @property
    def rotates_weights(self) -> bool:
        """Whether the graph stores its projections and embeddings rotated, in int8."""
        return isinstance(self.graph, RotatingBuilder)

    def __truediv__(self, child: str | int) -> Self:
        name = _join(self.name, child)
        precision = "int8" if name in self._kept_at_int8 else self.precision
        return replace(self, name=name, precision=precision, _weight_prefix=_join(self._weight_prefix, child))

    def with_weights_of(self, child: str) -> Self:
        """Return a scope that reads the weights of `child`, and still gives its nodes this scope's name."""
        return replace(self, _weight_prefix=_join(self._weight_prefix, child))

    def keeping_int8(self, children: Iterable[str]) -> Self:
        """Return this scope, with the named layers below it stored as int8 whatever the precision of the rest."""
        names = frozenset(_join(self.name, child) for child in children)
        return replace(self, _kept_at_int8=self._kept_at_int8 | names)

    def for_many_tokens(self) -> Self:
        """Return this scope, with quantised projections in the form that is fastest on many tokens at once."""
        return replace(self, scales_by_channel=True)

    def has(self, name: str) -> bool:
        """Return whether the checkpoint stores this weight."""
        return _join(self._weight_prefix, name) in self._weights

    def read(self, name: str, *shape: int) -> Array:
        """Return a weight of the checkpoint as float32. It is an error if it is missing or has another shape."""
        return self._weights.read(_join(self._weight_prefix, name), *shape)

    def weight(self, name: str, array: Array) -> str:
        """Store an array in the graph, and return its tensor."""
        with self.naming():
            return self.graph.weight(name, array)

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add an ONNX node, and return its output. An input may be a tensor, a number, a list or an array."""
        with self.naming():
            return self.graph.op(op_type, *inputs, **attributes)

    def naming(self) -> AbstractContextManager[None]:
        """Return a context in which everything that is added to `graph` is named after this scope."""
        return self.graph.scope(self.name) if self.name else nullcontext()


def _join(prefix: str, child: str | int) -> str:
    return f"{prefix}.{child}" if prefix else str(child)
