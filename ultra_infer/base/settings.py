"""Checking a mapping against a schema, with a message that names the key and its near match."""

import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import pydantic
from pydantic_core import ErrorDetails

from ultra_infer.base.errors import ConfigError, suggest

KeyPath: TypeAlias = tuple[str | int, ...]
Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class StrictModel(pydantic.BaseModel):
    """An unknown key is an error, and the letter case of a choice does not matter."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _read_as_meant(cls, value: object, info: pydantic.ValidationInfo) -> object:
        annotation = cls.model_fields[str(info.field_name)].annotation
        kinds = [annotation, *typing.get_args(annotation)]
        if isinstance(value, bool) and bool not in kinds and (int in kinds or float in kinds):
            raise ValueError(f"expected a number, got {value!r}")
        if isinstance(value, str):
            return {choice.lower(): choice for choice in _choices(annotation)}.get(value.lower(), value)
        return value


class SettingError(ConfigError):
    """Knows its key, so that the reader of a file can add the line."""

    def __init__(self, key: KeyPath, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.key)
        return f"{name.removeprefix('.')}: {self.problem}" if name else self.problem


def parse_settings(schema: type[Schema], values: Mapping[str, Any], at: KeyPath = ()) -> Schema:
    """`at` is where `values` stand in the larger document."""
    try:
        return schema.model_validate(values, extra="forbid")
    except pydantic.ValidationError as invalid:
        # A misspelt key also makes the right one missing; the misspelling is the thing to report.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = _existing(error["loc"], values, keep_last=error["type"] == "missing")
        raise SettingError(at + key, _describe(error, schema)) from None


def _describe(error: ErrorDetails, schema: type[pydantic.BaseModel]) -> str:
    match error["type"]:
        case "extra_forbidden":
            return f"unknown key. {suggest(error['loc'][-1], _owner(schema, error['loc']).model_fields)}"
        case "missing":
            return "this key is required"
        case "value_error":
            return str(error["ctx"]["error"])
        case "literal_error" if field := _owner(schema, error["loc"]).model_fields.get(str(error["loc"][-1])):
            if choices := list(_choices(field.annotation)):
                return f"unknown choice {error['input']!r}. {suggest(error['input'], choices)}"
    wanted = "should be a mapping of keys" if error["type"] == "model_type" else error["msg"]
    return f"{wanted.removeprefix('Input ')}, got {error['input']!r:.80}"


def _choices(annotation: object) -> Iterator[str]:
    for part in typing.get_args(annotation):
        if isinstance(part, str):
            yield part
        else:
            yield from _choices(part)


def _models(annotation: object) -> Iterator[type[pydantic.BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        yield annotation
    for part in typing.get_args(annotation):
        yield from _models(part)


def _owner(schema: type[pydantic.BaseModel], location: Sequence[str | int]) -> type[pydantic.BaseModel]:
    """The schema that the last key of `location` belongs to."""
    for part in location[:-1]:
        if field := schema.model_fields.get(str(part)):
            schema = next(_models(field.annotation), schema)
    return schema


def _existing(location: Sequence[str | int], values: Any, keep_last: bool) -> KeyPath:
    """pydantic's location without the names that it adds for the members of a union."""
    key: list[str | int] = []
    for part in location:
        if (isinstance(values, Mapping) and part in values) or (
            isinstance(values, list | tuple) and isinstance(part, int) and part < len(values)
        ):
            values = values[part]  # type: ignore[index]
            key.append(part)
    return (*key, location[-1]) if keep_last else tuple(key)
