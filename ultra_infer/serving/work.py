"""How a batch of requests is run, for each of the APIs that a task can speak."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ultra_infer.base.errors import InputError
from ultra_infer.deploy.description import Description
from ultra_infer.ir.tensor import Array
from ultra_infer.serving.batcher import BatchRunner
from ultra_infer.serving.predictions import Prediction, run_predictions
from ultra_infer.tasks.batching import Tensors, row_count, row_layout, run_stacked
from ultra_infer.tasks.task import Task, without_item_numbers

logger = logging.getLogger(__name__)


def runner_for(task: Task[Any, Any], description: Description) -> BatchRunner:
    """Return how a task's requests are run: by which function, in batches of what size, and on how many threads."""
    threads = description.settings.serve.concurrency
    if task.api == "tensors":
        return BatchRunner(partial(_run_tensors, task), _stackable_rows(task, description), threads)
    if task.api == "embeddings":
        return BatchRunner(partial(_run_embeddings, task), task.batch_size, threads)
    if task.api == "chat":  # Each generation has a thread, and the task lets them share its steps.
        return BatchRunner(_run_calls, 1, task.batch_size)
    if task.api == "transcription":  # So has each recording, and a short one need not wait for a long one.
        return BatchRunner(partial(_run_call_or_prediction, task), 1, task.batch_size)
    return BatchRunner(partial(run_predictions, task), task.batch_size, threads)


def _run_call_or_prediction(task: Task[Any, Any], requests: list[Any]) -> Sequence[Any]:
    (request,) = requests
    return run_predictions(task, requests) if isinstance(request, Prediction) else [request()]


def _stackable_rows(task: Any, description: Description) -> int:
    """Return the most rows of a bare model's batch.

    A dynamic first axis does not show that rows are independent, so the deployment must ask for batches.
    """
    asked = description.settings.batch_size or 1
    fixed = [info for info in (*task.inputs, *task.outputs) if info.shape is not None and info.shape[:1] != (-1,)]
    if asked > 1 and fixed:
        logger.warning("%s is served without batches: the first axis of %s is not dynamic", description.name, fixed[0])
        return 1
    limits = [shapes.max[0] for shapes in description.settings.shapes.values() if shapes.max]
    return min([asked, *limits]) or 1


def _run_tensors(task: Task[Any, Any], requests: list[Tensors]) -> list[Tensors]:
    """Return each request's outputs. Requests whose tensors have one layout are stacked into one run."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, tensors in enumerate(requests):
        groups[row_layout(tensors) if row_count(tensors) else index].append(index)

    answers: dict[int, Tensors] = {}
    for indexes in groups.values():
        feeds = [requests[index] for index in indexes]
        outputs = run_stacked(task.predict, feeds) if len(feeds) > 1 else None
        if outputs is None:
            outputs = [task.predict(feed) for feed in feeds]
        answers.update(zip(indexes, outputs, strict=True))
    return [answers[index] for index in range(len(requests))]


@dataclass(frozen=True)
class TextsToEmbed:
    """The texts of one request, and the arguments of `batch_predict` that it sets."""

    texts: list[str]
    prompt_name: str | None = None
    dimensions: int | None = None


def _run_embeddings(task: Any, requests: list[TextsToEmbed]) -> list[tuple[list[Array], int] | Exception]:
    """Return each request's vectors and its count of tokens, or the error of its first bad text."""
    answers: list[tuple[list[Array], int] | Exception] = []
    for (prompt_name, dimensions), group in itertools.groupby(requests, lambda one: (one.prompt_name, one.dimensions)):
        alike = list(group)
        # A plugin's task need not know the arguments that a request leaves out.
        prompt: dict[str, Any] = {} if prompt_name is None else {"prompt_name": prompt_name}
        arguments = prompt if dimensions is None else prompt | {"dimensions": dimensions}
        all_texts = [text for request in alike for text in request.texts]
        outcomes = iter(without_item_numbers(task.batch_predict(all_texts, errors="return", **arguments)))
        for request in alike:
            vectors = list(itertools.islice(outcomes, len(request.texts)))
            error = _first_error(vectors)
            answers.append(error or (vectors, sum(task.count_tokens(text, **prompt) for text in request.texts)))
    return answers


def _first_error(outcomes: Sequence[Any]) -> Exception | None:
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, InputError):
            return InputError(f"input[{index}]: {outcome}")
        if isinstance(outcome, Exception):
            return outcome
    return None


def _run_calls(requests: list[Callable[[], Any]]) -> Sequence[Any]:
    return [call() for call in requests]
