"""Checking what a caller gives against what the model takes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array, TensorInfo, dtype_kind


class InputChecker:
    """Turns a caller's values into C-ordered arrays of the model's types, in the model's order."""

    def __init__(self, infos: Sequence[TensorInfo], ranges: Mapping[str, ShapeRange]) -> None:
        self.infos = {info.name: info for info in infos}
        self._ranges = ranges
        self._last_shapes: dict[str, tuple[int, ...] | None] = dict.fromkeys(self.infos)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        if type(inputs) is not dict or inputs.keys() != self.infos.keys():
            self.check_names(inputs)
        checked = {}
        for name, info in self.infos.items():
            value = inputs[name]
            if not (type(value) is np.ndarray and _is_same(value.dtype, info.dtype) and value.flags.carray):
                value = convert(value, info)
            if value.shape != self._last_shapes[name]:
                self.check_shape(name, value.shape)
                self._last_shapes[name] = value.shape
            checked[name] = value
        return checked

    def check_names(self, inputs: object) -> None:
        if not isinstance(inputs, Mapping):
            raise InputError(f"expected a dict with the keys {list(self.infos)}, got {type(inputs).__name__}")
        for name in inputs:
            if name not in self.infos:
                raise InputError(f"the model has no input {name!r}. {suggest(name, self.infos)}")
        if missing := [str(info) for name, info in self.infos.items() if name not in inputs]:
            raise InputError(f"missing input {', '.join(missing)}; got {list(inputs) or 'none'}")

    def check_shape(self, name: str, shape: Sequence[int]) -> None:
        info = self.infos[name]
        if not info.accepts(shape):
            wanted = list(info.shape or ())
            note = " (-1 is any size)" if -1 in wanted else ""
            raise InputError(f"the input {name!r} must have shape {wanted}{note}, got {list(shape)}")
        if name in self._ranges and shape not in self._ranges[name]:
            raise InputError(
                f"the input {name!r} has shape {list(shape)}, outside the range {self._ranges[name]} "
                "that `shapes` sets. Widen that range."
            )


def _is_same(one: np.dtype[Any], other: np.dtype[Any]) -> bool:
    """An unpickled array has a dtype object of its own. Text is never the same: its items must be checked."""
    return (one is other or (one.num == other.num and one == other)) and not one.hasobject


def convert(value: Any, info: TensorInfo) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the input {info.name!r} is not an array on the host: {error}") from error
    kind, wanted = dtype_kind(array.dtype), dtype_kind(info.dtype)
    if kind != wanted:
        got = array.dtype if array.dtype != object else type(value).__name__
        raise InputError(
            f"the input {info.name!r} must be {info.dtype}, got {got}. "
            "Only a change of width is made for you; if this one is meant, convert it with astype."
        )
    if kind == "string" and not all(isinstance(item, str) for item in array.flat):
        raise InputError(f"the input {info.name!r} must hold only str values")
    result = array.astype(info.dtype, order="C", copy=not array.flags.aligned)
    if kind == "integer" and array.dtype != info.dtype and array.size:
        ends = np.array([array.argmin(), array.argmax()])
        for before, after in zip(array.flat[ends], result.flat[ends], strict=True):
            if int(before) != int(after):
                raise InputError(f"the input {info.name!r} is {info.dtype}, which cannot hold {int(before)}")
    # NumPy has two equal names for some types (long and long long), and engines know only one.
    return result if kind == "string" else result.view(info.dtype)


def check_ranges(ranges: Mapping[str, ShapeRange], infos: Collection[TensorInfo]) -> None:
    by_name = {info.name: info for info in infos}
    for name, shapes in ranges.items():
        if name not in by_name:
            raise SettingError(("shapes", name), f"the model has no such input. {suggest(name, by_name)}")
        if not (by_name[name].accepts(shapes.min) and by_name[name].accepts(shapes.max)):
            raise SettingError(("shapes", name), f"{shapes} does not fit the model's input {by_name[name]}")


def sample_inputs(infos: Sequence[TensorInfo], ranges: Mapping[str, ShapeRange]) -> dict[str, Array] | None:
    """Made-up inputs for timing, or None if some shape is unknown."""
    random = np.random.default_rng(0)
    inputs = {}
    for info in infos:
        if info.name not in ranges and not info.is_static:
            return None
        shape = ranges[info.name].opt if info.name in ranges else info.shape or ()
        if dtype_kind(info.dtype) == "float":
            inputs[info.name] = random.random(shape, np.float32).astype(info.dtype)
        else:  # One is valid as an index, a mask, a length and a divisor.
            inputs[info.name] = np.full(shape, "a" if dtype_kind(info.dtype) == "string" else 1, info.dtype)
    return inputs
