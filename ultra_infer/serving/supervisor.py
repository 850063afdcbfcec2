"""Keeping one model's worker process alive, and running batches on it."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psutil

from ultra_infer.base.errors import ModelError
from ultra_infer.base.processes.cancellation import Cancellation
from ultra_infer.base.processes.parent import ChildProcess
from ultra_infer.deploy.description import Description
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.metrics import ServerMetrics
from ultra_infer.serving.worker.facts import EngineStatus, TaskFacts
from ultra_infer.serving.worker.host import ModelHost

logger = logging.getLogger(__name__)

_BACKOFF_SECONDS = (0, 0.5, 1, 2, 4, 8, 15, 30)
"""The pause before each restart in a row. The last one repeats."""
_LEAST_SECONDS_TO_AWAIT_RESTART = 60
"""A request waits this long for a new worker, even if the timeout is shorter. Loading takes longer than running."""
_LEAST_SECONDS_FOR_A_LOAD = 600
"""A reload or a restart that hangs would block all later ones, so it is given up after this long without progress."""
_STEADY_SECONDS = 60
"""A worker that lives this long resets the backoff, as does one that answers a request."""


class WorkerSupervisor:
    """Starts a worker for a deployment, and starts another whenever it dies."""

    facts: TaskFacts
    status: EngineStatus

    def __init__(self, description: Description, metrics: ServerMetrics) -> None:
        self._description = description
        self._name = description.name
        self._timeout = description.settings.serve.timeout_s
        self._metrics = metrics

        self._changed = threading.Condition()
        self._process: ChildProcess | None = None
        """The newest worker, which may still be loading or be dead."""
        self._ready_process: ChildProcess | None = None
        self._restarts_in_a_row = 0
        self._is_closed = False
        self.restart_error: str | None = None
        """Why the last attempt to restart has failed, until one succeeds."""

        self._running_calls = 0
        self._waiting_to_run_alone = 0

    @property
    def is_ready(self) -> bool:
        """Whether a worker is loaded, warm and alive."""
        process = self._ready_process
        return process is not None and process.ending is None

    @property
    def memory_bytes(self) -> int:
        """The resident memory of the worker, or 0 without one."""
        process = self._process
        if process and process.ending is None:
            with contextlib.suppress(psutil.Error):
                return int(psutil.Process(process.pid).memory_info().rss)
        return 0

    def start(self, has_deadline: bool) -> None:
        """Load the model in a first worker, or raise what kept it from loading."""
        process = self._start_worker(has_deadline)
        threading.Thread(target=self._restart_until_closed, args=(process,), name=self._name, daemon=True).start()

    def run(
        self,
        request_ids: Sequence[str],
        requests: list[Any],
        on_event: Callable[[Any], object] | None = None,
        cancellation: Cancellation | None = None,
        alone: bool = False,
    ) -> list[Any]:
        """Return each request's answer or error. With `alone`, the worker runs nothing else meanwhile.

        This waits for a worker that is restarting. If the worker dies on the way, it raises `ChildEndedError`.
        """
        with self._turn(alone):
            process = self._await_worker()
            answers, self.status = process.call(
                ModelHost.run,
                request_ids,
                requests,
                timeout=self._timeout,
                on_event=on_event,
                cancellation=cancellation,
            )
        self._restarts_in_a_row = 0
        return answers

    def close(self) -> None:
        """End the worker for good. One that is loading or running is killed."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._process:
            self._process.close()

    @contextlib.contextmanager
    def _turn(self, alone: bool) -> Iterator[None]:
        """Wait until a call may run. One that is to run alone goes first, once those that are running have ended."""
        with self._changed:
            if alone:
                self._waiting_to_run_alone += 1
                self._changed.wait_for(lambda: self._running_calls == 0)
            else:
                self._changed.wait_for(lambda: self._waiting_to_run_alone == 0)
            self._running_calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._running_calls -= 1
                if alone:
                    self._waiting_to_run_alone -= 1
                self._changed.notify_all()

    def _await_worker(self) -> ChildProcess:
        """Return the worker once it is ready. Raise a 503 if it does not come back."""
        patience = max(self._timeout, _LEAST_SECONDS_TO_AWAIT_RESTART)
        with self._changed:
            self._changed.wait_for(lambda: self.is_ready or self.restart_error or self._is_closed, patience)
            if not self.is_ready:
                raise restarting_error(self._name)
            assert self._ready_process
            return self._ready_process

    def _start_worker(self, has_deadline: bool) -> ChildProcess:
        with self._changed:
            if self._is_closed:
                raise ModelError("the server is stopping")
            process = self._process = ChildProcess(f"ultra-infer worker for {self._name}")
        timeout = max(self._timeout, _LEAST_SECONDS_FOR_A_LOAD) if has_deadline else math.inf
        process.create(ModelHost, self._description, timeout=timeout)
        try:
            self.facts, self.status = process.call(ModelHost.describe)
        except Exception:
            process.close()
            raise

        with self._changed:
            self._ready_process = process
            self.restart_error = None
            self._changed.notify_all()
        return process

    def _restart_until_closed(self, process: ChildProcess | None) -> None:
        while process:
            ready_since = time.monotonic()
            ending = process.wait()
            if self._is_closed:
                return
            logger.warning("the worker process of %s %s, and is being restarted", self._name, ending)
            self._metrics.worker_restarts.labels(self._name, "timeout" if ending.timed_out else "crash").inc()
            if time.monotonic() - ready_since > _STEADY_SECONDS:
                self._restarts_in_a_row = 0
            process = self._restart_with_backoff()

    def _restart_with_backoff(self) -> ChildProcess | None:
        """Try until a worker has loaded the model, and return it. Return None if the model is closed meanwhile."""
        while True:
            pause = _BACKOFF_SECONDS[min(self._restarts_in_a_row, len(_BACKOFF_SECONDS) - 1)]
            self._restarts_in_a_row += 1
            with self._changed:
                if self._changed.wait_for(lambda: self._is_closed, pause):
                    return None
            try:
                process = self._start_worker(has_deadline=True)
            except Exception as error:
                self._note_failed_restart(error)
            else:
                logger.warning("%s is ready again", self._name)
                return process

    def _note_failed_restart(self, error: Exception) -> None:
        with self._changed:
            if self._is_closed:
                return
            self.restart_error = first_line_of(error)
            self._changed.notify_all()
        logger.warning("%s could not be restarted, and will be tried again: %s", self._name, error)


def restarting_error(name: str) -> RequestError:
    """Return the 503 for a model whose worker has died, and has not come back."""
    return RequestError(503, f"{name} is being restarted. Try again.", "model_restarting")


def first_line_of(error: Exception) -> str:
    """Return an error's message without the traceback that may follow it."""
    return str(error).partition("\n")[0] or type(error).__name__
