"""The operators on sequences, which are lists, and on optionals, which are their value or None."""

from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, integers
from ultra_infer_reference.operators.registry import operator
from ultra_infer_reference.operators.shapes import split_into


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 0) -> list[Array]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*tensors: Array) -> list[Array]:
    return list(tensors)


@operator("SequenceLength")
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt")
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[int(position.item())]


@operator("SequenceInsert")
def sequence_insert(sequence: list[Array], tensor: Array, position: Array | None = None) -> list[Array]:
    index = len(sequence) if position is None else position.item()
    if abs(index) > len(sequence):
        raise IndexError(f"position {index} is out of range for a sequence of {len(sequence)} tensors")
    return [*sequence[:index], tensor, *sequence[index:]]


@operator("SequenceErase")
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    remaining = list(sequence)
    del remaining[-1 if position is None else position.item()]
    return remaining


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int) -> Array:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@operator("SplitToSequence")
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int, keepdims: int) -> list[Array]:
    length = x.shape[axis]
    if split is None:
        parts = split_into(x, [1] * length, axis)
        return parts if keepdims else [part.squeeze(axis) for part in parts]
    if split.ndim == 0:
        size = split.item()
        return split_into(x, [min(size, length - start) for start in range(0, length, size)], axis)
    return split_into(x, integers(split), axis)


@operator("Optional")
def optional(value: Any = None, *, type: object = None) -> Any:
    return value


@operator("OptionalHasElement")
def optional_has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@operator("OptionalGetElement")
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value
