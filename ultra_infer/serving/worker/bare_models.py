"""Running requests to a bare model, stacked along their first axis where that is allowed."""

import logging
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np

from ultra_infer.base.errors import RejectedInputError
from ultra_infer.deploy.description import Description
from ultra_infer.serving.errors import RequestError
from ultra_infer.tasks.batching import Tensors, row_count, row_layout, run_stacked
from ultra_infer.tasks.task import Task

logger = logging.getLogger(__name__)


def stackable_rows(task: Any, description: Description) -> int:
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


def run_tensors(task: Task[Any, Any], requests: list[Tensors]) -> list[Tensors]:
    """Return each request's outputs. Requests whose tensors have one layout are stacked into one run."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, tensors in enumerate(requests):
        groups[row_layout(tensors) if row_count(tensors) else index].append(index)

    def predict(inputs: Tensors) -> Tensors:
        try:
            return {name: np.asarray(array) for name, array in task.predict(inputs).items()}
        except RejectedInputError as error:  # These inputs are the client's own, unlike those that a task prepares.
            raise RequestError(400, str(error)) from None

    answers: dict[int, Tensors] = {}
    for indexes in groups.values():
        feeds = [requests[index] for index in indexes]
        outputs = run_stacked(predict, feeds) if len(feeds) > 1 else None
        if outputs is None:
            outputs = [predict(feed) for feed in feeds]
        answers.update(zip(indexes, outputs, strict=True))
    return [answers[index] for index in range(len(requests))]
