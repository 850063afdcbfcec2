"""A read-only view of one node, with what is known of its tensors before any run."""

import contextlib
from functools import cached_property
from typing import TYPE_CHECKING, Any

import onnx

from ultra_infer.ir.tensor import Array

if TYPE_CHECKING:
    from ultra_infer.ir.scope import Scope

_NAMES = {kind: onnx.helper.tensor_dtype_to_np_dtype(kind).name for kind in onnx.helper.get_all_tensor_dtypes()}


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
        """The node's value, else `default`, else the operator's own default. Text comes as `str`."""
        found = next((attribute for attribute in self.proto.attribute if attribute.name == name), None)
        if found is None and default is None and self.schema and name in self.schema.attributes:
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
        return _NAMES.get(self._scope.element_type(self.input(index)))

    def output_dtype(self, index: int = 0) -> str | None:
        return _NAMES.get(self._scope.element_type(self.output(index)))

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
