"""`Node`, the read-only view of an ONNX node that defect rules and rewriting passes work with."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import onnx

from ultra_infer.ir.tensor import DYNAMIC, Array

_DTYPE_NAMES = {
    data_type: onnx.helper.tensor_dtype_to_np_dtype(data_type).name for data_type in onnx.helper.get_all_tensor_dtypes()
}
"""NumPy's name for each of ONNX's element types."""


class NodeContext(Protocol):
    """What a node asks of the graph around it. Tensors go by name. `Scope` implements it."""

    @property
    def opsets(self) -> Mapping[str, int]:
        """The version that the model imports of each domain. The standard domain is ''."""

    def defines(self, name: str) -> bool:
        """Return whether a tensor of this name is visible to the node."""

    def element_type(self, name: str) -> int:
        """Return ONNX's number for a tensor's element type, or 0 if it is not known."""

    def type_of(self, name: str) -> onnx.TypeProto | None:
        """Return a tensor's declared or inferred type, with its shape."""

    def constant(self, name: str) -> Array | None:
        """Return a tensor's values, if the model stores them."""

    def stored_type(self, name: str) -> int | None:
        """Return ONNX's number for a tensor's element type, if the model stores its values."""

    def stored_shape(self, name: str) -> tuple[int, ...] | None:
        """Return a tensor's shape, if the model stores its values."""

    def producer(self, name: str) -> "Node | None":
        """Return the node that computes a tensor."""

    def consumers(self, name: str) -> "list[tuple[Node, int]]":
        """Return the nodes that read a tensor, each with the position of that input."""

    def is_result(self, name: str) -> bool:
        """Return whether a tensor is an output of the node's graph, or of a subgraph inside it."""


class Node:
    """One node, with what is known about its tensors before any run.

    Inputs and outputs go by position. A method returns None for what is absent or cannot be inferred.
    """

    def __init__(self, proto: onnx.NodeProto, scope: NodeContext) -> None:
        self.proto = proto
        self.op_type = proto.op_type
        self._scope = scope

    @property
    def name(self) -> str:
        """The node's name. A node without one goes by its first output, or else by its operator."""
        return self.proto.name or self._first_output() or self.op_type

    @property
    def domain(self) -> str:
        """The operator's domain, which is empty for the standard operators."""
        return normalise_domain(self.proto.domain)

    @property
    def opset(self) -> int:
        """The version of the operator's domain that the model imports, or 0 if it imports none."""
        return self._scope.opsets.get(self.domain, 0)

    @cached_property
    def schema(self) -> onnx.defs.OpSchema | None:
        """ONNX's definition of the operator at that version, if it has one."""
        try:
            return onnx.defs.get_schema(self.op_type, self.opset, self.domain)
        except onnx.defs.SchemaError:
            return None

    def attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute's value. Text comes as `str`.

        If the node does not set the attribute, return `default`, or without that the operator's own default.
        """
        attribute = next((attribute for attribute in self.proto.attribute if attribute.name == name), None)
        if attribute is None and default is None:
            attribute = self._default_attribute(name)
        if attribute is None or attribute.type == onnx.AttributeProto.UNDEFINED:
            return default
        return _attribute_value(attribute)

    def input(self, index: int) -> str | None:
        """Return the name of an input, or None if the node leaves that input out."""
        return _name_at(self.proto.input, index)

    def output(self, index: int = 0) -> str | None:
        """Return the name of an output, or None if the node leaves that output out."""
        return _name_at(self.proto.output, index)

    def dtype(self, index: int = 0) -> str | None:
        """Return NumPy's name for the element type of an input."""
        return self._dtype_name(self.input(index))

    def output_dtype(self, index: int = 0) -> str | None:
        """Return NumPy's name for the element type of an output."""
        return self._dtype_name(self.output(index))

    def shape(self, index: int = 0) -> tuple[int, ...] | None:
        """Return the shape of an input, with -1 for a dynamic dimension."""
        input_type = self.type_of(self.input(index))
        if input_type is None or not input_type.tensor_type.HasField("shape"):
            return None
        dimensions = input_type.tensor_type.shape.dim
        return tuple(dimension.dim_value if dimension.HasField("dim_value") else DYNAMIC for dimension in dimensions)

    def constant(self, index: int) -> Array | None:
        """Return the values of an input, if the model stores them."""
        name = self.input(index)
        return self._scope.constant(name) if name else None

    def stored_type(self, index: int) -> int | None:
        """Return ONNX's number for the element type of an input, if the model stores its values.

        This infers nothing, so it is quick.
        """
        name = self.input(index)
        return self._scope.stored_type(name) if name else None

    def stored_shape(self, index: int) -> tuple[int, ...] | None:
        """Return the shape of an input, if the model stores its values. This neither infers nor reads them."""
        name = self.input(index)
        return self._scope.stored_shape(name) if name else None

    def type_of(self, name: str | None) -> onnx.TypeProto | None:
        """Return the declared or inferred type of any tensor that is visible to this node."""
        return self._scope.type_of(name) if name else None

    def producer(self, index: int) -> "Node | None":
        """Return the node that computes an input."""
        name = self.input(index)
        return self._scope.producer(name) if name else None

    def readers(self, index: int) -> "list[tuple[Node, int]]":
        """Return all nodes that read an input, this one included, each with the position at which it reads it."""
        name = self.input(index)
        return self._scope.consumers(name) if name else []

    def consumers(self, index: int = 0) -> "list[tuple[Node, int]]":
        """Return the nodes that read an output, each with the position at which it reads it."""
        name = self.output(index)
        return self._scope.consumers(name) if name else []

    def is_result(self, index: int = 0) -> bool:
        """Return whether an output leaves the graph or subgraph that the node is in."""
        name = self.output(index)
        return name is not None and self._scope.is_result(name)

    @property
    def stem(self) -> str:
        """A prefix for the names of the tensors that are added when this node is replaced. No other node has it."""
        return self._first_output() or self.name

    def is_taken(self, name: str) -> bool:
        """Return whether a new node cannot use this name for its outputs, which are called `name` or `name:0`."""
        return self._scope.defines(name) or self._scope.defines(f"{name}:0")

    def _first_output(self) -> str | None:
        """Return the name of the first output that is not left out."""
        for name in self.proto.output:
            if name:
                return name
        return None

    def _default_attribute(self, name: str) -> onnx.AttributeProto | None:
        """Return the operator's default for an attribute. Its type is UNDEFINED if the attribute has no default."""
        if self.schema and name in self.schema.attributes:
            return self.schema.attributes[name].default_value
        return None

    def _dtype_name(self, tensor_name: str | None) -> str | None:
        if tensor_name is None:
            return None
        return _DTYPE_NAMES.get(self._scope.element_type(tensor_name))

    def __str__(self) -> str:
        return f"{self.name!r} ({self.op_type})"


def normalise_domain(domain: str) -> str:
    """Return a domain's name, with '' for both spellings of the standard domain."""
    return "" if domain == "ai.onnx" else domain


def _name_at(names: Sequence[str], index: int) -> str | None:
    """Return the name at a position. ONNX leaves out an optional tensor by an empty name, or by a shorter list."""
    if index >= len(names):
        return None
    return names[index] or None


def _attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [item.decode(errors="replace") for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value
