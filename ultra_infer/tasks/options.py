"""The base of a task's `options`, and what the types of its fields mean to a deployment."""

import typing
from collections.abc import Callable
from pathlib import Path
from types import NoneType

import pydantic

from ultra_infer.base.settings import StrictModel


class Options(StrictModel):
    """The keys that a task takes under `options`. Subclass it with typed fields, as any pydantic model.

    An unknown key or a wrong value is reported with its line. A `Path` field is relative to the deployment file,
    and `export` copies the file that it names.
    """


def text_fields(schema: type[pydantic.BaseModel]) -> list[str]:
    """Return the fields that hold only text, in which `007` is not the number 7."""
    return [name for name, field in schema.model_fields.items() if value_types(field.annotation) <= {str, Path}]


def value_types(annotation: object) -> set[object]:
    """Return the types of the single values that an annotation allows, other than None. A choice is `Literal`."""
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Annotated:
        return value_types(arguments[0])
    if typing.get_origin(annotation) in (typing.Literal, Callable):
        return {typing.get_origin(annotation)}
    if not arguments:
        return {annotation} - {NoneType, Ellipsis}
    return set[object]().union(*map(value_types, arguments))
