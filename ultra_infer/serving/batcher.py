"""A bounded queue in front of a model, whose threads take requests off it in batches."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ultra_infer.deploy.serve_settings import ServeSettings
from ultra_infer.serving.metrics import Metrics
from ultra_infer.serving.replies import Refusal

_LONE_REQUESTS = 4
"""After this many in a row have met no other, waiting only slows the one client down."""


@dataclass(frozen=True)
class Work:
    """How a model's requests are run."""

    run: Callable[[list[Any]], Sequence[Any]]
    """For each request, its answer or its error."""
    batch_size: int
    threads: int


@dataclass(frozen=True, eq=False)
class _Job:
    request: Any
    size: int
    answer: asyncio.Future[Any]
    arrived: float


class Batcher:
    def __init__(self, name: str, work: Work, settings: ServeSettings, metrics: Metrics) -> None:
        self._name, self._work, self._settings = name, work, settings
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._items, self._lone, self._closed = 0, 0, False
        self._sizes, self._waits = metrics.batch_size.labels(name), metrics.queue_seconds.labels(name)
        self._running = metrics.running.labels(name)
        metrics.waiting.labels(name).set_function(lambda: len(self._jobs))
        self._threads = [threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(work.threads)]
        for thread in self._threads:
            thread.start()

    def check_room(self) -> None:
        if len(self._jobs) >= self._settings.max_queue:
            message = f"{self._name} has {self._settings.max_queue} requests waiting, which is its limit. Try again."
            raise Refusal(429, message, "queue_full")

    def submit(self, request: Any, size: int = 1) -> asyncio.Future[Any]:
        """`size` is how many items it adds to a batch. Cancelling the future gives up its place in the queue."""
        job = _Job(request, size, asyncio.get_running_loop().create_future(), time.monotonic())
        with self._changed:
            self.check_room()
            self._jobs.append(job)
            self._items += size
            if len(self._jobs) == 1 or self._items >= self._work.batch_size:
                self._changed.notify()
        # Not a closure over the job, which would tie its tensors into a cycle.
        job.answer.add_done_callback(self._withdraw)
        return job.answer

    def close(self) -> None:
        """Returns once what was accepted has been run."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def _withdraw(self, answer: asyncio.Future[Any]) -> None:
        if answer.cancelled():
            with self._changed:
                if job := next((job for job in self._jobs if job.answer is answer), None):
                    self._jobs.remove(job)
                    self._items -= job.size

    def _serve(self) -> None:
        while jobs := self._take():
            self._running.inc(len(jobs))
            answers = self._run([job.request for job in jobs])
            self._running.dec(len(jobs))
            self._lone = 0 if len(jobs) > 1 or self._jobs else self._lone + 1
            with contextlib.suppress(RuntimeError):  # The loop is closed, so nobody waits.
                jobs[0].answer.get_loop().call_soon_threadsafe(_deliver, jobs, answers)
            del jobs, answers

    def _take(self) -> list[_Job]:
        with self._changed:
            while (wait := self._time_to_wait()) != 0:
                self._changed.wait(wait)
            jobs, size = list[_Job](), 0
            while self._jobs and (not jobs or size + self._jobs[0].size <= self._work.batch_size):
                jobs.append(self._jobs.popleft())
                size += jobs[-1].size
                self._waits.observe(time.monotonic() - jobs[-1].arrived)
            self._items -= size
            if self._jobs:
                self._changed.notify()
        if jobs:
            self._sizes.observe(size)
        return jobs

    def _time_to_wait(self) -> float | None:
        """None is until something changes."""
        if not self._jobs:
            return 0 if self._closed else None
        if self._closed or self._items >= self._work.batch_size or self._lone >= _LONE_REQUESTS:
            return 0
        return max(0, self._jobs[0].arrived + self._settings.max_wait_ms / 1000 - time.monotonic())

    def _run(self, requests: list[Any]) -> Sequence[Any]:
        try:
            return self._work.run(requests)
        except Exception as error:  # Each is run again alone, so that only the guilty one fails.
            return [error] if len(requests) == 1 else [self._run([request])[0] for request in requests]


def _deliver(jobs: list[_Job], answers: Sequence[Any]) -> None:
    for job, answer in zip(jobs, answers, strict=True):
        if job.answer.done():
            continue
        if isinstance(answer, Exception):
            job.answer.set_exception(answer)
        else:
            job.answer.set_result(answer)
