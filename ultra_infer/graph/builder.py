"""Writing an ONNX model node by node, with its weights streamed to the disk."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike

from ultra_infer.base.files import replacing
from ultra_infer.ir.tensor import Array
from ultra_infer.ir.weights import WeightFile

Operand: TypeAlias = str | int | float | Sequence[int] | Sequence[float] | Array | np.generic | None
"""A tensor's name, a constant (Python's numbers become int64 and float32), or None for one left out."""


class GraphBuilder:
    """In a `with` block, `path` and its data file appear when that ends without an error.

    Without a path, the weights stay in the structure, which `model` returns.
    """

    def __init__(self, path: Path | None = None, opset: int = 17) -> None:
        self.metadata: dict[str, str] = {}
        self._path, self._opset = path, opset
        self._graph = onnx.GraphProto(name=path.stem if path else "model")
        self._weights = WeightFile(path.with_name(f"{path.name}.data")) if path else None
        self._scopes: list[str] = []
        self._uses: Counter[str] = Counter()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        """A dimension given by name is dynamic."""
        self._graph.input.append(_value_info(name, dtype, shape))
        return name

    def output(self, value: str, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> None:
        """Makes `value` an output, renamed to `name`."""
        if any(value in node.output for node in self._graph.node) and not any(
            value == output.name for output in self._graph.output
        ):
            for node in self._graph.node:
                for names in (node.input, node.output):
                    if value in names:
                        names[:] = [name if old == value else old for old in names]
        else:
            self._graph.node.append(onnx.helper.make_node("Identity", [value], [name], name))
        self._graph.output.append(_value_info(name, dtype, shape))

    def weight(self, name: str, array: Array) -> str:
        """Writes the array at once, so that the caller can let go of it."""
        name = self._unique(name)
        self._graph.initializer.append(
            self._weights.add(name, array) if self._weights else onnx.numpy_helper.from_array(array, name)
        )
        return name

    def constant(self, value: Operand) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        array = as_constant(value)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.weight("constant", array)
        return self._constants[key]

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        return self.op_n(1, op_type, *inputs, **attributes)[0]

    def op_n(self, count: int, op_type: str, *inputs: Operand, **attributes: Any) -> list[str]:
        """A node with `count` outputs."""
        name = self._unique(op_type)
        outputs = [name] if count == 1 else [f"{name}:{index}" for index in range(count)]
        names = [self.constant(value) for value in inputs]
        self._graph.node.append(onnx.helper.make_node(op_type, names, outputs, name, **attributes))
        return outputs

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Prefixes the names made inside, so that a trace reads like the model's layers."""
        self._scopes.append(name)
        try:
            yield
        finally:
            self._scopes.pop()

    def model(self) -> onnx.ModelProto:
        opsets = [onnx.helper.make_opsetid("", self._opset)]
        version = onnx.helper.find_min_ir_version_for(opsets)  # Engines refuse one newer than theirs.
        model = onnx.helper.make_model(
            self._graph, opset_imports=opsets, ir_version=version, producer_name="ultra-infer"
        )
        onnx.helper.set_model_props(model, self.metadata)
        return model

    def _unique(self, name: str) -> str:
        name = ".".join([*self._scopes, name])
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name]}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if self._weights:
            self._weights.__exit__(*error)
        if self._path and error[0] is None:
            with replacing(self._path) as path:
                path.write_bytes(self.model().SerializeToString(deterministic=True))


def as_constant(value: Operand) -> Array:
    array = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic):
        return array
    return array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)


def _value_info(name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
