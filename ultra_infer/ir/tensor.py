"""What a model says about one of its inputs or outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, init=False)
class TensorInfo:
    """A dimension of -1 is dynamic. `shape` is None where the model does not even state the rank."""

    name: str
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any]

    def __init__(self, name: str, shape: Sequence[int] | None, dtype: DTypeLike) -> None:
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "shape", None if shape is None else tuple(int(dim) for dim in shape))
        object.__setattr__(self, "dtype", np.dtype(dtype))

    @property
    def is_static(self) -> bool:
        return self.shape is not None and -1 not in self.shape

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            wanted in (-1, got) for wanted, got in zip(self.shape, shape, strict=True)
        )

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{'[...]' if self.shape is None else list(self.shape)}"


def dtype_kind(dtype: np.dtype[Any]) -> str:
    """'float', 'integer', 'bool', 'string' or 'complex'. Knows bfloat16, the 8-bit floats and int4 too."""
    if dtype.kind in "OUST":
        return "string"
    if "float" in dtype.name:
        return "float"
    if "int" in dtype.name:
        return "integer"
    return "complex" if dtype.kind == "c" else dtype.name
