"""`Graph`, the form in which an ONNX model travels: its structure in memory, and its large weights on the disk."""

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
from ultra_infer.base.errors import ModelError
from ultra_infer.base.files import replacing
from ultra_infer.ir.external_data import locate_tensor, map_bytes
from ultra_infer.ir.model_file import START_BYTES, check_model_file, check_start
from ultra_infer.ir.tensor import Array, TensorInfo
from ultra_infer.ir.value_info import has_type, to_tensor_info
from ultra_infer.ir.weights import WeightFile, is_external, stored_size

_STANDARD_DOMAINS = ("", "ai.onnx")
_CONTROL_FLOW_OPERATORS = frozenset(("If", "Loop", "Scan", "SequenceMap"))
_CACHED_MODEL_FILE = "model.onnx"


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An ONNX model, together with the folder that holds its external weights.

    Treat `model` as read-only. To rewrite a graph, edit `copy_model()` and pass the result to `with_model`.
    """

    model: onnx.ModelProto
    folder: Path | None = None
    """The folder that the paths of external weights are relative to."""
    path: Path | None = None
    """The file that holds exactly this model, if there is one."""

    @classmethod
    def load(cls, source: str | os.PathLike[str] | bytes) -> Self:
        """Read a model from a file or from ONNX bytes. External weights are checked, and left on the disk."""
        if isinstance(source, bytes):
            check_start(source[:START_BYTES], "the model buffer")
            graph = cls(_parse_model(source, "the model buffer"))
        else:
            path = Path(source).absolute()
            check_model_file(path)
            graph = cls(_parse_model(path.read_bytes(), path), path.parent, path)
        _ = graph.weight_files  # Listing the files raises if one is missing or truncated.
        return graph

    def copy_model(self) -> onnx.ModelProto:
        """Return a copy of the model that may be edited. External weights are not copied."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        return model

    def with_model(self, model: onnx.ModelProto) -> Self:
        """Return a graph of another model that refers to the same external weights."""
        return type(self)(model, self.folder)

    @property
    def inputs(self) -> list[TensorInfo]:
        """The inputs that a caller must give. An input that has a stored value is a weight, and is left out."""
        graph = self.model.graph
        weight_names = {tensor.name for tensor in graph.initializer}
        weight_names.update(sparse.values.name for sparse in graph.sparse_initializer)
        return [to_tensor_info(value) for value in graph.input if value.name not in weight_names]

    @property
    def outputs(self) -> list[TensorInfo]:
        """The model's outputs. Their types are inferred if the model leaves any out."""
        values = self.model.graph.output
        if not all(has_type(value) for value in values):
            values = onnx.shape_inference.infer_shapes(self.model).graph.output
        return [to_tensor_info(value) for value in values]

    @property
    def metadata(self) -> dict[str, str]:
        """The key-value pairs that the model carries."""
        return {entry.key: entry.value for entry in self.model.metadata_props}

    @property
    def opset(self) -> int:
        """The version of the standard operators that the model imports, or 0 if it imports none."""
        versions = [opset.version for opset in self.model.opset_import if opset.domain in _STANDARD_DOMAINS]
        return max(versions, default=0)

    def nodes(self) -> Iterator[onnx.NodeProto]:
        """Yield every node, including those of subgraphs and functions."""
        return _all_nodes(self.model)

    def tensors(self) -> Iterator[onnx.TensorProto]:
        """Yield every stored tensor: the initializers, those of subgraphs, and the tensors in attributes."""
        return _all_tensors(self.model)

    def array(self, tensor: onnx.TensorProto) -> Array:
        """Return a stored tensor's values, which must not be written to. External values are mapped, not read."""
        if not is_external(tensor):
            return onnx.numpy_helper.to_array(tensor)
        data = self.raw(tensor)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        # A packed type such as int4 takes fewer bytes here than in NumPy, unless the tensor has only one element.
        has_numpy_layout = data.size == math.prod(tensor.dims) * dtype.itemsize and data.size > 1
        if has_numpy_layout:
            return data.view(dtype).reshape(tensor.dims)
        inline_tensor = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        return onnx.numpy_helper.to_array(inline_tensor)

    def raw(self, tensor: onnx.TensorProto) -> Array:
        """Return the bytes of an external tensor, as a flat uint8 array that is mapped from its file."""
        return map_bytes(locate_tensor(tensor, self.folder))

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files that hold the external weights, in sorted order."""
        external_tensors = (tensor for tensor in self.tensors() if is_external(tensor))
        return sorted({locate_tensor(tensor, self.folder).path for tensor in external_tensors})

    @cached_property
    def size(self) -> int:
        """The total size of the stored tensors, in bytes."""
        return sum(stored_size(tensor) for tensor in self.tensors())

    @cached_property
    def digest(self) -> str:
        """A SHA-256 of the structure and of all weights.

        Cache keys and stored batch jobs contain it, so the way that it is computed must not change.
        """
        cache = Cache()
        weight_digests = [cache.digest(file) for file in self.weight_files]
        structure_digest = cache.digest(self.path) if self.path else hashlib.sha256(self.serialize()).hexdigest()
        all_digests = " ".join([structure_digest, *weight_digests])
        return hashlib.sha256(all_digests.encode()).hexdigest()

    def serialize(self) -> bytes:
        """Return the model as ONNX bytes. External weights stay references to files in `folder`."""
        return bytes(self.model.SerializeToString(deterministic=True))

    def save(self, path: str | os.PathLike[str]) -> Self:
        """Write the model to `path`, and return the graph of that file.

        Large weights go beside it, to the same name with `.data` added. They are written one tensor at a time.
        """
        path = Path(path).absolute()
        model = self.copy_model()
        with replacing(path) as scratch:
            with WeightFile(path.with_name(f"{path.name}.data")) as weight_file:
                for tensor in _all_tensors(model):
                    if is_external(tensor):
                        weight_file.store(tensor, self.raw(tensor))
                    elif tensor.HasField("raw_data"):
                        weight_file.store(tensor, np.frombuffer(tensor.raw_data, np.uint8))
            scratch.write_bytes(model.SerializeToString(deterministic=True))
        return type(self)(model, path.parent, path)

    def file(self) -> Path:
        """Return a file of this model, for an engine that reads only files.

        A graph that has none, such as a rewritten one, is saved in the cache.
        """
        if self.path:
            return self.path
        folder = Cache().folder("graphs", self.digest, lambda new_folder: self.save(new_folder / _CACHED_MODEL_FILE))
        return folder / _CACHED_MODEL_FILE

    def __deepcopy__(self, memo: object) -> Self:
        # A graph is never changed, and a copy would duplicate the weights that are inside the model.
        return self

    def __repr__(self) -> str:
        name = str(self.path or self.model.graph.name)
        return f"Graph({name!r})"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the graphs in a node's attributes, such as the branches of an If or the body of a Loop."""
    # Of the standard operators only control flow has any, which saves a scan of every other node's attributes.
    if node.op_type not in _CONTROL_FLOW_OPERATORS and not node.domain:
        return
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _parse_model(data: bytes, name: object) -> onnx.ModelProto:
    """Return the model in ONNX bytes. An error calls them `name`."""
    problem = f"{name} is truncated, or is not an ONNX model"
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(f"{problem}. Download or export it again.") from error
    # Protobuf accepts a file that is cut off between two fields, so parsing alone does not show that it is complete.
    if not model.graph.output:
        raise ModelError(f"{problem}: it has no outputs.")
    if not model.opset_import:
        raise ModelError(f"{problem}: it has no operator set.")
    return model


def _all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of the main graph, of the functions, and then of their subgraphs, breadth first."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for body in bodies:  # The list grows as subgraphs are found.
        for node in body.node:
            yield node
            bodies.extend(subgraphs(node))


def _all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every stored tensor. The order decides the layout of the file that `Graph.save` writes."""
    yield from model.graph.initializer
    for sparse in model.graph.sparse_initializer:
        yield sparse.values
        yield sparse.indices
    for node in _all_nodes(model):
        for body in subgraphs(node):
            yield from body.initializer
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
