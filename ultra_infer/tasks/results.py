"""Any task's result as plain data, as text and as a file."""

import dataclasses
import enum
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from PIL import Image

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.base.json_text import json_text
from ultra_infer.ir.arrays import storable, write_arrays
from ultra_infer.ir.tensor import Array

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")

_JSON_SCALARS = {str, int, float, bool, type(None)}
_VALUES_SHOWN = 60


def as_plain(result: Any, keep_arrays: bool = False) -> Any:
    """Return a result as dicts, lists, numbers and text. Arrays become lists too, unless `keep_arrays` is set."""
    if type(result) in _JSON_SCALARS:
        return result
    if isinstance(result, np.ndarray) and keep_arrays:
        return result
    if isinstance(result, np.ndarray | np.generic):
        return storable(np.asarray(result)).tolist()
    if isinstance(result, enum.Enum):
        return as_plain(result.value, keep_arrays)
    if isinstance(result, str | os.PathLike):
        return os.fsdecode(result)

    fields = _fields_of(result)
    if fields is not None:
        return {_key_as_text(name): as_plain(value, keep_arrays) for name, value in fields.items()}
    if isinstance(result, list | tuple):
        if set(map(type, result)) <= _JSON_SCALARS:  # A label map has millions of values.
            return list(result)
        return [as_plain(value, keep_arrays) for value in result]
    raise InferenceError(
        f"the result holds a {type(result).__name__}. It must be made of dicts, lists, dataclasses, numbers, "
        "text and arrays, or have a method `to_dict`."
    )


def with_heading(heading: Mapping[str, Any], plain: Any) -> dict[str, Any]:
    """Return a plain result's fields after the heading's. One with no fields, or a clash, goes under `result`."""
    if isinstance(plain, dict) and not plain.keys() & heading.keys():
        return {**heading, **plain}
    return {**heading, "result": plain}


def as_text(result: Any) -> str:
    """Return what the terminal shows: a result's own `__str__`, or else a line for each field. Arrays are cut short."""
    if isinstance(result, Image.Image):
        return f"a picture of {result.width} by {result.height}"
    has_own_str = any("__str__" in vars(base) for base in type(result).__mro__[:-1])
    if has_own_str and not isinstance(result, np.ndarray | pydantic.BaseModel):
        return str(result)

    plain = as_plain(result, keep_arrays=True)
    if isinstance(plain, dict):
        return "\n".join(f"{name}: {_value_as_text(value)}" for name, value in plain.items())
    return _value_as_text(plain)


def as_png(picture: Image.Image) -> bytes:
    """Return a picture as the bytes of a PNG file."""
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def arrays_of(result: Any) -> dict[str, Array] | None:
    """Return a result's fields as arrays, or None unless it is an array or has one among its fields."""
    if isinstance(result, np.ndarray):
        return {"result": result}
    fields = _fields_of(result) or {}
    if not any(isinstance(value, np.ndarray) for value in fields.values()):
        return None

    arrays = {}
    for name, value in fields.items():
        try:
            array = np.asarray(value)
        except ValueError:  # It is a list of lists that differ in length.
            return None
        if array.dtype.hasobject and array is not value:
            return None
        arrays[str(name)] = array
    return arrays


def write_result(result: Any, path: Path) -> None:
    """Write a result as JSON, text or arrays, by the suffix of `path`."""
    suffix = path.suffix.lower()
    arrays = arrays_of(result) if suffix == ".npz" else None
    if arrays is not None:
        write_arrays(path, arrays)
    elif suffix == ".json":
        path.write_text(json_text(as_plain(result)) + "\n", "utf-8")
    elif suffix == ".txt":
        path.write_text(as_text(result) + "\n", "utf-8")
    else:
        raise InputError(
            f"this result cannot be saved as {path.name}. Any can be saved as .json or .txt, one made of arrays "
            "as .npz, and one that has `draw` as a picture."
        )


def has_method(result: object, name: str) -> bool:
    """Tell whether a result has a method of this name. A field that is called `draw` is not one."""
    return callable(getattr(result, name, None))


def _key_as_text(key: object) -> str:
    return str(key.value if isinstance(key, enum.Enum) else key)


def _fields_of(result: Any) -> Mapping[Any, Any] | None:
    """Return the named parts of a result, or None if it has none."""
    if isinstance(result, Mapping):
        return result
    if has_method(result, "to_dict"):
        return dict(result.to_dict())
    if isinstance(result, pydantic.BaseModel):
        return dict(result)
    if isinstance(result, tuple) and hasattr(result, "_asdict"):
        return dict(result._asdict())
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        names = [field.name for field in dataclasses.fields(result) if not field.name.startswith("_")]
        return {name: getattr(result, name) for name in names}
    return None


def _value_as_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        values = np.array2string(value, threshold=_VALUES_SHOWN, edgeitems=3)
        return f"{value.dtype}{list(value.shape)}\n{values}"
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=_nested_array_as_json)


def _nested_array_as_json(array: Array) -> object:
    if array.size > _VALUES_SHOWN:
        return f"{array.dtype}{list(array.shape)}"
    return storable(array).tolist()
