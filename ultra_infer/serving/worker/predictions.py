"""Running a batch of requests to the predict route, and making their replies."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from starlette.responses import Response

from ultra_infer.base.errors import InputError
from ultra_infer.base.processes.child import running_call
from ultra_infer.base.user_code import failing_the_item
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.replies import json_reply
from ultra_infer.serving.worker.prediction_requests import Prediction, read_item, with_options
from ultra_infer.serving.worker.previews import preview_of
from ultra_infer.tasks.items import Item
from ultra_infer.tasks.results import as_png, with_heading
from ultra_infer.tasks.task import ItemError, Task


@dataclass(frozen=True)
class RankedIndexes:
    """The answer to an item from the rerank route."""

    indices: list[int]
    scores: list[float]
    token_count: int


def run_predictions(task: Task[Any, Any], requests: Sequence[Prediction | Item]) -> list[Any]:
    """Return the response to each request from the predict route, and the ranking of each item from the rerank route.

    Those that have the same options share a batch.
    """
    answers: dict[int, Any] = {}
    groups: dict[str, dict[int, Prediction | Item]] = defaultdict(dict)
    for index, request in enumerate(requests):
        try:
            checked = with_options(task, request) if isinstance(request, Prediction) else request
            groups[json.dumps(_options_of(checked), sort_keys=True)][index] = checked
        except InputError as error:
            answers[index] = error

    for group in groups.values():
        alike = list(group.values())
        with task.using_options(_options_of(alike[0])):
            answers.update(zip(group, _run_together(task, alike), strict=True))
    return [answers[index] for index in range(len(requests))]


def _options_of(request: Prediction | Item) -> Mapping[str, Any]:
    return request.options if isinstance(request, Prediction) else {}


def _run_together(task: Task[Any, Any], requests: Sequence[Prediction | Item]) -> list[Any]:
    contents = [_read(task, request) if isinstance(request, Prediction) else request for request in requests]
    items = [content for content in contents if isinstance(content, Item)]
    results = iter(task.predict_items(items))

    answers = []
    for request, content in zip(requests, contents, strict=True):
        result = next(results) if isinstance(content, Item) else content
        try:
            answers.append(result if isinstance(result, Exception) else _answer(task, request, content, result))
        except ItemError as error:
            answers.append(error)
    return answers


def _read(task: Task[Any, Any], request: Prediction) -> Item | list[Item] | Exception:
    """Return a request's item, or its pages if it is a document, or what is wrong with it."""
    reader = task.item_reader()
    try:
        item = read_item(reader, request.body)
        pages = reader.pages_of(item, getattr(task, "options", None), request.page_limits)
    except (RequestError, *ItemError) as error:
        return error
    return pages or item


def _answer(task: Task[Any, Any], request: Prediction | Item, content: Any, result: Any) -> Response | RankedIndexes:
    """Return what a request gets. `content` is its item, or its pages, which have not run yet."""
    if isinstance(request, Item):
        return RankedIndexes(list(map(int, result.indices)), list(map(float, result.scores)), int(result.token_count))
    if isinstance(content, list):
        return _respond_to_document(task, content, request.is_preview)
    with failing_the_item(f"converting the result of {task.task}"):
        if request.is_preview:
            return json_reply({"previews": [preview_of(task, content, result)]})
        if isinstance(result, Image.Image):
            return Response(as_png(result), media_type="image/png")
        return json_reply(task.result_as_json(result))


def _respond_to_document(task: Task[Any, Any], pages: Sequence[Item], is_preview: bool) -> Response:
    """Return the reply with each page's result, or raise the error of the first page that fails."""
    replies = []
    for first in range(0, len(pages), task.batch_size):
        group = pages[first : first + task.batch_size]
        for page, outcome in zip(group, task.predict_items(group), strict=True):
            replies.append(_page_as_json(task, page, outcome, is_preview))
        running_call().heartbeat()
    return json_reply({"previews" if is_preview else "pages": replies})


def _page_as_json(task: Task[Any, Any], page: Item, outcome: Any, is_preview: bool) -> dict[str, Any]:
    if isinstance(outcome, Exception):
        raise outcome
    if isinstance(outcome, Image.Image):
        raise InputError("this model's reply is one picture, so send each page as an image of its own")
    with failing_the_item(f"converting the result of {task.task}"):
        if is_preview:
            return {**page.place, **preview_of(task, page, outcome)}
        return with_heading(page.place, task.result_as_json(outcome))
