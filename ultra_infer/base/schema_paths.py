"""Finding the files that settings name, by the `Path` fields of their schema."""

import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pydantic

ChangePath: TypeAlias = Callable[[str, Path], str]
"""Gets the top-level key that a path is under, and the path. It returns what to write in its place."""


def map_paths(schema: object, values: Mapping[str, Any], change: ChangePath) -> dict[str, Any]:
    """Return settings that are not yet validated, with each path in them changed.

    Paths are found in lists, mappings and nested models too. A field whose default is a path gets that, changed.
    If `schema` is not a pydantic model, nothing is known to be a path.
    """
    changed = dict(values)
    if not (isinstance(schema, type) and issubclass(schema, pydantic.BaseModel)):
        return changed

    for name, field in schema.model_fields.items():
        key = field.alias if field.alias and name not in values else name
        if key in values:
            changed[key] = _map_value(field.annotation, values[key], key, change)
        elif isinstance(field.default, Path):
            changed[key] = change(key, field.default)
    return changed


def paths_in(schema: object, values: Mapping[str, Any]) -> list[Path]:
    """Return the paths that `map_paths` would change."""
    paths: list[Path] = []

    def collect(key: str, path: Path) -> str:
        paths.append(path)
        return str(path)

    map_paths(schema, values, collect)
    return paths


def _map_value(annotation: object, value: Any, key: str, change: ChangePath) -> Any:
    for option in _union_members(annotation):
        arguments = typing.get_args(option)
        is_model = isinstance(option, type) and issubclass(option, pydantic.BaseModel)

        if option is Path and isinstance(value, str | Path):
            return change(key, Path(value)) if value else None
        if option is str and isinstance(value, str):
            return value
        if is_model and isinstance(value, Mapping):
            return map_paths(option, value, lambda inner_key, path: change(key, path))
        if arguments and isinstance(value, Mapping):
            return {name: _map_value(arguments[-1], item, key, change) for name, item in value.items()}
        if arguments and isinstance(value, list):
            return [_map_value(arguments[0], item, key, change) for item in value]
    return value


def _union_members(annotation: object) -> list[object]:
    """Return the types that an annotation allows, without `Annotated` around them."""
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        return _union_members(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return [member for argument in typing.get_args(annotation) for member in _union_members(argument)]
    return [annotation]
