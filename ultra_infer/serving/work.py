"""How each kind of task runs a batch of requests."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ultra_infer.base.errors import InputError
from ultra_infer.deploy.description import Description
from ultra_infer.ir.tensor import Array
from ultra_infer.serving.batcher import Work

logger = logging.getLogger(__name__)

Tensors = Mapping[str, Array]


def work_for(task: Any, description: Description) -> Work:
    threads = description.settings.serve.concurrency
    if task.takes == "arrays":
        return Work(partial(_tensors, task), _stackable_rows(task, description), threads)
    if task.takes == "image":
        return Work(partial(_images, task), task.batch_size, threads)
    if task.task == "embed":
        return Work(partial(_texts, task), task.batch_size, threads)
    return Work(_calls, 1, task.batch_size if task.task == "generate" else threads)


def rows_of(tensors: Tensors) -> int:
    """The length of the first axis, or 0 if the tensors have none in common."""
    lengths = {len(array) if array.ndim else 0 for array in tensors.values()}
    return lengths.pop() if len(lengths) == 1 else 0


def _stackable_rows(task: Any, description: Description) -> int:
    """A free first axis does not show that rows are independent, so the deployment must ask for batches."""
    asked = description.settings.batch_size or 1
    fixed = [info for info in (*task.inputs, *task.outputs) if info.shape is not None and info.shape[:1] != (-1,)]
    if asked > 1 and fixed:
        logger.warning("%s is served without batches: the first axis of %s is not dynamic", description.name, fixed[0])
        return 1
    return min([asked, *(shapes.max[0] for shapes in description.settings.shapes.values() if shapes.max)]) or 1


def _tensors(task: Any, requests: list[Tensors]) -> list[Tensors]:
    groups = defaultdict(list)
    for index, tensors in enumerate(requests):
        layout = frozenset((name, array.dtype, array.shape[1:]) for name, array in tensors.items())
        groups[layout if rows_of(tensors) else index].append(index)
    answers: dict[int, Tensors] = {}
    for members in groups.values():
        answers.update(zip(members, _stacked(task, [requests[index] for index in members]), strict=True))
    return [answers[index] for index in range(len(requests))]


def _stacked(task: Any, requests: list[Tensors]) -> list[Tensors]:
    if len(requests) > 1:
        ends = list(itertools.accumulate(map(rows_of, requests)))
        outputs = task.predict({name: np.concatenate([one[name] for one in requests]) for name in requests[0]})
        if rows_of(outputs) == ends[-1]:
            spans = itertools.pairwise([0, *ends])
            return [{name: array[start:end] for name, array in outputs.items()} for start, end in spans]
    return [task.predict(one) for one in requests]


def _images(task: Any, requests: list[bytes]) -> list[Any]:
    results = task.batch_predict(requests, errors="return")
    return [result.__cause__ or result if isinstance(result, Exception) else result.to_dict() for result in results]


def _texts(task: Any, requests: list[list[str]]) -> list[tuple[list[Array], int] | Exception]:
    """For each request, its vectors and its count of tokens."""
    results = iter(task.batch_predict([text for texts in requests for text in texts], errors="return"))
    answers: list[tuple[list[Array], int] | Exception] = []
    for texts in requests:
        vectors = list(itertools.islice(results, len(texts)))
        failed = next((index for index, vector in enumerate(vectors) if isinstance(vector, Exception)), None)
        if failed is None:
            answers.append((vectors, sum(map(task.count_tokens, texts))))
        else:
            cause = vectors[failed].__cause__ or vectors[failed]
            answers.append(InputError(f"input[{failed}]: {cause}") if isinstance(cause, InputError) else cause)
    return answers


def _calls(requests: list[Callable[[], Any]]) -> Sequence[Any]:
    return [call() for call in requests]
