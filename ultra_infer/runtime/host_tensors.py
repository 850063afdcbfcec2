"""Constant tensors in a safetensors file, which a `GraphSet` feeds to the inputs of the same names."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  (Importing it teaches NumPy, and so safetensors, bfloat16.)
import safetensors

from ultra_infer.base.errors import ModelError
from ultra_infer.ir.tensor import Array


class HostTensors(Mapping[str, Array]):
    """The tensors of a safetensors file, by name, as read-only arrays. Each is read when it is first asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with safetensors.safe_open(path, "numpy") as file:
                names = file.keys()
        except (safetensors.SafetensorError, OSError) as error:
            raise ModelError(f"{path} is not a whole safetensors file: {error}") from error
        self._arrays: dict[str, Array | None] = dict.fromkeys(names, None)

    def __getitem__(self, name: str) -> Array:
        array = self._arrays[name]
        if array is None:
            array = self._read(name)
            self._arrays[name] = array
        return array

    def __contains__(self, name: object) -> bool:
        # Mapping's own version would read the tensor to find out.
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def _read(self, name: str) -> Array:
        with safetensors.safe_open(self._path, "numpy") as file:
            array: Array = file.get_tensor(name)
        array.flags.writeable = False
        return array
