"""Arrays in NumPy's file formats."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ultra_infer.base.errors import InputError
from ultra_infer.base.files import replacing
from ultra_infer.ir.tensor import Array, dtype_kind


def storable(array: Array) -> Array:
    """In a type that a .npy file can hold without pickling. bfloat16 and the like are widened, which loses nothing."""
    if array.dtype.hasobject:
        return array.astype(str)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.float32 if dtype_kind(array.dtype) == "float" else np.int8)


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    with replacing(path) as scratch:
        pack_arrays(scratch, arrays)


def pack_arrays(file: Path | BinaryIO, arrays: Mapping[str, Array]) -> None:
    # Not numpy.savez, whose own arguments would clash with an array called 'file'.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, storable(array))


def read_array(path: Path) -> Array:
    try:
        return np.array(np.lib.format.open_memmap(path, "r"))  # type: ignore[no-untyped-call,unused-ignore]
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as an .npy file: {getattr(error, 'strerror', None) or error}") from error


def read_arrays(path: Path) -> dict[str, Array]:
    if path.is_file() and not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is not an .npz file. This model takes arrays: save them with numpy.savez under the names "
            "of its inputs. To give it pictures, write a deployment file with `task` and `preprocess`."
        )
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
