"""An ONNX model as it travels: its structure in memory, and the folder where its weights stay."""

import hashlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.base.files import replacing
from ultra_infer.ir.model_file import check_model_file, check_start
from ultra_infer.ir.tensor import Array, TensorInfo
from ultra_infer.ir.weights import WeightFile, is_external, locate, map_bytes, stored_size

_CONTROL_FLOW = frozenset(("If", "Loop", "Scan", "SequenceMap"))


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Treat `model` as read-only. To rewrite it, edit `copy_model()` and pass that to `with_model`."""

    model: onnx.ModelProto
    folder: Path | None = None
    """Where the external weights are."""
    path: Path | None = None
    """The file that holds exactly this model, if there is one."""

    @classmethod
    def load(cls, source: str | os.PathLike[str] | bytes) -> Self:
        """Reads a file or ONNX bytes. External weights are checked, and left on the disk."""
        if isinstance(source, bytes):
            check_start(source[:64], "the model buffer")
            graph = cls(_parse(source, "the model buffer"))
        else:
            path = Path(source).absolute()
            check_model_file(path)
            graph = cls(_parse(path.read_bytes(), path), path.parent, path)
        _ = graph.weight_files
        return graph

    def copy_model(self) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        return model

    def with_model(self, model: onnx.ModelProto) -> Self:
        """Another structure over the same external weights."""
        return type(self)(model, self.folder)

    @property
    def inputs(self) -> list[TensorInfo]:
        """What a caller must give: an input that has a stored value is a weight."""
        graph = self.model.graph
        stored = {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
        return [_info(value) for value in graph.input if value.name not in stored]

    @property
    def outputs(self) -> list[TensorInfo]:
        values = self.model.graph.output
        if not all(_is_typed(value) for value in values):
            values = onnx.shape_inference.infer_shapes(self.model).graph.output
        return [_info(value) for value in values]

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.model.metadata_props}

    @property
    def opset(self) -> int:
        """The version of the standard operators."""
        return max((o.version for o in self.model.opset_import if o.domain in ("", "ai.onnx")), default=0)

    def nodes(self) -> Iterator[onnx.NodeProto]:
        """Every node, those of subgraphs and functions too."""
        return _nodes(self.model)

    def tensors(self) -> Iterator[onnx.TensorProto]:
        """Every stored tensor, wherever it is."""
        return _tensors(self.model)

    def array(self, tensor: onnx.TensorProto) -> Array:
        """A stored tensor's values, not to be written to. External ones are mapped, not read."""
        if not is_external(tensor):
            return onnx.numpy_helper.to_array(tensor)
        data = self.raw(tensor)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if data.size == math.prod(tensor.dims) * dtype.itemsize and data.size > 1:
            return data.view(dtype).reshape(tensor.dims)
        packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        return onnx.numpy_helper.to_array(packed)

    def raw(self, tensor: onnx.TensorProto) -> Array:
        """The mapped bytes of an external tensor."""
        return map_bytes(*locate(tensor, self.folder))

    @cached_property
    def weight_files(self) -> list[Path]:
        return sorted({locate(tensor, self.folder)[0] for tensor in self.tensors() if is_external(tensor)})

    @cached_property
    def size(self) -> int:
        """The bytes of all stored tensors."""
        return sum(stored_size(tensor) for tensor in self.tensors())

    @cached_property
    def digest(self) -> str:
        """Identifies the content: the structure and all weights."""
        cache = Cache()
        parts = [cache.digest(file) for file in self.weight_files]
        own = cache.digest(self.path) if self.path else hashlib.sha256(self.serialize()).hexdigest()
        return hashlib.sha256(" ".join([own, *parts]).encode()).hexdigest()

    def serialize(self) -> bytes:
        """The structure. External weights stay references into `folder`."""
        return bytes(self.model.SerializeToString(deterministic=True))

    def save(self, path: str | os.PathLike[str]) -> Self:
        """Writes the model with its weights beside it, in NAME.data, one tensor at a time."""
        path = Path(path).absolute()
        model = self.copy_model()
        with replacing(path) as structure:
            with WeightFile(path.with_name(f"{path.name}.data")) as weights:
                for tensor in _tensors(model):
                    if is_external(tensor):
                        weights.store(tensor, self.raw(tensor))
                    elif tensor.HasField("raw_data"):
                        weights.store(tensor, np.frombuffer(tensor.raw_data, np.uint8))
            structure.write_bytes(model.SerializeToString(deterministic=True))
        return type(self)(model, path.parent, path)

    def file(self) -> Path:
        """A file for an engine that reads only files. A rewritten graph is saved in the cache for it."""
        if self.path:
            return self.path
        return Cache().folder("graphs", self.digest, lambda new: self.save(new / "model.onnx")) / "model.onnx"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Graph({str(self.path or self.model.graph.name)!r})"


def _parse(data: bytes, name: object) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{name} is truncated, or is not an ONNX model. Download or export it again.") from error
    if not (model.graph.output and model.opset_import):
        lacks = "operator set" if model.graph.output else "outputs"
        raise ModelError(f"{name} is truncated, or is not an ONNX model: it has no {lacks}.")
    return model


def _is_typed(value: onnx.ValueInfoProto) -> bool:
    kind = value.type.WhichOneof("value")
    return kind is not None and (kind != "tensor_type" or value.type.tensor_type.elem_type != 0)


def _info(value: onnx.ValueInfoProto) -> TensorInfo:
    if not _is_typed(value):
        raise ModelError(f"the model does not state the type of {value.name!r}")
    kind = str(value.type.WhichOneof("value"))
    if kind != "tensor_type":
        raise UnsupportedError(
            f"{value.name!r} is of ONNX's {kind.removesuffix('_type')} type, and only tensors can be "
            "inputs and outputs. Export the model with tensors there."
        )
    tensor = value.type.tensor_type
    dims = [max(dim.dim_value, -1) if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return TensorInfo(value.name, dims if tensor.HasField("shape") else None, dtype)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The bodies of one control-flow node."""
    for attribute in node.attribute if node.op_type in _CONTROL_FLOW or node.domain else ():
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for body in bodies:
        for node in body.node:
            yield node
            bodies.extend(subgraphs(node))


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for sparse in model.graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    for node in _nodes(model):
        for body in subgraphs(node):
            yield from body.initializer
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
