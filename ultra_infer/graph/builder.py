"""A builder that writes an ONNX model node by node, and streams its weights to the disk.

Batch jobs record the digests of built graphs. The names that the builder makes, and their order, are therefore part
of a stored format.
"""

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
"""An input of a node: a tensor's name, a constant, or None for an optional input that is left out.

Python's integers become int64, and its floats become float32.
"""


class GraphBuilder:
    """Builds an ONNX model. Tensors go by name: each call returns the names that later calls take.

        with GraphBuilder(Path("model.onnx")) as g:
            x = g.input("x", np.float32, ["batch", 4])
            g.output(g.op("Mul", x, 2.0), "y", np.float32, ["batch", 4])

    The file at `path` and its weights, in NAME.data, appear when the `with` block ends without an error. Without a
    path, the weights stay inside the model, which `model()` returns.
    """

    def __init__(self, path: Path | None = None, opset: int = 17) -> None:
        self.metadata: dict[str, str] = {}
        self._path = path
        self._opset = opset
        self._graph = onnx.GraphProto(name=path.stem if path else "model")
        self._weight_file = WeightFile(path.with_name(f"{path.name}.data")) if path else None
        self._scopes: list[str] = []
        self._name_counts: Counter[str] = Counter()
        self._constant_names: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        """Add an input to the model, and return its name. A dimension that is given as text is dynamic."""
        self._graph.input.append(_value_info(name, dtype, shape))
        return name

    def output(self, value: str, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> None:
        """Make the tensor `value` an output of the model, under the name `name`."""
        is_computed = any(value in node.output for node in self._graph.node)
        is_output_already = any(value == output.name for output in self._graph.output)
        if is_computed and not is_output_already:
            self._rename(value, name)
        else:
            # An input, a weight or another output must keep the name that it has.
            self._graph.node.append(onnx.helper.make_node("Identity", [value], [name], name))
        self._graph.output.append(_value_info(name, dtype, shape))

    def weight(self, name: str, array: Array) -> str:
        """Store an array, and return its unique name. It is written at once, so the caller can let go of it."""
        name = self._unique_name(name)
        if self._weight_file:
            self._graph.initializer.append(self._weight_file.add(name, array))
        else:
            self._graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return name

    def constant(self, value: Operand) -> str:
        """Return the tensor name for an operand. Equal constants are stored only once."""
        if value is None:
            return ""
        if isinstance(value, str):
            return value
        array = as_constant(value)
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._constant_names:
            self._constant_names[key] = self.weight("constant", array)
        return self._constant_names[key]

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        return self.op_n(1, op_type, *inputs, **attributes)[0]

    def op_n(self, count: int, op_type: str, *inputs: Operand, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs, and return their names."""
        node_name = self._unique_name(op_type)
        input_names = [self.constant(value) for value in inputs]
        outputs = output_names(node_name, count)
        self._graph.node.append(onnx.helper.make_node(op_type, input_names, outputs, node_name, **attributes))
        return outputs

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Prefix the names that are made inside the block, so that a trace reads like the model's layers."""
        self._scopes.append(name)
        try:
            yield
        finally:
            self._scopes.pop()

    def model(self) -> onnx.ModelProto:
        """Return the model as it has been built so far."""
        opsets = [onnx.helper.make_opsetid("", self._opset)]
        # An engine refuses an IR version that is newer than its own, so take the oldest that will do.
        ir_version = onnx.helper.find_min_ir_version_for(opsets)
        model = onnx.helper.make_model(
            self._graph, opset_imports=opsets, ir_version=ir_version, producer_name="ultra-infer"
        )
        onnx.helper.set_model_props(model, self.metadata)
        return model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        if self._weight_file:
            self._weight_file.__exit__(*error)
        succeeded = error[0] is None
        if self._path and succeeded:
            with replacing(self._path) as temporary:
                temporary.write_bytes(self.model().SerializeToString(deterministic=True))

    def _unique_name(self, name: str) -> str:
        """Return the name under the open scopes, with a number from its second use on."""
        scoped_name = ".".join([*self._scopes, name])
        self._name_counts[scoped_name] += 1
        count = self._name_counts[scoped_name]
        return scoped_name if count == 1 else f"{scoped_name}_{count}"

    def _rename(self, old_name: str, new_name: str) -> None:
        """Rename a tensor in every node that makes or reads it."""
        for node in self._graph.node:
            for names in (node.input, node.output):
                if old_name in names:
                    names[:] = [new_name if name == old_name else name for name in names]


def as_constant(value: Operand) -> Array:
    """Return a constant operand as an array. NumPy's values keep their type, and Python's get ONNX's usual ones."""
    array = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic):
        return array
    # NumPy takes an empty list for floats, but as an operand it is a shape or a list of axes.
    holds_floats = array.dtype.kind == "f" and array.size > 0
    return array.astype(np.float32 if holds_floats else np.int64)


def output_names(node_name: str, count: int) -> list[str]:
    """Return names for a new node's outputs: the node's name for a single one, else NAME:0, NAME:1 and so on."""
    if count == 1:
        return [node_name]
    return [f"{node_name}:{index}" for index in range(count)]


def _value_info(name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, element_type, shape)
