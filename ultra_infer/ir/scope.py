"""What the nodes of one graph or subgraph share: its tensors, their types, and who makes and reads each."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import onnx

from ultra_infer.ir.graph import Graph, subgraphs
from ultra_infer.ir.node import Node
from ultra_infer.ir.tensor import Array
from ultra_infer.ir.weights import INLINE_BYTES, is_external, stored_size

_KEEP_THE_TYPE = """
    Abs Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose Div Erf Exp Expand Flatten Gather Gemm
    GlobalAveragePool HardSigmoid HardSwish Identity LayerNormalization LeakyRelu MatMul MaxPool Mul Neg Pad Pow
    ReduceMean Relu Reshape Resize Sigmoid Slice Softmax Sqrt Squeeze Sub Tanh Transpose Unsqueeze
"""
_FOLLOWS_INPUT = frozenset(_KEEP_THE_TYPE.split())
"""Their first output has the type of their first input. Any other operator takes ONNX's own inference."""


class Scope:
    """The main graph or a subgraph. Nothing is inferred or indexed until a node is asked about it."""

    def __init__(self, graph: Graph, place: tuple[tuple[int, int], ...] = (), parent: "Scope | None" = None) -> None:
        self.graph, self.place, self.parent = graph, place, parent
        self.body = descend(graph.model.graph, place)
        self.opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in graph.model.opset_import}
        self.nodes = [Node(proto, self) for proto in self.body.node]
        self.children = [
            Scope(graph, (*place, (index, which)), self)
            for index, node in enumerate(self.nodes)
            for which, _ in enumerate(subgraphs(node.proto))
        ]

    def scopes(self) -> "Iterator[Scope]":
        """Those inside come first."""
        for child in self.children:
            yield from child.scopes()
        yield self

    def walk(self) -> Iterator[Node]:
        return (node for scope in self.scopes() for node in scope.nodes)

    def owner(self, name: str | None) -> "Scope | None":
        if name in self.producers or name in self._given:
            return self
        return self.parent.owner(name) if self.parent else None

    def element_type(self, name: str | None) -> int:
        """0 if it is not known. Following common operators back is ten times as quick as inferring all shapes."""
        passed, known = [], self._element_types
        while name and name not in known:
            passed.append(name)
            maker = self.producers.get(name)
            plain = maker is not None and not maker.proto.domain and maker.proto.output[0] == name
            if maker and plain and maker.op_type in _FOLLOWS_INPUT and len(passed) <= len(self.nodes):
                name = maker.input(0)
            elif maker and plain and maker.op_type in ("Cast", "Shape"):
                known[name] = maker.attribute("to", onnx.TensorProto.INT64)
            else:
                owner = self.owner(name)
                known[name] = owner.types.get(name, onnx.TypeProto()).tensor_type.elem_type if owner else 0
        found = known.get(name or "", 0)
        known.update(dict.fromkeys(passed, found))
        return found

    def constant(self, name: str) -> Array | None:
        if name in self._stored:
            return self.graph.array(self._stored[name])
        maker = self.producers.get(name)
        if maker is None or maker.op_type != "Constant" or not maker.proto.attribute:
            return None
        attribute = maker.proto.attribute[0]
        if attribute.name == "value":
            return self.graph.array(attribute.t)
        dtype = {"int": np.int64, "float": np.float32}.get(attribute.name.removeprefix("value_").removesuffix("s"))
        return None if dtype is None else np.array(onnx.helper.get_attribute_value(attribute), dtype)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.proto.output if name}

    @cached_property
    def stored_types(self) -> dict[str, int]:
        found = {name: tensor.data_type for name, tensor in self._stored.items()}
        for node in self.nodes:
            if node.op_type == "Constant" and node.proto.attribute:
                value = node.proto.attribute[0]
                listed = onnx.TensorProto.INT64 if "int" in value.name else onnx.TensorProto.FLOAT
                found[node.stem] = value.t.data_type or listed
        return found

    @cached_property
    def readers(self) -> dict[str, list[tuple[Node, int]]]:
        found = defaultdict(list)
        for node in self.walk():
            for index, name in enumerate(node.proto.input):
                if name:
                    found[name].append((node, index))
        return found

    @cached_property
    def results(self) -> set[str]:
        return {value.name for scope in self.scopes() for value in scope.body.output}

    @cached_property
    def types(self) -> dict[str, onnx.TypeProto]:
        body = descend(self._inferred, self.place)
        found = {name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims) for name, t in self._stored.items()}
        values = (*body.input, *body.value_info, *body.output)
        return {value.name: value.type for value in values if value.type.WhichOneof("value")} | found

    @cached_property
    def _element_types(self) -> dict[str, int]:
        stated = {value.name: value.type.tensor_type.elem_type for value in self.body.input}
        return {name: kind for name, kind in stated.items() if kind} | self.stored_types

    @cached_property
    def _stored(self) -> dict[str, onnx.TensorProto]:
        return {tensor.name: tensor for tensor in self.body.initializer}

    @cached_property
    def _given(self) -> set[str]:
        return {value.name for value in self.body.input} | self._stored.keys()

    @cached_property
    def _inferred(self) -> onnx.GraphProto:
        if self.parent:
            return self.parent._inferred
        model = without_weights(self.graph.model)
        with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        return model.graph


def descend(body: onnx.GraphProto, place: tuple[tuple[int, int], ...]) -> onnx.GraphProto:
    """`place` has, for each level, the index of a node and that of one of its subgraphs."""
    for index, which in place:
        body = list(subgraphs(body.node[index]))[which]
    return body


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same nodes, with only the type and shape of each large tensor: inference would copy them twice."""
    source = model.graph
    bare = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions)
    bare.graph.MergeFrom(onnx.GraphProto(input=source.input, output=source.output, value_info=source.value_info))
    bare.graph.initializer.extend(map(_hollow, source.initializer))
    for node in source.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
            node = onnx.helper.make_node("Constant", [], node.output, value=_hollow(node.attribute[0].t))
        bare.graph.node.append(node)
    return bare


def _hollow(tensor: onnx.TensorProto) -> onnx.TensorProto:
    if not is_external(tensor) and stored_size(tensor) < INLINE_BYTES:
        return tensor
    external = onnx.TensorProto.EXTERNAL
    return onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, data_location=external)
