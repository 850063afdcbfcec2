"""Dynamic batching: a bounded queue in front of a model, whose threads take requests off it in batches.

Handlers submit requests from the event loop, and get each answer back there through a future.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ultra_infer.base.processes.cancellation import Cancellation
from ultra_infer.deploy.serve_settings import ServeSettings
from ultra_infer.serving.dispatch import QueuedRequest, run_surviving_crashes
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.metrics import ServerMetrics
from ultra_infer.serving.request_ids import current_request_id
from ultra_infer.serving.statistics import FinishedRequest
from ultra_infer.serving.supervisor import WorkerSupervisor

_MAX_LONE_REQUESTS = 4
"""After this many requests in a row have run alone, there seems to be one client, and waiting only slows it down."""


@dataclass(frozen=True, eq=False)
class _Job:
    """A request in the queue."""

    request: QueuedRequest
    item_count: int
    answer: asyncio.Future[Any]
    arrival_time: float


class RequestBatcher:
    """One model's queue of requests, and the threads that send them to its worker. The threads start at once."""

    def __init__(self, name: str, worker: WorkerSupervisor, settings: ServeSettings, metrics: ServerMetrics) -> None:
        self._name = name
        self._worker = worker
        self._batch_size = worker.facts.batch_size
        self._settings = settings

        self._queue_changed = threading.Condition()
        self._queue: deque[_Job] = deque()
        self._queued_items = 0
        self._lone_requests = 0
        self._closed = False

        self._statistics = metrics.statistics[name]
        self._batch_size_metric = metrics.batch_size.labels(name)
        self._queue_seconds_metric = metrics.queue_seconds.labels(name)
        self._running_metric = metrics.requests_running.labels(name)
        self._waiting_metric = metrics.requests_waiting.labels(name)

        for _ in range(worker.facts.threads):
            threading.Thread(target=self._run_until_closed, name=name, daemon=True).start()

    def check_room(self) -> None:
        """Raise a 429 if the queue is full."""
        if len(self._queue) >= self._settings.max_queue:
            message = f"{self._name} has {self._settings.max_queue} requests waiting, which is its limit. Try again."
            raise RequestError(429, message, "queue_full")

    def submit(
        self, work: Any, item_count: int = 1, on_event: Callable[[Any], object] | None = None
    ) -> asyncio.Future[Any]:
        """Queue work that adds `item_count` items to a batch, and return the future of its answer.

        Cancelling the future gives up the place in the queue, or tells the worker. Another thread calls `on_event`.
        """
        request = QueuedRequest(current_request_id(), work, on_event)
        job = _Job(request, item_count, asyncio.get_running_loop().create_future(), time.monotonic())
        with self._queue_changed:
            self.check_room()
            self._queue.append(job)
            self._queued_items += item_count
            self._waiting_metric.inc()
            # A thread has news only if a batch's waiting time starts now, or if the batch is full.
            if len(self._queue) == 1 or self._queued_items >= self._batch_size:
                self._queue_changed.notify()

        # A closure over the job would tie its tensors into a reference cycle.
        job.answer.add_done_callback(partial(self._withdraw_if_cancelled, request.cancellation))
        return job.answer

    def close(self) -> None:
        """Let the threads end, once they have run the requests that are still queued."""
        with self._queue_changed:
            self._closed = True
            self._queue_changed.notify_all()

    def _withdraw_if_cancelled(self, cancellation: Cancellation, answer: asyncio.Future[Any]) -> None:
        if not answer.cancelled():
            return
        cancellation.cancel()
        with self._queue_changed:
            for job in self._queue:
                if job.answer is answer:
                    self._queue.remove(job)
                    self._queued_items -= job.item_count
                    self._waiting_metric.dec()
                    return

    def _run_until_closed(self) -> None:
        while True:
            jobs = self._wait_for_batch()
            if not jobs:
                return
            self._run_batch(jobs)
            del jobs  # Their tensors would otherwise stay in memory for as long as the thread is idle.

    def _wait_for_batch(self) -> list[_Job]:
        """Return the next batch once it is due. It is empty only when the queue is closed and drained."""
        with self._queue_changed:
            timeout = self._seconds_until_due()
            while timeout != 0:
                self._queue_changed.wait(timeout)
                timeout = self._seconds_until_due()

            jobs: list[_Job] = []
            item_count = 0
            while self._queue:
                job = self._queue[0]
                if jobs and item_count + job.item_count > self._batch_size:
                    break
                jobs.append(self._queue.popleft())
                item_count += job.item_count
            self._queued_items -= item_count
            self._waiting_metric.dec(len(jobs))

            if self._queue:  # Another thread may take what is left.
                self._queue_changed.notify()
        return jobs

    def _seconds_until_due(self) -> float | None:
        """Return how long to wait before taking a batch. None means until the queue changes."""
        if self._closed:
            return 0
        if not self._queue:
            return None
        if self._queued_items >= self._batch_size or self._lone_requests >= _MAX_LONE_REQUESTS:
            return 0
        deadline = self._queue[0].arrival_time + self._settings.max_wait_ms / 1000
        return max(0, deadline - time.monotonic())

    def _run_batch(self, jobs: list[_Job]) -> None:
        """Run a batch, and hand its answers to the event loop."""
        start = time.monotonic()
        self._batch_size_metric.observe(sum(job.item_count for job in jobs))
        for job in jobs:
            self._queue_seconds_metric.observe(start - job.arrival_time)

        self._running_metric.inc(len(jobs))
        answers = run_surviving_crashes(self._name, self._worker, [job.request for job in jobs])
        self._running_metric.dec(len(jobs))

        finished = [
            FinishedRequest(job.item_count, start - job.arrival_time, isinstance(answer, Exception))
            for job, answer in zip(jobs, answers, strict=True)
        ]
        self._statistics.add_batch(finished, time.monotonic() - start)

        if len(jobs) == 1 and not self._queue:
            self._lone_requests += 1
        else:
            self._lone_requests = 0

        with contextlib.suppress(RuntimeError):  # The event loop is closed, so nobody waits for the answers.
            jobs[0].answer.get_loop().call_soon_threadsafe(_resolve_futures, jobs, answers)


def _resolve_futures(jobs: list[_Job], answers: Sequence[Any]) -> None:
    """Give each job's future its answer or its error. This runs in the event loop."""
    for job, answer in zip(jobs, answers, strict=True):
        if job.answer.done():  # It was cancelled while the batch ran.
            continue
        if isinstance(answer, Exception):
            job.answer.set_exception(answer)
        else:
            job.answer.set_result(answer)
