"""Tools that replace a graph's nodes one by one, in its subgraphs and functions too."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import DTypeLike

from ultra_infer.contract.defects import Repair
from ultra_infer.graph.builder import Operand, as_constant, output_names
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.node import Node
from ultra_infer.ir.scope import Scope, descend


def inline_functions(graph: Graph) -> Graph:
    """Return the graph with the bodies of the model's own functions in place of their calls.

    The result is `graph` itself if the model defines no functions.
    """
    if not graph.model.functions:
        return graph
    model = graph.copy_model()
    model_versions = {opset.domain: opset.version for opset in model.opset_import}
    for function in model.functions:
        for opset in function.opset_import:
            # The inliner skips a function that imports another version than the model does. Changing that is safe,
            # because ONNX allows the versions to differ only where the operators are the same.
            opset.version = model_versions.get(opset.domain, opset.version)
    return graph.with_model(onnx.inliner.inline_local_functions(model))


def nodes_of(graph: Graph) -> Iterator[Node]:
    """Yield every node of the graph and of its subgraphs. Call `inline_functions` first to see those of functions."""
    return Scope(graph).walk()


def replace_nodes(graph: Graph, replace: Repair) -> Graph:
    """Return the graph with what `replace(node)` returns in place of each node.

    A node stays if `replace` returns None for it. The result is `graph` itself if all nodes stay.
    """
    edits = []
    for scope in Scope(graph).scopes():
        replacements = {}
        for index, node in enumerate(scope.nodes):
            new_nodes = replace(node)
            if new_nodes is not None:
                replacements[index] = new_nodes
        if replacements:
            edits.append((scope.place, replacements))
    if not edits:
        return graph

    model = graph.copy_model()
    # Inner bodies come first, so an edit never moves a body that is still to be edited.
    for place, replacements in edits:
        _splice(descend(model.graph, place), replacements)
    return graph.with_model(model)


def _splice(body: onnx.GraphProto, replacements: Mapping[int, Sequence[onnx.NodeProto]]) -> None:
    """Edit a graph or a subgraph in place. `replacements` has the new nodes, by the index of the old one."""
    nodes: list[onnx.NodeProto] = []
    for index, old_node in enumerate(body.node):
        nodes += replacements.get(index, [old_node])
    # The nodes are copied first, because most of them live in the field that is about to be cleared.
    copied = onnx.GraphProto(node=nodes)
    body.ClearField("node")
    body.MergeFrom(copied)


class Replacement:
    """Writes the nodes that stand in for one node. Their names start with that node's, and clash with no other.

    This repair turns Neg(x) into x * -1:

        new = Replacement(node)
        return new.giving(new.op("Mul", node.input(0), -1.0))
    """

    def __init__(self, node: Node) -> None:
        self._original = node
        self._new_nodes: list[onnx.NodeProto] = []
        self._numbers = itertools.count()

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        return self.op_n(1, op_type, *inputs, **attributes)[0]

    def op_n(self, count: int, op_type: str, *inputs: Operand, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs, and return their names."""
        input_names = [self._tensor_name(value) for value in inputs]
        node_name = self._unused_name(op_type)
        outputs = output_names(node_name, count)
        self._new_nodes.append(onnx.helper.make_node(op_type, input_names, outputs, node_name, **attributes))
        return outputs

    def cast(self, value: Operand, dtype: DTypeLike) -> str:
        """Add a Cast to a NumPy type, and return its output's name."""
        return self.op("Cast", value, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def again(self, inputs: Sequence[Operand], **changed: Any) -> list[str]:
        """Add a copy of the original node that reads `inputs`, and return the names of its outputs.

        The copy keeps every attribute that is not in `changed`. One that is changed to None is dropped.
        """
        return self._add_copy(self._original.proto, inputs, changed)

    def _add_copy(self, original: onnx.NodeProto, inputs: Sequence[Operand], changed: Mapping[str, Any]) -> list[str]:
        """Add a copy of any node, as `again` does for the one that is being replaced."""
        self.op_n(len(original.output), original.op_type, *inputs, domain=original.domain, **changed)
        copy = self._new_nodes[-1]
        copy.attribute.extend(attribute for attribute in original.attribute if attribute.name not in changed)
        for position, name in enumerate(original.output):
            if not name:  # An optional output that the original leaves out stays left out.
                copy.output[position] = ""
        return list(copy.output)

    def giving(self, *values: str) -> list[onnx.NodeProto]:
        """Finish the replacement, and return all of its nodes.

        `values` are tensors that were written here. They are renamed, in order, to the original node's outputs.
        """
        pairs = zip(values, self._original.proto.output, strict=False)
        new_names = {value: output for value, output in pairs if output}
        for node in self._new_nodes:
            node.input[:] = [new_names.get(name, name) for name in node.input]
            node.output[:] = [new_names.get(name, name) for name in node.output]
        return self._new_nodes

    def _tensor_name(self, value: Operand) -> str:
        """Return the tensor name for an operand. A constant gets a Constant node."""
        if value is None:
            return ""
        if isinstance(value, str):
            return value
        return self.op("Constant", value=onnx.numpy_helper.from_array(as_constant(value)))

    def _unused_name(self, op_type: str) -> str:
        while True:
            name = f"{self._original.stem}/{op_type}_{next(self._numbers)}"
            if not self._original.is_taken(name):
                return name


def computing_in(**wider: str) -> Repair:
    """Return a repair that runs a node in other types, as in `computing_in(float16="float32")`.

    It casts each input of a named type to the type given for it, and casts the outputs back.
    """

    def repair(node: Node) -> list[onnx.NodeProto] | None:
        input_dtypes = [node.dtype(position) for position in range(len(node.proto.input))]
        if not any(dtype in wider for dtype in input_dtypes):
            return None
        replacement = Replacement(node)

        inputs = list(node.proto.input)
        for position, dtype in enumerate(input_dtypes):
            if dtype in wider:
                inputs[position] = replacement.cast(inputs[position], wider[dtype])

        outputs = replacement.again(inputs)
        for position, output in enumerate(outputs):
            dtype = node.output_dtype(position)
            if dtype in wider:
                outputs[position] = replacement.cast(output, dtype)
        return replacement.giving(*outputs)

    return repair
