"""Validation of a mapping of settings against a pydantic schema.

pydantic lists every problem in its own terms. This module reports a single one, with the key as the user wrote it,
and with the closest valid spelling of an unknown key or choice.
"""

import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import pydantic
from pydantic_core import ErrorDetails

from ultra_infer.base.errors import ConfigError, suggest

KeyPath: TypeAlias = tuple[str | int, ...]
"""The keys and list indices that lead to a value in a nested document, such as ('preprocess', 0, 'size')."""

Schema = TypeVar("Schema", bound=pydantic.BaseModel)

_MAX_QUOTED_CHARACTERS = 80


class StrictModel(pydantic.BaseModel):
    """The base of our schemas. An unknown key is an error, and the letter case of a choice does not matter."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _prepare_value(cls, value: object, info: pydantic.ValidationInfo) -> object:
        """Refuse a boolean where a number belongs, and give a choice the letter case that the schema has."""
        annotation = cls.model_fields[str(info.field_name)].annotation
        # pydantic would read true as 1 without complaint.
        if isinstance(value, bool) and _takes_numbers_but_no_bool(annotation):
            raise ValueError(f"expected a number, got {value!r}")
        if isinstance(value, str):
            spellings = {choice.lower(): choice for choice in _literal_choices(annotation)}
            return spellings.get(value.lower(), value)
        return value


class SettingError(ConfigError):
    """A problem with one setting. The error keeps the key, so that the reader of a file can add the line number."""

    def __init__(self, key: KeyPath, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        key_text = _format_key(self.key)
        return f"{key_text}: {self.problem}" if key_text else self.problem


def parse_settings(schema: type[Schema], values: Mapping[str, Any], at: KeyPath = ()) -> Schema:
    """Return `values` as an instance of `schema`, or raise a `SettingError`.

    `at` is the key of `values` in the larger document. The key of an error starts with it.
    """
    try:
        return schema.model_validate(values, extra="forbid")
    except pydantic.ValidationError as validation_error:
        error = _error_to_report(validation_error.errors())
        raise SettingError(at + _key_in_document(error, values), _describe_problem(error, schema)) from None


def _format_key(key: KeyPath) -> str:
    """Return a key in the form 'preprocess[0].size'."""
    parts = [f"[{part}]" if isinstance(part, int) else f".{part}" for part in key]
    return "".join(parts).removeprefix(".")


def _error_to_report(errors: Sequence[ErrorDetails]) -> ErrorDetails:
    """Return the first unknown key, or else the first error.

    A misspelt key also makes the right key missing, and the misspelling is what the user has to fix.
    """
    for error in errors:
        if error["type"] == "extra_forbidden":
            return error
    return errors[0]


def _key_in_document(error: ErrorDetails, document: Any) -> KeyPath:
    """Return an error's location without the names that pydantic adds to it for the members of a union."""
    key: list[str | int] = []
    value = document
    for part in error["loc"]:
        if _has_item(value, part):
            value = value[part]
            key.append(part)
    if error["type"] == "missing":
        key.append(error["loc"][-1])
    return tuple(key)


def _has_item(container: object, key: str | int) -> bool:
    if isinstance(container, Mapping):
        return key in container
    return isinstance(container, list | tuple) and isinstance(key, int) and key < len(container)


def _describe_problem(error: ErrorDetails, schema: type[pydantic.BaseModel]) -> str:
    """Return the part of the message that follows the key."""
    location = error["loc"]
    match error["type"]:
        case "extra_forbidden":
            known_keys = _enclosing_schema(schema, location).model_fields
            return f"unknown key. {suggest(location[-1], known_keys)}"
        case "missing":
            return "this key is required"
        case "value_error":
            return str(error["ctx"]["error"])
        case "literal_error":
            choices = _choices_at(schema, location)
            if choices:
                return f"unknown choice {error['input']!r}. {suggest(error['input'], choices)}"

    # pydantic's message for 'model_type' names a Python class, which means nothing to the author of a YAML file.
    expectation = "should be a mapping of keys" if error["type"] == "model_type" else error["msg"]
    quoted_input = repr(error["input"])[:_MAX_QUOTED_CHARACTERS]
    return f"{expectation.removeprefix('Input ')}, got {quoted_input}"


def _choices_at(schema: type[pydantic.BaseModel], location: Sequence[str | int]) -> list[str]:
    """Return the words that the field at `location` may be set to. The list is empty if there is no such field."""
    field = _enclosing_schema(schema, location).model_fields.get(str(location[-1]))
    return list(_literal_choices(field.annotation)) if field else []


def _enclosing_schema(schema: type[pydantic.BaseModel], location: Sequence[str | int]) -> type[pydantic.BaseModel]:
    """Return the schema, `schema` itself or one nested in it, that the last key of `location` belongs to."""
    for part in location[:-1]:
        field = schema.model_fields.get(str(part))
        if field:
            schema = next(_nested_schemas(field.annotation), schema)
    return schema


def _takes_numbers_but_no_bool(annotation: object) -> bool:
    types = [annotation, *typing.get_args(annotation)]
    return (int in types or float in types) and bool not in types


def _literal_choices(annotation: object) -> Iterator[str]:
    """Yield the strings of every `Literal` in a type annotation, at any depth."""
    for argument in typing.get_args(annotation):
        if isinstance(argument, str):
            yield argument
        else:
            yield from _literal_choices(argument)


def _nested_schemas(annotation: object) -> Iterator[type[pydantic.BaseModel]]:
    """Yield every pydantic model in a type annotation, at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _nested_schemas(argument)
