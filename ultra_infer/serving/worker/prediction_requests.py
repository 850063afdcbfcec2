"""A request to the predict route, and reading its options and its item."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ultra_infer.base.errors import InputError
from ultra_infer.base.user_code import failing_the_item
from ultra_infer.media.documents import PageLimits
from ultra_infer.serving.fields import parse_json_object, parse_request
from ultra_infer.tasks.call_options import json_or_text, parse_query
from ultra_infer.tasks.items import Body, Item, ItemReader
from ultra_infer.tasks.options import text_fields
from ultra_infer.tasks.task import Task

_KINDS_THAT_NEED_A_FILE = ("image", "audio")


@dataclass(frozen=True)
class Prediction:
    """A request to the predict route or to the preview route."""

    body: Body
    query: Sequence[tuple[str, str]]
    """The options that it gives in place of the deployment's, as texts."""
    page_limits: PageLimits
    is_preview: bool = False
    form_fields: Mapping[str, str] | None = None
    """The fields of a form that has no file. Some are options, and the others make up the item."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The query's values, once `with_options` has checked them."""


def with_options(task: Task[Any, Any], request: Prediction) -> Prediction:
    """Return the request with its options checked, and with a JSON body in place of a form's fields."""
    query = list(request.query)
    if request.form_fields is not None:
        if getattr(task, "takes", None) in _KINDS_THAT_NEED_A_FILE:
            raise InputError("the form has no file. With curl, use -F file=@FILE.")
        reader = task.item_reader()
        schema_fields = reader.request_schema.model_fields if reader.request_schema else {}
        item_fields = {}
        for name, text in request.form_fields.items():
            if name in task.Options.model_fields and name not in schema_fields:
                query.append((name, text))
            else:
                item_fields[name] = text if _holds_text(reader, name) else json_or_text(text)
        request = replace(request, body=replace(request.body, data=json.dumps(item_fields).encode(), is_json=True))

    options = parse_query(task.Options, query, task.request_text_options)
    task.using_options(options)  # This refuses a wrong value.
    return replace(request, options=options)


def read_item(reader: ItemReader, body: Body) -> Item:
    """Return the item in a request's body."""
    if reader.request_schema is None:
        with failing_the_item("reading the request"):
            return reader.from_body(body)
    # A null is the same as an absent field.
    values = {name: value for name, value in parse_json_object(body.data).items() if value is not None}
    request = parse_request(reader.request_schema, values)
    with failing_the_item("reading the request"):
        return reader.from_request(dict(request))


def _holds_text(reader: ItemReader, name: str) -> bool:
    return name in (text_fields(reader.request_schema) if reader.request_schema else reader.text_columns)
