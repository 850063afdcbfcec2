"""`Scope`, an index of one graph or subgraph: its tensors, their types, and the nodes that make and read each.

A scope creates the `Node` views of its nodes, and answers their questions as their `NodeContext`.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import TypeAlias

import numpy as np
import onnx

from ultra_infer.ir.graph import Graph, subgraphs
from ultra_infer.ir.node import Node, normalise_domain
from ultra_infer.ir.shape_inference import infer_types
from ultra_infer.ir.tensor import Array

SubgraphPath: TypeAlias = tuple[tuple[int, int], ...]
"""The way from the main graph to a subgraph. Each level has the index of a node and that of one of its subgraphs."""

_TYPE_PRESERVING_NAMES = """
    Abs Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose Div Erf Exp Expand Flatten Gather Gemm
    GlobalAveragePool HardSigmoid HardSwish Identity LayerNormalization LeakyRelu MatMul MaxPool Mul Neg Pad Pow
    ReduceMean Relu Reshape Resize Sigmoid Slice Softmax Sqrt Squeeze Sub Tanh Transpose Unsqueeze
"""
_TYPE_PRESERVING_OPERATORS = frozenset(_TYPE_PRESERVING_NAMES.split())
"""Common operators whose first output has the element type of their first input."""

_DTYPE_BY_CONSTANT_ATTRIBUTE = {
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}
"""The attributes in which a Constant node may hold plain numbers in place of a tensor."""

_UNKNOWN_TYPE: int = onnx.TensorProto.UNDEFINED


class Scope:
    """The main graph or one subgraph. `Scope(graph)` is the main graph, and creates the scopes nested in it.

    A subgraph sees the tensors of the graphs around it, so a name is looked up here and then in each parent. Nothing
    is inferred or indexed until a node asks for it.
    """

    def __init__(self, graph: Graph, place: SubgraphPath = (), parent: "Scope | None" = None) -> None:
        self.graph = graph
        self.place = place
        self.parent = parent
        self.body = descend(graph.model.graph, place)
        self.opsets = {normalise_domain(opset.domain): opset.version for opset in graph.model.opset_import}
        self.nodes = [Node(proto, self) for proto in self.body.node]
        self.children: list[Scope] = []
        for node_index, node in enumerate(self.nodes):
            for subgraph_index, _ in enumerate(subgraphs(node.proto)):
                child_place = (*place, (node_index, subgraph_index))
                self.children.append(Scope(graph, child_place, parent=self))

    def scopes(self) -> "Iterator[Scope]":
        """Yield every scope nested in this one, each before its parent, and finally this one."""
        for child in self.children:
            yield from child.scopes()
        yield self

    def walk(self) -> Iterator[Node]:
        """Yield the nodes of all of `scopes()`, in that order."""
        for scope in self.scopes():
            yield from scope.nodes

    def defines(self, name: str) -> bool:
        """Return whether this scope or one around it has a tensor of this name."""
        return self._defining_scope(name) is not None

    def element_type(self, name: str) -> int:
        """Return ONNX's number for a tensor's element type, or 0 if it is not known.

        This follows type-preserving operators back to a tensor whose type is known, which is ten times as quick as
        inferring all shapes. ONNX's inference runs only if the chain ends at some other operator.
        """
        known_types = self._known_element_types
        chain = []
        source: str | None = name
        while source and source not in known_types:
            chain.append(source)
            producer = self._standard_producer(source)
            is_circular = len(chain) > len(self.nodes)  # Only a damaged model has a cycle.
            if producer and producer.op_type in _TYPE_PRESERVING_OPERATORS and not is_circular:
                source = producer.input(0)
            elif producer and producer.op_type in ("Cast", "Shape"):
                # A Cast names its type in `to`. A Shape has no such attribute, and always gives int64.
                known_types[source] = producer.attribute("to", onnx.TensorProto.INT64)
            else:
                inferred = self.type_of(source)
                known_types[source] = _UNKNOWN_TYPE if inferred is None else inferred.tensor_type.elem_type

        element_type = known_types[source] if source else _UNKNOWN_TYPE
        for tensor_name in chain:
            known_types[tensor_name] = element_type
        return element_type

    def type_of(self, name: str) -> onnx.TypeProto | None:
        """Return a tensor's declared or inferred type, with its shape. The first call runs ONNX's inference."""
        scope = self._defining_scope(name)
        return scope._types.get(name) if scope else None

    def constant(self, name: str) -> Array | None:
        """Return a tensor's values, if it is an initializer or the output of a Constant node."""
        scope = self._defining_scope(name)
        if scope is None:
            return None
        if name in scope._initializers:
            return self.graph.array(scope._initializers[name])
        producer = scope._producers.get(name)
        if producer is None or not _is_constant(producer):
            return None
        return self._values_of_constant(producer)

    def stored_type(self, name: str) -> int | None:
        """Return ONNX's number for the element type of an initializer, or of the output of a Constant node."""
        scope = self._defining_scope(name)
        return scope._stored_types.get(name) if scope else None

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """Return the shape of an initializer, or of the output of a Constant node, without reading a large one."""
        scope = self._defining_scope(name)
        if scope is None or name not in scope._stored_types:
            return None
        if name in scope._initializers:
            return tuple(scope._initializers[name].dims)
        attribute = scope._producers[name].proto.attribute[0]
        if attribute.name == "value":
            return tuple(attribute.t.dims)
        values = self.constant(name)
        return None if values is None else values.shape

    def producer(self, name: str) -> Node | None:
        """Return the node that computes a tensor, or None for an input or an initializer."""
        scope = self._defining_scope(name)
        return scope._producers.get(name) if scope else None

    def consumers(self, name: str) -> list[tuple[Node, int]]:
        """Return the nodes here and in nested scopes that read a tensor, each with the position of that input."""
        return self._consumers.get(name, [])

    def is_result(self, name: str) -> bool:
        """Return whether a tensor is an output of this scope or of one nested in it."""
        return name in self._output_names

    def _defining_scope(self, name: str) -> "Scope | None":
        """Return the nearest scope, from this one outwards, that has a tensor of this name."""
        if name in self._producers or name in self._input_and_initializer_names:
            return self
        return self.parent._defining_scope(name) if self.parent else None

    def _standard_producer(self, name: str) -> Node | None:
        """Return the node of this scope whose first output is this tensor, if its operator is a standard one."""
        producer = self._producers.get(name)
        if producer is None or producer.proto.domain or producer.proto.output[0] != name:
            return None
        return producer

    def _values_of_constant(self, node: Node) -> Array | None:
        """Return the values of a Constant node, or None if its attribute holds text or a sparse tensor."""
        attribute = node.proto.attribute[0]
        if attribute.name == "value":
            return self.graph.array(attribute.t)
        if attribute.name not in _DTYPE_BY_CONSTANT_ATTRIBUTE:
            return None
        return np.array(onnx.helper.get_attribute_value(attribute), _DTYPE_BY_CONSTANT_ATTRIBUTE[attribute.name])

    @cached_property
    def _initializers(self) -> dict[str, onnx.TensorProto]:
        return {tensor.name: tensor for tensor in self.body.initializer}

    @cached_property
    def _input_and_initializer_names(self) -> set[str]:
        return {value.name for value in self.body.input} | self._initializers.keys()

    @cached_property
    def _output_names(self) -> set[str]:
        return {value.name for scope in self.scopes() for value in scope.body.output}

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.proto.output if name}

    @cached_property
    def _consumers(self) -> dict[str, list[tuple[Node, int]]]:
        consumers = defaultdict(list)
        for node in self.walk():
            for position, name in enumerate(node.proto.input):
                if name:
                    consumers[name].append((node, position))
        return consumers

    @cached_property
    def _stored_types(self) -> dict[str, int]:
        """The element types of the initializers and of the outputs of Constant nodes."""
        types = {name: tensor.data_type for name, tensor in self._initializers.items()}
        for node in self.nodes:
            if _is_constant(node):
                types[node.stem] = _element_type_of_constant(node)
        return types

    @cached_property
    def _known_element_types(self) -> dict[str, int]:
        """The element types that need no inference. `element_type` adds each one that it works out."""
        input_types = {}
        for value in self.body.input:
            element_type = value.type.tensor_type.elem_type
            if element_type != _UNKNOWN_TYPE:
                input_types[value.name] = element_type
        return input_types | self._stored_types

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto]:
        """The declared and inferred types of this scope's tensors. An initializer has that of its stored value."""
        body = descend(self._inferred_main_graph, self.place)
        values = (*body.input, *body.value_info, *body.output)
        types = {value.name: value.type for value in values if value.type.WhichOneof("value")}
        for name, tensor in self._initializers.items():
            types[name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        return types

    @cached_property
    def _inferred_main_graph(self) -> onnx.GraphProto:
        """The main graph after ONNX's inference, which runs once for all scopes of a model."""
        if self.parent:
            return self.parent._inferred_main_graph
        return infer_types(self.graph.model)


def descend(body: onnx.GraphProto, place: SubgraphPath) -> onnx.GraphProto:
    """Return the subgraph at `place` inside a main graph. The empty path leads to the main graph itself."""
    for node_index, subgraph_index in place:
        body = list(subgraphs(body.node[node_index]))[subgraph_index]
    return body


def _is_constant(node: Node) -> bool:
    return node.op_type == "Constant" and len(node.proto.attribute) > 0


def _element_type_of_constant(node: Node) -> int:
    """Return the element type of a Constant node's tensor. Without a tensor, integers are int64 and the rest float."""
    attribute = node.proto.attribute[0]
    if attribute.t.data_type != _UNKNOWN_TYPE:
        return attribute.t.data_type
    return onnx.TensorProto.INT64 if "int" in attribute.name else onnx.TensorProto.FLOAT
