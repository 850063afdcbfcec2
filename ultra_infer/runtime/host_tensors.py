"""A pack of constant tensors that stay on the host."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  (Importing it teaches NumPy, and so safetensors, bfloat16.)
import safetensors

from ultra_infer.base.errors import ModelError
from ultra_infer.ir.tensor import Array


class HostTensors(Mapping[str, Array]):
    """Each is read once, when it is first asked for, and cannot be written to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with safetensors.safe_open(path, "numpy") as pack:
                self._tensors: dict[str, Array | None] = dict.fromkeys(pack.keys())
        except (safetensors.SafetensorError, OSError) as error:
            raise ModelError(f"{path} is not a whole safetensors file: {error}") from error

    def __getitem__(self, name: str) -> Array:
        if (array := self._tensors[name]) is None:
            with safetensors.safe_open(self._path, "numpy") as pack:
                array = self._tensors[name] = pack.get_tensor(name)
            array.flags.writeable = False
        return array

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
