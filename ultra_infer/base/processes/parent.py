"""The parent's handle on a child process: starting it, calling it, and noticing that it has crashed or hangs."""

import contextlib
import itertools
import json
import logging
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ultra_infer.base.errors import InferenceError, ModelError
from ultra_infer.base.processes import bootstrap
from ultra_infer.base.processes.cancellation import Cancellation
from ultra_infer.base.processes.channel import Channel, Envelope, MessageKind, ProgressReport
from ultra_infer.base.processes.child import EXIT_SECONDS
from ultra_infer.base.processes.shared_arena import arena_files
from ultra_infer.base.progress import Advance, progress

Value = TypeVar("Value")

_SECONDS_BETWEEN_CHECKS = 0.1
_PIPE_BYTES = 2**20


class ChildEndedError(InferenceError):
    """The child process ended before it had answered. The message says how, as in 'crashed (Segmentation fault)'."""

    def __init__(self, message: str, timed_out: bool = False, calls_lost: int = 0) -> None:
        super().__init__(message)
        self.timed_out = timed_out
        self.calls_lost = calls_lost
        """How many calls the child was working on. It is 0 for a call that came too late to reach it."""


@dataclass
class _OpenCall:
    """A call that waits for its answer."""

    timeout: float
    last_heard: float = field(default_factory=time.monotonic)
    inbox: "queue.SimpleQueue[Envelope | ChildEndedError | None]" = field(default_factory=queue.SimpleQueue)
    """None in it asks the calling thread to pass a cancellation on."""


class ChildProcess:
    """A process that holds one object, which `create` makes. Several threads may call its methods at once.

    The child's log and progress reports appear in this process. It does not outlive this process, however that ends.
    `label` names the child in the system's list of processes.
    """

    def __init__(self, label: str) -> None:
        self.ending: ChildEndedError | None = None
        """How the child has ended, or None while it runs."""
        self._label = label
        self._lock = threading.Lock()
        self._calls: dict[int, _OpenCall] = {}
        self._call_numbers = itertools.count(1)
        self._pipe_closed = threading.Event()

        started: Future[None] = Future()
        self._owner = threading.Thread(target=self._own_child, args=(started,), name=label, daemon=True)
        self._owner.start()
        started.result()

    @property
    def pid(self) -> int:
        return self._process.pid

    def create(self, factory: Callable[..., object], *arguments: Any, timeout: float = math.inf) -> None:
        """Make the child's object, whose `close` the child calls before it exits. If this fails, the child ends."""
        try:
            self.call(factory, *arguments, timeout=timeout)
        except ChildEndedError as error:
            raise ModelError(f"the {self._label} {error} while it loaded the model") from None
        except Exception:
            self.close()
            raise

    def call(
        self,
        method: Callable[..., Value],
        *arguments: Any,
        timeout: float = math.inf,
        on_event: Callable[[Any], object] | None = None,
        cancellation: Cancellation | None = None,
    ) -> Value:
        """Run a method of the child's object, and return its value or raise its exception.

        The child is killed if nothing is heard of the call for `timeout` seconds. That, or a crash, raises
        `ChildEndedError`. `on_event` gets each value that the method emits.
        """
        number = next(self._call_numbers)
        call = _OpenCall(timeout)
        with self._lock:
            if self.ending:
                raise ChildEndedError(str(self.ending), self.ending.timed_out)
            self._calls[number] = call

        try:
            self._channel.send(MessageKind.CALL, number, (method, arguments))
            if cancellation:
                cancellation.on_cancel(lambda: call.inbox.put(None))
            value: Value = self._await_answer(number, call, on_event)
            return value
        except KeyboardInterrupt:
            self.kill()
            raise
        finally:
            with self._lock:
                del self._calls[number]

    def wait(self) -> ChildEndedError:
        """Wait until the child has ended, and return how it did."""
        self._owner.join()
        assert self.ending is not None
        return self.ending

    def kill(self) -> None:
        """End the child at once."""
        self._process.kill()

    def close(self) -> None:
        """Let the child close its object and exit. One that is busy, or takes too long, is killed."""
        if not self._calls:
            self._channel.stop_sending()
            self._owner.join(EXIT_SECONDS)
        self.kill()
        self.wait()

    def _await_answer(self, number: int, call: _OpenCall, on_event: Callable[[Any], object] | None) -> Any:
        with contextlib.closing(_ShownSteps()) as steps:
            while True:
                message = call.inbox.get()
                if message is None:
                    self._channel.send(MessageKind.CANCEL, number)
                elif isinstance(message, ChildEndedError):
                    raise ChildEndedError(str(message), message.timed_out, message.calls_lost)
                elif message.kind == MessageKind.VALUE:
                    return message.open()
                elif message.kind == MessageKind.ERROR:
                    raise message.open()
                elif message.kind == MessageKind.PROGRESS:
                    steps.show(message.open())
                elif message.kind == MessageKind.EVENT and on_event:
                    on_event(message.open())

    def _own_child(self, started: Future[None]) -> None:
        """Start the child and watch it to its end. Linux kills it when the thread that started it ends."""
        try:
            self._start_child()
        except Exception as error:
            started.set_exception(error)
            return
        receiver = threading.Thread(target=self._receive, name=self._label, daemon=True)
        receiver.start()
        started.set_result(None)

        exceeded_timeout = self._watch()
        if exceeded_timeout is None:
            with contextlib.suppress(subprocess.TimeoutExpired):  # A child closes its pipe just before it exits.
                self._process.wait(EXIT_SECONDS)
        _kill_with_descendants(self._process)
        receiver.join(EXIT_SECONDS)
        self._channel.stop_sending()
        self._fail_open_calls(exceeded_timeout)

    def _start_child(self) -> None:
        with arena_files(2) as descriptors:
            self._process = _start_python(self._label, descriptors)
            assert self._process.stdin and self._process.stdout
            # The child's incoming arena is this side's outgoing one, so the two change places.
            self._channel = Channel(self._process.stdout, self._process.stdin, list(reversed(descriptors)))

    def _watch(self) -> float | None:
        """Wait until the child is ending. If a call runs out of time first, return that call's timeout."""
        while not self._pipe_closed.wait(_SECONDS_BETWEEN_CHECKS) and self._process.poll() is None:
            with self._lock:
                for call in self._calls.values():
                    if time.monotonic() - call.last_heard > call.timeout:
                        return call.timeout
        return None

    def _fail_open_calls(self, exceeded_timeout: float | None) -> None:
        if exceeded_timeout is None:
            message = _describe_exit(self._process.returncode)
        else:
            message = f"made no progress for {exceeded_timeout:g} seconds"
        with self._lock:
            self.ending = ChildEndedError(message, exceeded_timeout is not None, len(self._calls))
            for call in self._calls.values():
                call.inbox.put(self.ending)

    def _receive(self) -> None:
        assert self._process.stdout
        with self._process.stdout, contextlib.suppress(EOFError, MemoryError):
            while True:
                self._deliver(self._channel.receive())
        self._pipe_closed.set()

    def _deliver(self, envelope: Envelope) -> None:
        if envelope.kind == MessageKind.LOG:
            record = logging.makeLogRecord(envelope.open())
            logging.getLogger(record.name).handle(record)
        elif call := self._calls.get(envelope.call_number):
            call.last_heard = time.monotonic()
            call.inbox.put(envelope)


class _ShownSteps:
    """The child's slow steps that have begun and not ended, as steps of this process."""

    def __init__(self) -> None:
        self._steps: dict[str, tuple[contextlib.ExitStack, Advance]] = {}

    def show(self, report: ProgressReport) -> None:
        if report.label not in self._steps:
            stack = contextlib.ExitStack()
            self._steps[report.label] = stack, stack.enter_context(progress(report.label, report.total))
        stack, advance = self._steps[report.label]
        if report.amount is None:
            del self._steps[report.label]
            stack.close()
        else:
            advance(report.amount)

    def close(self) -> None:
        for stack, _ in self._steps.values():
            stack.close()


def _start_python(label: str, arena_descriptors: list[int]) -> "subprocess.Popen[bytes]":
    """Start a child in a session of its own, which keeps a terminal's Ctrl-C from it and groups its own children."""
    log_level = logging.getLogger("ultra_infer").getEffectiveLevel()
    settings = json.dumps([list(map(str, sys.path)), arena_descriptors, os.getpid(), log_level])
    process = subprocess.Popen(
        [sys.executable, "-P", bootstrap.__file__, label],
        env=os.environ | {bootstrap.SETTINGS_VARIABLE: settings},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=arena_descriptors,
        start_new_session=True,
    )
    if sys.platform == "linux":
        import fcntl

        for pipe in (process.stdin, process.stdout):
            assert pipe
            with contextlib.suppress(OSError):  # A user may have only so many large pipes, and small ones work too.
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return process


def _kill_with_descendants(process: "subprocess.Popen[bytes]") -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def _describe_exit(exit_code: int) -> str:
    """Return what became of a process. A negative code is the number of the signal that ended it."""
    if exit_code >= 0:
        return f"exited with the status {exit_code}"
    if -exit_code == signal.SIGKILL:
        return "was killed (perhaps for lack of memory)"
    return f"crashed ({signal.strsignal(-exit_code)})"
