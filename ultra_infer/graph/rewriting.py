"""Replacing nodes one by one, in subgraphs and functions too."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import DTypeLike

from ultra_infer.contract.defects import Repair
from ultra_infer.graph.builder import Operand, as_constant
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.node import Node
from ultra_infer.ir.scope import Scope, descend


def inline_functions(graph: Graph) -> Graph:
    """Puts the bodies of the model's own functions in place of their calls."""
    if not graph.model.functions:
        return graph
    model = graph.copy_model()
    versions = {opset.domain: opset.version for opset in model.opset_import}
    for opset in (opset for function in model.functions for opset in function.opset_import):
        # ONNX allows another version only where the operators are the same, but the inliner would pass it over.
        opset.version = versions.get(opset.domain, opset.version)
    return graph.with_model(onnx.inliner.inline_local_functions(model))


def nodes_of(graph: Graph) -> Iterator[Node]:
    """Every node of the graph and its subgraphs. Call `inline_functions` first to see those of functions."""
    return Scope(graph).walk()


def replace_nodes(graph: Graph, replace: Repair) -> Graph:
    """Puts what `replace` returns in place of each node. Returns `graph` itself if that is always None."""
    edits = []
    for scope in Scope(graph).scopes():
        if found := {i: new for i, node in enumerate(scope.nodes) if (new := replace(node)) is not None}:
            edits.append((scope.place, found))
    if not edits:
        return graph
    model = graph.copy_model()
    for place, found in edits:  # Inner bodies come first, so the places of those still to do do not move.
        body = descend(model.graph, place)
        nodes = onnx.GraphProto(node=[n for i, old in enumerate(body.node) for n in found.get(i, [old])])
        body.ClearField("node")
        body.MergeFrom(nodes)
    return graph.with_model(model)


class Replacement:
    """Writes the nodes that stand in for one. Their names start with its own."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._nodes: list[onnx.NodeProto] = []
        self._numbers = itertools.count()

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        return self.op_n(1, op_type, *inputs, **attributes)[0]

    def op_n(self, count: int, op_type: str, *inputs: Operand, **attributes: Any) -> list[str]:
        names = [self._operand(value) for value in inputs]
        name = self._name(op_type)
        outputs = [name] if count == 1 else [f"{name}:{index}" for index in range(count)]
        self._nodes.append(onnx.helper.make_node(op_type, names, outputs, name, **attributes))
        return outputs

    def cast(self, value: Operand, dtype: DTypeLike) -> str:
        return self.op("Cast", value, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def again(self, inputs: Sequence[Operand], **changed: Any) -> list[str]:
        """The node itself on other inputs. An attribute that is changed to None is dropped."""
        old = self._node.proto
        outputs = self.op_n(len(old.output), old.op_type, *inputs, domain=old.domain, **changed)
        new = self._nodes[-1]
        new.attribute.extend(attribute for attribute in old.attribute if attribute.name not in changed)
        new.output[:] = [name if wanted else "" for name, wanted in zip(outputs, old.output, strict=True)]
        return list(new.output)

    def giving(self, *values: str) -> list[onnx.NodeProto]:
        """All nodes, with `values`, which were written here, renamed to the old node's outputs."""
        names = {value: name for value, name in zip(values, self._node.proto.output, strict=False) if name}
        for node in self._nodes:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        return self._nodes

    def _operand(self, value: Operand) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return self.op("Constant", value=onnx.numpy_helper.from_array(as_constant(value)))

    def _name(self, op_type: str) -> str:
        while self._node.is_taken(name := f"{self._node.stem}/{op_type}_{next(self._numbers)}"):
            pass
        return name


def computing_in(**wider: str) -> Repair:
    """A repair that casts inputs as in `computing_in(float16="float32")`, and casts the outputs back."""

    def repair(node: Node) -> list[onnx.NodeProto] | None:
        types = [node.dtype(index) for index in range(len(node.proto.input))]
        if not wider.keys() & set(types):
            return None
        new = Replacement(node)
        inputs = [
            new.cast(name, wider[t]) if t in wider else name for name, t in zip(node.proto.input, types, strict=True)
        ]
        outputs = new.again(inputs)
        kinds = [node.output_dtype(index) for index in range(len(outputs))]
        return new.giving(*(new.cast(name, t) if t in wider else name for name, t in zip(outputs, kinds, strict=True)))

    return repair
