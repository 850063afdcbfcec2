"""Access to the weights that an ONNX model keeps in separate files: finding them safely, and mapping them."""

import mmap
import os
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from ultra_infer.base.errors import ModelError
from ultra_infer.ir.model_file import check_start, read_start
from ultra_infer.ir.tensor import Array
from ultra_infer.ir.weights import stored_size

_PLACEHOLDER_BYTES = 256
"""A weights file below this size may be a placeholder, such as a Git LFS pointer, and not a truncated download."""

_mappings: weakref.WeakValueDictionary[tuple[int, ...], mmap.mmap] = weakref.WeakValueDictionary()
"""The arrays of one file share a mapping while any of them lives. A mapping holds a descriptor, and those run out."""


@dataclass(frozen=True)
class FileRange:
    """The place of an external tensor's bytes."""

    path: Path
    offset: int
    length: int


def locate_tensor(tensor: onnx.TensorProto, folder: Path | None) -> FileRange:
    """Return the place of an external tensor of the model in `folder`.

    Raise `ModelError` unless the file is inside that folder and holds all of the tensor's bytes.
    """
    reference = {entry.key: entry.value for entry in tensor.external_data}
    location = reference.get("location", "")
    offset_text = reference.get("offset") or "0"
    length = stored_size(tensor)
    if folder is None:
        raise ModelError(
            f"the model keeps its weights in {location!r}, and has no folder to find that in. "
            "Give the model's path, not its bytes."
        )
    if not offset_text.isdecimal() or "\0" in location:
        raise ModelError(f"the place of the weight {tensor.name!r} is not valid: the model is damaged")

    file_range = FileRange(_resolve_inside(folder, location), int(offset_text), length)
    _check_not_truncated(file_range, tensor.name)
    return file_range


def map_bytes(file_range: FileRange) -> Array:
    """Return a range of a file as a flat uint8 array, without reading it.

    The mapping is copy-on-write and not read-only, because some engines share only memory that is writable.
    """
    if file_range.length == 0:
        return np.empty(0, np.uint8)
    with file_range.path.open("rb") as file:
        stat = os.fstat(file.fileno())
        file_identity = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns)
        mapping = _mappings.get(file_identity)
        if mapping is None:
            mapping = mmap.mmap(file.fileno(), length=0, access=mmap.ACCESS_COPY)  # 0 maps the whole file.
            _mappings[file_identity] = mapping
    return np.frombuffer(mapping, np.uint8, count=file_range.length, offset=file_range.offset)


def _resolve_inside(folder: Path, location: str) -> Path:
    """Return the real path of a weights file. A model must not be able to read files outside its folder."""
    path = Path(os.path.realpath(folder / location))
    if not path.is_relative_to(os.path.realpath(folder)):
        raise ModelError(
            f"the weights file {location!r} leads outside the model's folder, {folder}. "
            "Put a copy of it, not a link, beside the model."
        )
    if not path.is_file():
        raise ModelError(f"the weights file {folder / location} is missing. Keep it beside the model.")
    return path


def _check_not_truncated(file_range: FileRange, tensor_name: str) -> None:
    path = file_range.path
    file_size = path.stat().st_size
    end = file_range.offset + file_range.length
    if end <= file_size:
        return
    if file_size < _PLACEHOLDER_BYTES:
        check_start(read_start(path), path)
    raise ModelError(
        f"the weights file {path} is truncated: {tensor_name!r} ends at byte {end:,}, and the file has {file_size:,}."
    )
