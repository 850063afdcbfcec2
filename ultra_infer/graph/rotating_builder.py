"""A builder that stores a transformer's projections rotated, so that each row of their weights needs only one scale.

A family writes its model as usual, and the projections' weights wait until the graph is complete. Then it is known
which rotations fold into the weights. Any other is written into the graph, so the result is right for every graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx

from ultra_infer.graph.builder import GraphBuilder
from ultra_infer.graph.cutting import reads
from ultra_infer.graph.quantising import Matrix
from ultra_infer.graph.residual_stream import ResidualStream, find_residual_stream, is_scaling
from ultra_infer.graph.rotation import FullRotation, GroupRotation, can_rotate
from ultra_infer.graph.row_quantisation import ROTATED_SUFFIX
from ultra_infer.ir.tensor import Array

_full_rotation = cache(FullRotation)


class StoredMatrix(Protocol):
    """Weights that have been written into a graph."""

    def project(self, x: str) -> str:
        """Write and return the product of `x` with the transposed matrix."""


@dataclass(frozen=True)
class WaitingProjection:
    """A product whose weights, of [outputs, inputs], are read and stored when the graph is complete."""

    scope_name: str
    shape: tuple[int, int]
    read: Callable[[], Array]
    store: Callable[[GraphBuilder, Array], StoredMatrix]
    """This rounds the rotated weights."""
    rotation: type[GroupRotation]
    """How its input is rotated if that has to be done in the graph."""


class RotatingBuilder(GraphBuilder):
    """Builds a model whose projections are added with `project`. They are written by `finish`."""

    def __init__(self, path: Path | None = None, opset: int = 17) -> None:
        super().__init__(path, opset)
        self._vectors: dict[str, Array] = {}
        self._projections: dict[str, WaitingProjection] = {}
        """By the name that stands for their weights until then."""

    def weight(self, name: str, array: Array) -> str:
        name = super().weight(name, array)
        if array.ndim <= 1 and array.dtype == np.float32:
            self._vectors[name] = array
        return name

    def project(self, x: str, projection: WaitingProjection) -> str:
        """Add the product of `x`, [..., inputs], with a transposed matrix. Return the result, [..., outputs]."""
        with self.scope(projection.scope_name):
            placeholder = self._unique_name("waiting")
            self._projections[placeholder] = projection
            return self.op("MatMul", x, placeholder)

    def finish(self) -> None:
        """Write the graph's nodes again, with the projections and their rotations."""
        plain = self._with_inferred_shapes()
        ranks = {
            value.name: len(value.type.tensor_type.shape.dim)
            for value in (*plain.input, *plain.value_info, *plain.output)
            if value.type.tensor_type.HasField("shape")
        }
        projections = {
            node.output[0]: self._projections[node.input[1]]
            for node in plain.node
            if node.op_type == "MatMul" and node.input[1] in self._projections
        }
        has_all_ranks = all(name in ranks for name in projections)
        widths = {name: projection.shape[0] for name, projection in projections.items()} if has_all_ranks else {}
        stream = find_residual_stream(plain, widths, self._vectors)

        self._graph.ClearField("node")
        writer = _RotatedWriter(self, self._graph.node, stream, projections, ranks, self._vectors)
        for node in plain.node:
            writer.write(node)
        for value in plain.output:
            writer.restore(value.name)
        self._drop_unread_weights()

    def _with_inferred_shapes(self) -> onnx.GraphProto:
        model = self.model()
        for placeholder, projection in self._projections.items():
            outputs, inputs = projection.shape
            model.graph.input.append(
                onnx.helper.make_tensor_value_info(placeholder, onnx.TensorProto.FLOAT, [inputs, outputs])
            )
        return onnx.shape_inference.infer_shapes(model).graph

    def _drop_unread_weights(self) -> None:
        read = {name for node in self._graph.node for name in reads(node)}
        weights = self._graph.initializer
        for index in reversed(range(len(weights))):
            if weights[index].name not in read:
                del weights[index]


class _RotatedWriter:
    """Writes the nodes of a plain graph in turn. A rotated tensor gets another name, so a trace never mistakes it."""

    def __init__(
        self,
        g: GraphBuilder,
        nodes: Any,
        stream: ResidualStream,
        projections: dict[str, WaitingProjection],
        ranks: dict[str, int],
        vectors: dict[str, Array],
    ) -> None:
        """`nodes` is the list that `g` appends to. `projections` are by their outputs."""
        self._g = g
        self._nodes = nodes
        self._stream = stream
        self._projections = projections
        self._ranks = ranks
        self._vectors = vectors
        self._rotated: dict[str, str] = {}
        """The tensors that have been written in the stream's rotation."""
        self._widths_of_unwritten: dict[str, int] = {}
        """The width of each rotated tensor that does not exist under its plain name yet."""
        self._rotated_inputs: dict[tuple[str, type], str] = {}
        self._results_of_attention: set[str] = set()

    def write(self, node: onnx.NodeProto) -> None:
        """Write one node, or what stands for it."""
        output = node.output[0]
        if output in self._projections:
            self._write_projection(node, self._projections[output])
        elif output in self._stream.norm_weights:
            width = len(self._stream.norm_weights[output])
            ones = self._g.constant(np.ones(width, np.float32))
            self._write_rotated(node, [self._rotate(node.input[0], width, output), ones], width)
        elif output in self._stream.widths:
            width = self._stream.widths[output]
            first, second = node.input
            if not is_scaling(node, self._vectors):
                second = self._rotate(second, width, output)
            self._write_rotated(node, [self._rotate(first, width, output), second], width)
        else:
            for name in reads(node):
                self.restore(name)
            self._nodes.append(node)
            if node.op_type == "Attention":
                self._results_of_attention.add(output)

    def restore(self, name: str) -> None:
        """See to it that a tensor exists under its plain name."""
        width = self._widths_of_unwritten.pop(name, None)
        if width is not None:
            with self._g.scope(f"{name}/restoring"):
                _full_rotation(width).write_inverse(self._g, self._rotated[name], self._ranks[name])
            self._name_last_output(name)

    def _write_rotated(self, node: onnx.NodeProto, inputs: list[str], width: int) -> None:
        self._nodes.append(node)
        self._nodes[-1].input[:] = inputs
        self._mark_last_output_as_rotated(node.output[0], width)

    def _rotate(self, name: str, width: int, reader: str) -> str:
        """Return a tensor in the stream's rotation. `reader` is the output of the node that needs it."""
        if name not in self._rotated:
            rotation = _full_rotation(width)
            with self._g.scope(f"{reader}/rotating"):
                if name in self._vectors:
                    self._rotated[name] = self._g.weight("bias", rotation.rotate(self._vectors[name][None])[0])
                else:
                    self._rotated[name] = rotation.write(self._g, name, self._ranks[name])
        return self._rotated[name]

    def _write_projection(self, node: onnx.NodeProto, projection: WaitingProjection) -> None:
        x, output = node.input[0], node.output[0]
        outputs, inputs = projection.shape
        matrix = projection.read()
        store = projection.store
        if output in self._stream.widths:
            matrix = np.ascontiguousarray(_full_rotation(outputs).rotate(matrix.T).T)

        if x in self._stream.norm_weights:
            matrix = _full_rotation(inputs).rotate(matrix * self._stream.norm_weights[x])
            x = self._rotated[x]
        elif x in self._results_of_attention:
            pass  # These are averages, with so few outliers that rotating them does not lower the error.
        elif can_rotate(inputs) and x in self._ranks:
            rotation = projection.rotation(inputs)
            matrix = rotation.rotate(matrix)
            x = self._rotate_input(x, rotation)
        else:
            self.restore(x)
            store = _in_blocks

        with self._g.scope(projection.scope_name):
            store(self._g, matrix).project(x)
        self._nodes[-1].name = node.name
        if output in self._stream.widths:
            self._mark_last_output_as_rotated(output, outputs)
        else:
            self._name_last_output(output)

    def _rotate_input(self, name: str, rotation: GroupRotation) -> str:
        """Write a rotation into the graph, once for all projections that read the tensor."""
        key = (name, type(rotation))
        if key not in self._rotated_inputs:
            self.restore(name)
            with self._g.scope(f"{name}/rotating"):
                self._rotated_inputs[key] = rotation.write(self._g, name, self._ranks[name])
        return self._rotated_inputs[key]

    def _mark_last_output_as_rotated(self, name: str, width: int) -> None:
        self._rotated[name] = name + ROTATED_SUFFIX
        self._widths_of_unwritten[name] = width
        self._name_last_output(self._rotated[name])

    def _name_last_output(self, name: str) -> None:
        self._nodes[-1].output[0] = name


def _in_blocks(g: GraphBuilder, values: Array) -> Matrix:
    """Store weights that cannot be rotated with a scale for each block."""
    return Matrix(g, values, "int8")
