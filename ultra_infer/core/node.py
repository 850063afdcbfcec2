"""A read-only view of one node, with what is known of its tensors before any run."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from ultra_infer.core.graph import Graph, subgraphs
from ultra_infer.core.tensor import Array
from ultra_infer.core.weights import INLINE_BYTES, is_external, stored_size


class Node:
    """Inputs and outputs go by position. What is absent or cannot be inferred is None."""

    def __init__(self, proto: onnx.NodeProto, scope: "Scope") -> None:
        self.proto, self.op_type = proto, proto.op_type
        self._scope = scope

    @property
    def name(self) -> str:
        """Its own name, or else that of its first output."""
        return self.proto.name or next(filter(None, self.proto.output), self.op_type)

    @property
    def domain(self) -> str:
        """Empty for the standard operators."""
        return "" if self.proto.domain == "ai.onnx" else self.proto.domain

    @property
    def opset(self) -> int:
        """The version of its domain that the model imports."""
        return self._scope.opsets.get(self.domain, 0)

    @cached_property
    def schema(self) -> onnx.defs.OpSchema | None:
        with contextlib.suppress(onnx.defs.SchemaError):
            return onnx.defs.get_schema(self.op_type, self.opset, self.domain)
        return None

    def attribute(self, name: str, default: Any = None) -> Any:
        """The node's value, else the operator's default, else `default`. Text comes as `str`."""
        found = next((attribute for attribute in self.proto.attribute if attribute.name == name), None)
        if found is None and self.schema and name in self.schema.attributes:
            found = self.schema.attributes[name].default_value
        if found is None or not found.type:
            return default
        value = onnx.helper.get_attribute_value(found)
        if found.type == onnx.AttributeProto.STRINGS:
            return [item.decode(errors="replace") for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def input(self, index: int) -> str | None:
        return self.proto.input[index] or None if index < len(self.proto.input) else None

    def output(self, index: int = 0) -> str | None:
        return self.proto.output[index] or None if index < len(self.proto.output) else None

    def dtype(self, index: int = 0) -> str | None:
        """NumPy's name for an input's type."""
        return _dtype_name(self.type_of(self.input(index)))

    def output_dtype(self, index: int = 0) -> str | None:
        return _dtype_name(self.type_of(self.output(index)))

    @property
    def dtypes(self) -> set[str]:
        """The types of all its inputs and outputs."""
        names = (*self.proto.input, *self.proto.output)
        return {dtype for name in names if (dtype := _dtype_name(self.type_of(name)))}

    def shape(self, index: int = 0) -> tuple[int, ...] | None:
        """An input's shape, with -1 for a dynamic dimension."""
        known = self.type_of(self.input(index))
        if known is None or not known.tensor_type.HasField("shape"):
            return None
        return tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in known.tensor_type.shape.dim)

    def constant(self, index: int) -> Array | None:
        """An input's values, if the model stores them."""
        scope = self._scope.owner(name := self.input(index))
        return scope.constant(name) if scope and name else None

    def stored_type(self, index: int) -> int | None:
        """ONNX's number for an input's type, if the model stores its values. Infers nothing, so it is quick."""
        scope = self._scope.owner(name := self.input(index))
        return scope.stored_types.get(name) if scope and name else None

    def type_of(self, name: str | None) -> onnx.TypeProto | None:
        scope = self._scope.owner(name)
        return scope.types.get(name) if scope and name else None

    def producer(self, index: int) -> "Node | None":
        """The node that makes an input."""
        scope = self._scope.owner(name := self.input(index))
        return scope.producers.get(name) if scope and name else None

    def consumers(self, index: int = 0) -> "list[tuple[Node, int]]":
        """The nodes that read an output, each with the position at which it does."""
        return self._scope.readers.get(self.output(index) or "", [])

    def is_result(self, index: int = 0) -> bool:
        """Whether an output leaves the graph or subgraph that the node is in."""
        return self.output(index) in self._scope.results

    @property
    def stem(self) -> str:
        """What the names of new tensors start with when the node is replaced. No other node has it."""
        return next(filter(None, self.proto.output), self.name)

    def is_taken(self, name: str) -> bool:
        return self._scope.owner(name) is not None or self._scope.owner(f"{name}:0") is not None

    def __str__(self) -> str:
        return f"{self.name!r} ({self.op_type})"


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


def _dtype_name(known: onnx.TypeProto | None) -> str | None:
    if known is None or not known.tensor_type.elem_type:
        return None
    return _NAMES.get(known.tensor_type.elem_type)


_NAMES = {kind: onnx.helper.tensor_dtype_to_np_dtype(kind).name for kind in onnx.helper.get_all_tensor_dtypes()}
