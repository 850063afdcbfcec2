"""The description of a model's input or output, and the kinds of element type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]

DYNAMIC = -1
"""The size of a dimension that is known only at run time."""

_LARGEST_SHAPE_TENSOR = 64

_TEXT_KINDS = "OUST"
"""NumPy's codes for Python objects (which is how ONNX holds text), Unicode, bytes and variable-length strings."""


@dataclass(frozen=True, init=False)
class TensorInfo:
    """The name, shape and element type of a model's input or output.

    A dimension of -1 is dynamic. `shape` is None where the model does not even state the rank.
    """

    name: str
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any]

    def __init__(self, name: str, shape: Sequence[int] | None, dtype: DTypeLike) -> None:
        if shape is not None:
            shape = tuple(int(size) for size in shape)
        # The class is frozen, so plain assignment would raise.
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", np.dtype(dtype))

    @property
    def is_static(self) -> bool:
        """Whether the rank and every dimension are fixed."""
        return self.shape is not None and DYNAMIC not in self.shape

    def accepts(self, shape: Sequence[int]) -> bool:
        """Return whether an array of this shape has the tensor's rank and all of its fixed dimensions."""
        if self.shape is None:
            return True
        if len(shape) != len(self.shape):
            return False
        return all(expected in (DYNAMIC, actual) for expected, actual in zip(self.shape, shape, strict=True))

    def __str__(self) -> str:
        shape_text = "[...]" if self.shape is None else str(list(self.shape))
        return f"{self.name}: {self.dtype}{shape_text}"


def dtype_kind(dtype: np.dtype[Any]) -> str:
    """Return 'float', 'integer', 'bool', 'string' or 'complex'. Any other type is its own kind, under its name."""
    if dtype.kind in _TEXT_KINDS:
        return "string"
    # NumPy's `kind` does not classify bfloat16, the 8-bit floats or int4, but their names do.
    if "float" in dtype.name:
        return "float"
    if "int" in dtype.name:
        return "integer"
    if dtype.kind == "c":
        return "complex"
    return dtype.name


def looks_like_shape(array: Array) -> bool:
    """Return whether an array is a few integers, such as the sizes that a Reshape takes."""
    return dtype_kind(array.dtype) == "integer" and 0 < array.size <= _LARGEST_SHAPE_TENSOR and array.ndim <= 1
