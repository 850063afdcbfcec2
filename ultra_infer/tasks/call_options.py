"""Options that replace a deployment's for one call or one request.

A task is shared between threads, so the replacement is not stored in it. It is held in a context variable for as long
as the call lasts, and `Task.options` looks there first.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

import pydantic
from pydantic.fields import FieldInfo

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.base.settings import SettingError, parse_settings
from ultra_infer.tasks.options import text_fields, value_types

_options_by_task: ContextVar[Mapping[int, Any]] = ContextVar("options_by_task", default=MappingProxyType({}))


def options_in_force(task: object, usual: Any) -> Any:
    """Return the options of the call to `task` that is running here, or else the `usual` ones."""
    return _options_by_task.get().get(id(task), usual)


@contextmanager
def putting_in_force(task: object, options: pydantic.BaseModel) -> Iterator[None]:
    """Within the block, `options_in_force` gives these options for `task`."""
    token = _options_by_task.set({**_options_by_task.get(), id(task): options})
    try:
        yield
    finally:
        _options_by_task.reset(token)


def changed_options(
    options: pydantic.BaseModel | None, changes: Mapping[str, Any], fixed: Collection[str]
) -> pydantic.BaseModel:
    """Return the options with the changes applied. Raise an InputError for any that a call may not make."""
    if not isinstance(options, pydantic.BaseModel):
        raise InputError(f"this task takes no options for one call, got {next(iter(changes))!r:.60}")
    schema = type(options)
    for name in changes:
        if name in fixed:
            raise InputError(f"the option {name} is read when the model is loaded, so set it in the deployment")
        if name not in schema.model_fields:
            known = [field for field in schema.model_fields if field not in fixed]
            raise InputError(f"this task has no option {name!r:.60}. {suggest(name[:60], known)}")

    given = {name: getattr(options, name) for name in options.model_fields_set} | dict(changes)
    try:
        parsed = parse_settings(schema, {schema.model_fields[name].alias or name: given[name] for name in given})
    except SettingError as error:
        raise InputError(str(error)) from None
    # A validator has now seen the other values twice, and may have changed them again.
    return parsed.model_copy(update={name: given[name] for name in given if name not in changes})


def parse_query(
    schema: type[pydantic.BaseModel], query: Iterable[tuple[str, str]], allowed_texts: Collection[str]
) -> dict[str, Any]:
    """Return the changes that a request's query asks for. A value is JSON, or else the text itself."""
    changes: dict[str, Any] = {}
    for name, text in query:
        if name in changes:
            raise InputError(f"the query has the option {name!r:.60} twice")
        field = schema.model_fields.get(name)
        if field and not may_be_requested(name, field, allowed_texts):
            kind = "a file" if Path in value_types(field.annotation) else "more than numbers or choices"
            raise InputError(f"a request cannot set the option {name}, which holds {kind}. Set it in the deployment.")
        changes[name] = text if name in text_fields(schema) else json_or_text(text)
    return changes


def may_be_requested(name: str, field: FieldInfo, allowed_texts: Collection[str]) -> bool:
    """Tell whether a request may set an option. A text could name a file or a host, so it must be listed."""
    return name in allowed_texts or value_types(field.annotation) <= {bool, int, float, Literal}


def json_or_text(text: str) -> Any:
    """Return the value that a text spells in JSON, or else the text itself."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
