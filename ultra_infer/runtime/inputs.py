"""Checks of a caller's inputs against what the model takes, and made-up inputs for when there are none."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array, TensorInfo, dtype_kind


class InputChecker:
    """Checks a caller's inputs against the model's `infos`, and against the `ranges` that the option `shapes` sets."""

    def __init__(self, infos: Sequence[TensorInfo], ranges: Mapping[str, ShapeRange]) -> None:
        self.infos = {info.name: info for info in infos}
        self._ranges = ranges
        self._last_valid_shapes: dict[str, tuple[int, ...] | None] = dict.fromkeys(self.infos)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Return the inputs as C-ordered arrays of the model's types, in the model's order, or raise InputError."""
        # This runs on every inference, so each full check has a cheap test before it that the usual input passes.
        if type(inputs) is not dict or inputs.keys() != self.infos.keys():
            self.check_names(inputs)
        checked = {}
        for name, info in self.infos.items():
            value = inputs[name]
            is_ready = type(value) is np.ndarray and _needs_no_cast(value.dtype, info.dtype) and value.flags.carray
            if not is_ready:
                value = as_input_array(value, info)
            if value.shape != self._last_valid_shapes[name]:
                self.check_shape(name, value.shape)
                self._last_valid_shapes[name] = value.shape
            checked[name] = value
        return checked

    def check_names(self, inputs: object) -> None:
        """Raise InputError unless `inputs` is a mapping with exactly the model's input names."""
        if not isinstance(inputs, Mapping):
            raise InputError(f"expected a dict with the keys {list(self.infos)}, got {type(inputs).__name__}")
        for name in inputs:
            if name not in self.infos:
                raise InputError(f"the model has no input {name!r}. {suggest(name, self.infos)}")
        missing = [str(info) for name, info in self.infos.items() if name not in inputs]
        if missing:
            raise InputError(f"missing input {', '.join(missing)}; got {list(inputs) or 'none'}")

    def check_shape(self, name: str, shape: Sequence[int]) -> None:
        """Raise InputError unless the shape fits the model's input, and its range if it has one."""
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


def _needs_no_cast(dtype: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    """Return whether an array of `dtype` can go to an engine as it is. Text never can: its items must be checked."""
    if dtype.hasobject:
        return False
    # An unpickled array has a dtype object of its own. `num` tells apart equal types such as long and long long.
    return dtype is wanted or (dtype.num == wanted.num and dtype == wanted)


def as_input_array(value: Any, info: TensorInfo) -> Array:
    """Return a value as an aligned, C-ordered array of the input's type, or raise InputError.

    Only the width of a type is changed: floats stay floats, and integers stay integers and must fit.
    """
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the input {info.name!r} is not an array on the host: {error}") from error

    kind = dtype_kind(array.dtype)
    if kind != dtype_kind(info.dtype):
        actual_type = type(value).__name__ if array.dtype == object else array.dtype
        raise InputError(
            f"the input {info.name!r} must be {info.dtype}, got {actual_type}. "
            "Only a change of width is made for you; if this one is meant, convert it with astype."
        )
    if kind == "string" and not all(isinstance(item, str) for item in array.flat):
        raise InputError(f"the input {info.name!r} must hold only str values")

    converted = array.astype(info.dtype, order="C", copy=not array.flags.aligned)
    if kind == "string":
        return converted
    if kind == "integer" and array.dtype != info.dtype:
        _check_no_overflow(array, converted, info)
    # NumPy has two equal names for some types (long and long long), and engines know only one.
    return converted.view(info.dtype)


def _check_no_overflow(original: Array, converted: Array, info: TensorInfo) -> None:
    """Raise InputError if a cast between integer types changed the smallest or the largest value."""
    if not original.size:
        return
    extremes = np.array([original.argmin(), original.argmax()])
    for before, after in zip(original.flat[extremes], converted.flat[extremes], strict=True):
        if int(before) != int(after):
            raise InputError(f"the input {info.name!r} is {info.dtype}, which cannot hold {int(before)}")


def check_ranges(ranges: Mapping[str, ShapeRange], infos: Collection[TensorInfo]) -> None:
    """Raise SettingError unless each range in the option `shapes` names an input of the model, and fits it."""
    infos_by_name = {info.name: info for info in infos}
    for name, shape_range in ranges.items():
        if name not in infos_by_name:
            raise SettingError(("shapes", name), f"the model has no such input. {suggest(name, infos_by_name)}")
        info = infos_by_name[name]
        if not (info.accepts(shape_range.min) and info.accepts(shape_range.max)):
            raise SettingError(("shapes", name), f"{shape_range} does not fit the model's input {info}")


def sample_inputs(infos: Sequence[TensorInfo], ranges: Mapping[str, ShapeRange]) -> dict[str, Array] | None:
    """Return made-up inputs for timing, or None if some input has neither a static shape nor a range."""
    random = np.random.default_rng(0)
    inputs = {}
    for info in infos:
        if info.name in ranges:
            shape = ranges[info.name].opt
        elif info.is_static:
            shape = info.shape or ()
        else:
            return None
        inputs[info.name] = _sample_array(shape, info.dtype, random)
    return inputs


def _sample_array(shape: Sequence[int], dtype: np.dtype[Any], random: np.random.Generator) -> Array:
    kind = dtype_kind(dtype)
    if kind == "float":
        return random.random(shape, np.float32).astype(dtype)
    if kind == "string":
        return np.full(shape, "a", dtype)
    return np.full(shape, 1, dtype)  # 1 is valid as an index, a mask, a length and a divisor.
