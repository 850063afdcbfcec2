"""The large matrices of a transformer, which are stored in the precision that the user asks for.

Their inputs are [batch, tokens, features].
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from ultra_infer.graph.block_quantisation import CENTRED_INT4, QUANTISED_PRECISIONS
from ultra_infer.graph.builder import GraphBuilder
from ultra_infer.graph.channel_quantisation import ChannelMatrix
from ultra_infer.graph.quantising import Matrix
from ultra_infer.graph.rotating_builder import RotatingBuilder, WaitingProjection
from ultra_infer.graph.rotation import FullRotation, GroupRotation, can_rotate
from ultra_infer.graph.row_quantisation import RowMatrix, RowTable
from ultra_infer.ir.tensor import Array
from ultra_infer.nn.name_scope import NameScope

WEIGHT_PRECISIONS = ("int8", "int4", "fp16", "fp32", "bf16")
"""The precisions in which these layers can store their weights. The first is the default."""

# For bf16 the weights are stored as fp32, and the engine converts them.
_PROJECTION_STORAGE = {"bf16": "fp32"}
# int4 loses too much accuracy in the embedding and output matrices.
_EMBEDDING_STORAGE = _PROJECTION_STORAGE | {"int4": "int8"}


@dataclass(frozen=True)
class Projection:
    """A fully connected layer whose weights are stored in its scope's precision.

    With `transposed`, the checkpoint has the matrix as [inputs, outputs], as transformers' Conv1D does.
    """

    scope: NameScope
    in_features: int
    out_features: int
    _: KW_ONLY
    bias: bool = False
    transposed: bool = False

    def __call__(self, x: str) -> str:
        return _project(self.scope, [(self.scope, self.out_features)], x, self)


@dataclass(frozen=True)
class FusedProjection:
    """Several projections of one input, which run as one matrix product so that the input is read once.

    `out_features` maps each projection's name, relative to `scope`, to its output width. A call takes a tensor's
    name, and returns the names of their outputs in that order. All are stored in the precision of the first,
    unless the scope `centres_int4`.

    If the checkpoint has them as one matrix already, `stored_as` is that one's name. `transposed` is as in
    `Projection`.
    """

    scope: NameScope
    in_features: int
    out_features: Mapping[str, int]
    _: KW_ONLY
    bias: bool = False
    stored_as: str | None = None
    transposed: bool = False

    def __call__(self, x: str) -> list[str]:
        widths = list(self.out_features.values())
        if self.stored_as:
            fused_scope = self.scope / self.stored_as
            parts = [(fused_scope, sum(widths))]
        else:
            fused_scope = self.scope / "+".join(self.out_features)  # For example, self_attn.q_proj+k_proj+v_proj.
            parts = [(self.scope / name, width) for name, width in self.out_features.items()]
        x = _project(fused_scope, parts, x, self)
        with fused_scope.naming():
            return self.scope.graph.op_n(len(widths), "Split", x, widths, axis=2)


class _RotatedTable:
    """A table whose rows are stored rotated, with one scale each."""

    def __init__(self, graph: GraphBuilder, values: Array) -> None:
        self._graph = graph
        self._rotation = FullRotation(values.shape[1])
        self._rows = RowTable(graph, self._rotation.rotate(values))

    def look_up(self, ids: str) -> str:
        with self._graph.scope("rotated_table"):
            return self._rotation.write_inverse(self._graph, self._rows.look_up(ids))

    def project(self, x: str) -> str:
        with self._graph.scope("rotated_table"):
            x = self._rotation.write(self._graph, x)
        return self._rows.project(x)


class Embedding:
    """A table with one row for each token, stored in its scope's precision but in no less than eight bits.

    The table is written when the layer is made, and not when it is called, so that a tied output layer can share it.
    """

    def __init__(self, scope: NameScope, rows: int, size: int) -> None:
        storage = _EMBEDDING_STORAGE.get(scope.precision, scope.precision)
        values = scope.read("weight", rows, size)
        self._table: Matrix | _RotatedTable
        with scope.naming():
            if scope.rotates_weights and can_rotate(size):
                self._table = _RotatedTable(scope.graph, values)
            else:
                self._table = Matrix(scope.graph, values, storage)

    def __call__(self, ids: str) -> str:
        """Return the rows for ids of [batch, tokens]."""
        return self._table.look_up(ids)

    def as_linear(self, x: str) -> str:
        """Return the product of `x` with each row, as a language model's output layer does."""
        return self._table.project(x)


class TokenEmbedding:
    """Both ends of a language model: the table of token embeddings, and the output layer, which may be that table.

    As in transformers, a `tied` model whose checkpoint has an output layer that differs from the table uses that one.
    """

    def __init__(self, scope: NameScope, head_scope: NameScope, rows: int, size: int, *, tied: bool) -> None:
        self._head_scope = head_scope
        self._shape = (rows, size)
        self._is_tied = tied
        if tied and head_scope.has("weight"):
            if scope.has("weight"):
                self._is_tied = np.array_equal(scope.read("weight", rows, size), head_scope.read("weight", rows, size))
            else:
                scope = head_scope  # The one matrix is stored under the output layer's name.
        self._table = Embedding(scope, rows, size)
        self._table_scope = scope
        self._head = self._table if self._is_tied else None

    def __call__(self, ids: str) -> str:
        """Return the embeddings of tokens, whose ids are [batch, tokens]."""
        return self._table(ids)

    def write_output_layer(self) -> Embedding:
        """Add the output layer's weights to the graph, unless they are there. `logits` does so at the latest."""
        if self._head is None:
            self._head = Embedding(self._head_scope, *self._shape)
        return self._head

    def logits(self, x: str, outliers: Sequence[int] = ()) -> str:
        """Apply the output layer.

        `outliers` are features of `x` that are far larger than the others. They would magnify the rounding of quantised
        weights, so their columns are also kept in floats, and multiplied apart (as Dettmers et al., 2022, do).
        """
        scope = self._table_scope if self._is_tied else self._head_scope
        head = self.write_output_layer()
        if not outliers or not scope.precision.startswith("int"):
            return head.as_linear(x)

        columns = np.ascontiguousarray(scope.read("weight", *self._shape)[:, outliers].T)
        is_ordinary = np.ones(self._shape[1], np.float32)
        is_ordinary[list(outliers)] = 0
        of_ordinary = head.as_linear(scope.op("Mul", x, is_ordinary))
        of_outliers = scope.op(
            "MatMul", scope.op("Gather", x, list(outliers), axis=2), scope.weight("outliers", columns)
        )
        return scope.op("Add", of_ordinary, of_outliers)


def _project(scope: NameScope, parts: list[tuple[NameScope, int]], x: str, layer: Projection | FusedProjection) -> str:
    """Stack the weights of `parts`, each given with its width, and multiply `x` by them. `scope` names the nodes."""
    first_part, _ = parts[0]
    storage = _PROJECTION_STORAGE.get(first_part.precision, first_part.precision)
    if scope.centres_int4:
        runs = [list(run) for _, run in itertools.groupby(parts, key=lambda part: part[0].precision)]
        if len(runs) > 1:
            return scope.op("Concat", *(_project(run[0][0], run, x, layer) for run in runs), axis=2)
        storage = CENTRED_INT4 if storage == "int4" else storage

    def read() -> Array:
        if not layer.transposed:
            return np.concatenate([part.read("weight", width, layer.in_features) for part, width in parts])
        columns = np.concatenate([part.read("weight", layer.in_features, width) for part, width in parts], axis=1)
        return np.ascontiguousarray(columns.T)

    if isinstance(scope.graph, RotatingBuilder):
        shape = (sum(width for _, width in parts), layer.in_features)
        if scope.scales_by_channel:
            projection = WaitingProjection(scope.name, shape, read, ChannelMatrix, GroupRotation)
        else:
            projection = WaitingProjection(scope.name, shape, read, RowMatrix, FullRotation)
        x = scope.graph.project(x, projection)
    else:
        with scope.naming():
            if scope.scales_by_channel and storage in QUANTISED_PRECISIONS:
                x = ChannelMatrix(scope.graph, read()).project(x)
            else:
                x = Matrix(scope.graph, read(), storage).project(x)

    if layer.bias:
        biases = np.concatenate([part.read("bias", width) for part, width in parts])
        x = scope.op("Add", x, scope.weight("bias", biases))
    return x
