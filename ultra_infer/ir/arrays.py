"""Functions that read and write NumPy's .npy and .npz files, without ever using pickle."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ultra_infer.base.errors import InputError
from ultra_infer.base.files import replacing
from ultra_infer.ir.tensor import Array, dtype_kind


def storable(array: Array) -> Array:
    """Return the array in a type that a .npy file can hold without pickling.

    Python objects become text. Types that NumPy itself lacks, such as bfloat16 and int4, are widened to float32 or
    int8, which loses nothing.
    """
    if array.dtype.hasobject:
        return array.astype(str)
    is_numpy_type = array.dtype.type.__module__ == "numpy"
    if is_numpy_type:
        return array
    if dtype_kind(array.dtype) == "float":
        return array.astype(np.float32)
    return array.astype(np.int8)


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write named arrays to an .npz file, atomically."""
    with replacing(path) as scratch:
        pack_arrays(scratch, arrays)


def pack_arrays(file: Path | BinaryIO, arrays: Mapping[str, Array]) -> None:
    """Write named arrays in the .npz format, straight to a path or an open file."""
    # numpy.savez takes the names as keywords, so its first argument would clash with an array called 'file'.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, storable(array))


def read_array(path: Path) -> Array:
    """Return the array in an .npy file. Raise `InputError` if it cannot be read."""
    try:
        # Mapping checks the header against the file's size, before any memory is allocated for the shape.
        mapped = np.lib.format.open_memmap(path, "r")  # type: ignore[no-untyped-call,unused-ignore]
        return np.array(mapped)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as an .npy file: {_reason(error)}") from error


def read_arrays(path: Path) -> dict[str, Array]:
    """Return the arrays in an .npz file, by name. Raise `InputError` if they cannot be read."""
    if path.is_file() and not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is not an .npz file. This model takes arrays: save them with numpy.savez under the names "
            "of its inputs. To give it pictures, write a deployment file with `task` and `preprocess`."
        )
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    """Return an error's text, without the number and the path that an `OSError` adds."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error)
