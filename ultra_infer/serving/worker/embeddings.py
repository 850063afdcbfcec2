"""Running a batch of requests for embeddings. A plugin's task need not know the arguments that a request leaves out."""

import inspect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ultra_infer.base.errors import ContextLengthError, InputError
from ultra_infer.ir.tensor import Array
from ultra_infer.serving.errors import RequestError
from ultra_infer.tasks.task import without_item_numbers


@dataclass(frozen=True)
class EmbeddingSettings:
    """What a request says in place of the deployment's options."""

    prompt_name: str | None = None
    dimensions: int | None = None
    truncate: bool | None = None


@dataclass(frozen=True)
class TextsToEmbed:
    """The inputs of one request. Each is a text, or a text's token ids."""

    inputs: list[str] | list[list[int]]
    settings: EmbeddingSettings


@dataclass(frozen=True)
class Embeddings:
    """The answer to one request."""

    vectors: Array
    token_count: int
    truncated: list[int]
    """The indexes of the inputs that were cut."""


def run_embeddings(task: Any, requests: list[TextsToEmbed]) -> list[Embeddings | Exception]:
    """Return each request's vectors, or the error of its first bad text."""
    answers: list[Embeddings | Exception] = []
    for settings, group in itertools.groupby(requests, lambda request: request.settings):
        items_by_request = [_items_of(task, request) for request in group]
        all_items = [item for items in items_by_request for item in items]
        outcomes = task.batch_predict(all_items, errors="return", **_arguments_for(task, settings))
        remaining = iter(without_item_numbers(outcomes))
        for items in items_by_request:
            vectors = list(itertools.islice(remaining, len(items)))
            answers.append(_first_error(vectors) or _answer(task, items, vectors, settings))
    return answers


def _items_of(task: Any, request: TextsToEmbed) -> list[Any]:
    if isinstance(request.inputs[0], str):
        return request.inputs
    if not hasattr(task, "item_from_tokens") or request.settings.prompt_name is not None:
        raise RequestError(400, "token ids cannot be used here. Send the text itself.", param="input")

    items = []
    for index, ids in enumerate(request.inputs):
        try:
            items.append(task.item_from_tokens(ids))
        except InputError as error:
            raise RequestError(400, f"input[{index}]: {error}", param="input") from None
    return items


def _arguments_for(task: Any, settings: EmbeddingSettings) -> dict[str, Any]:
    """Return the keywords of `batch_predict`. Without `dimensions`, the front end checks the vectors' length."""
    parameters = inspect.signature(task.batch_predict).parameters
    arguments: dict[str, Any] = {}
    if settings.prompt_name is not None:
        if "prompt_name" not in parameters:
            raise RequestError(400, "this model has no prompts", "unsupported_parameter", "prompt_name")
        arguments["prompt_name"] = settings.prompt_name
    if settings.dimensions is not None and "dimensions" in parameters:
        arguments["dimensions"] = settings.dimensions
    if settings.truncate is not None:
        arguments["truncate"] = settings.truncate
    return arguments


def _first_error(outcomes: Sequence[Any]) -> Exception | None:
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, ContextLengthError):
            return ContextLengthError(f"input[{index}]: {outcome}")
        if isinstance(outcome, InputError):
            return InputError(f"input[{index}]: {outcome}")
        if isinstance(outcome, Exception):
            return outcome
    return None


def _answer(task: Any, items: Sequence[Any], vectors: Sequence[Array], settings: EmbeddingSettings) -> Embeddings:
    prompt = {} if settings.prompt_name is None else {"prompt_name": settings.prompt_name}
    if hasattr(task, "measure"):
        measures = [task.measure(item, **prompt) for item in items]
    else:
        measures = [(task.count_tokens(item, **prompt), False) for item in items]
    token_count = sum(count for count, _ in measures)
    truncated = [index for index, (_, is_truncated) in enumerate(measures) if is_truncated]
    return Embeddings(np.stack(vectors), int(token_count), truncated)
