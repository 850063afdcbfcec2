"""Running a batch of requests to the predict route: reading their bodies, and making their replies."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from starlette.responses import Response

from ultra_infer.base.errors import InputError
from ultra_infer.base.user_code import failing_the_item
from ultra_infer.media.documents import PageLimits
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.fields import parse_json_object, parse_request
from ultra_infer.serving.replies import json_reply
from ultra_infer.tasks.items import Body, Item, ItemReader
from ultra_infer.tasks.results import as_png, with_heading
from ultra_infer.tasks.task import ItemError, Task


@dataclass(frozen=True)
class Prediction:
    """A request to the predict route."""

    body: Body
    options: Mapping[str, Any]
    """The options that it gives in place of the deployment's."""
    page_limits: PageLimits


def run_predictions(task: Task[Any, Any], requests: Sequence[Prediction | Item]) -> list[Any]:
    """Return the response to each request from the predict route, and the result of each item from another route.

    Those that have the same options share a batch.
    """
    indexes_by_options: dict[str, list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        indexes_by_options[json.dumps(_options_of(request), sort_keys=True)].append(index)

    answers: dict[int, Any] = {}
    for indexes in indexes_by_options.values():
        alike = [requests[index] for index in indexes]
        with task.using_options(_options_of(alike[0])):
            answers.update(zip(indexes, _run_together(task, alike), strict=True))
    return [answers[index] for index in range(len(requests))]


def _options_of(request: Prediction | Item) -> Mapping[str, Any]:
    return request.options if isinstance(request, Prediction) else {}


def _run_together(task: Task[Any, Any], requests: Sequence[Prediction | Item]) -> list[Any]:
    contents = [_read(task, request) if isinstance(request, Prediction) else request for request in requests]
    items = [content for content in contents if isinstance(content, Item)]
    results = iter(task.predict_items(items))

    answers = []
    for request, content in zip(requests, contents, strict=True):
        if isinstance(content, list):
            answers.append(_respond_to_document(task, content))
            continue
        outcome = next(results) if isinstance(content, Item) else content
        answers.append(_respond(task, outcome) if isinstance(request, Prediction) else outcome)
    return answers


def _read(task: Task[Any, Any], request: Prediction) -> Item | list[Item] | Exception:
    """Return a request's item, or its pages if it is a document, or what is wrong with it."""
    reader = task.item_reader()
    try:
        item = _read_body(reader, request.body)
        pages = reader.pages_of(item, getattr(task, "options", None), request.page_limits)
    except (RequestError, *ItemError) as error:
        return error
    return pages or item


def _read_body(reader: ItemReader, body: Body) -> Item:
    if reader.request_schema is None:
        with failing_the_item("reading the request"):
            return reader.from_body(body)
    # A null is the same as an absent field.
    values = {name: value for name, value in parse_json_object(body.data).items() if value is not None}
    request = parse_request(reader.request_schema, values)
    with failing_the_item("reading the request"):
        return reader.from_request(dict(request))


def _respond(task: Task[Any, Any], result: Any) -> Response | Exception:
    if isinstance(result, Exception):
        return result
    try:
        with failing_the_item(f"converting the result of {task.task}"):
            if isinstance(result, Image.Image):
                return Response(as_png(result), media_type="image/png")
            return json_reply(task.result_as_json(result))
    except ItemError as error:
        return error


def _respond_to_document(task: Task[Any, Any], pages: Sequence[Item]) -> Response | Exception:
    """Return the reply with each page's result, or the error of the first page that fails."""
    replies = []
    try:
        for first in range(0, len(pages), task.batch_size):
            group = pages[first : first + task.batch_size]
            for page, outcome in zip(group, task.predict_items(group), strict=True):
                replies.append(_page_as_json(task, page, outcome))
    except ItemError as error:
        return error
    return json_reply({"pages": replies})


def _page_as_json(task: Task[Any, Any], page: Item, outcome: Any) -> dict[str, Any]:
    if isinstance(outcome, Exception):
        raise outcome
    if isinstance(outcome, Image.Image):
        raise InputError("this model's reply is one picture, so send each page as an image of its own")
    with failing_the_item(f"converting the result of {task.task}"):
        return with_heading(page.place, task.result_as_json(outcome))
