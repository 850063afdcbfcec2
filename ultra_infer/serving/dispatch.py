"""Sending a batch to a worker, so that a crash or a hang fails only the request that caused it.

Nothing tells which of several requests that was. So each of them runs again with the next worker to itself, and the
one that kills a worker alone gets the error.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ultra_infer.base.processes.cancellation import Cancellation
from ultra_infer.base.processes.parent import ChildEndedError
from ultra_infer.serving.errors import RequestError, as_request_error
from ultra_infer.serving.request_ids import logging_for
from ultra_infer.serving.supervisor import WorkerSupervisor

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class QueuedRequest:
    """A request on its way to a worker."""

    id: str
    work: Any
    """What the worker is sent."""
    on_event: Callable[[Any], object] | None = None
    cancellation: Cancellation = field(default_factory=Cancellation)
    has_begun_to_answer: bool = False

    def pass_on(self, event: Any) -> None:
        """Hand an event of the worker to the request's handler."""
        self.has_begun_to_answer = True
        if self.on_event:
            self.on_event(event)


def run_surviving_crashes(
    name: str, worker: WorkerSupervisor, batch: Sequence[QueuedRequest], is_retry: bool = False
) -> list[Any]:
    """Return each request's answer or error. `name` is the model's."""
    ids = [request.id for request in batch]
    works = [request.work for request in batch]
    try:
        if len(batch) > 1:
            return worker.run(ids, works)
        return worker.run(ids, works, batch[0].pass_on, batch[0].cancellation, alone=is_retry)
    except ChildEndedError as error:
        ending = error.with_traceback(None)
    except Exception as error:
        with logging_for(*ids):
            return [copy.copy(as_request_error(error)) for _ in batch]

    was_alone = is_retry or (len(batch) == 1 and ending.calls_lost == 1)
    answers = []
    for request in batch:
        if was_alone or request.has_begun_to_answer or request.cancellation.event.is_set():
            answers.append(_error_for(request, name, ending))
        else:
            answers += run_surviving_crashes(name, worker, [request], is_retry=True)
    return answers


def _error_for(request: QueuedRequest, name: str, ending: ChildEndedError) -> RequestError:
    message = f"the worker process of {name} {ending} during this request"
    if ending.timed_out:
        message += ", which is the limit serve.timeout_s"
    with logging_for(request.id):
        logger.error("%s", message)
    return RequestError(500, message, "worker_timed_out" if ending.timed_out else "worker_crashed")
