"""The main loop of a child process. Its first call makes an object, and each later call runs one of its methods."""

import contextlib
import ctypes
import logging
import os
import queue
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import UltraInferError
from ultra_infer.base.processes.cancellation import Cancellation
from ultra_infer.base.processes.channel import Channel, Envelope, MessageKind, ProgressReport
from ultra_infer.base.progress import Advance, listening

EXIT_SECONDS = 5
"""How long a child may take to end once its parent has closed the channel."""

_SECONDS_BETWEEN_HEARTBEATS = 0.05
_PR_SET_PDEATHSIG = 1
_FIRST_FOR_THE_OOM_KILLER = "1000"

_library_logger = logging.getLogger("ultra_infer")


class RunningCall:
    """A call that this process is working on. `running_call` gives it to the code that it runs."""

    def __init__(self, channel: Channel, number: int) -> None:
        self.cancellation = Cancellation()
        self._channel = channel
        self._number = number
        self._last_heartbeat = time.monotonic()

    def emit(self, event: object) -> None:
        """Send the caller a value before the call ends."""
        self._channel.send(MessageKind.EVENT, self._number, event)

    def heartbeat(self) -> None:
        """Tell the caller that the work is moving on, so that its timeout starts again."""
        now = time.monotonic()
        if now - self._last_heartbeat > _SECONDS_BETWEEN_HEARTBEATS:
            self._last_heartbeat = now
            self._channel.send(MessageKind.HEARTBEAT, self._number)

    @contextlib.contextmanager
    def forward_progress(self, label: str, total: float | None) -> Iterator[Advance]:
        """Report a slow step to the caller. This is a listener for `base.progress`."""

        def report(amount: float | None) -> None:
            self._channel.send(MessageKind.PROGRESS, self._number, ProgressReport(label, total, amount))

        report(0)
        try:
            yield report
        finally:
            report(None)


_running_call: ContextVar[RunningCall] = ContextVar("running_call")


def running_call() -> RunningCall:
    """Return the call that this thread is answering."""
    return _running_call.get()


def answer_parent(incoming: int, outgoing: int, arena_files: list[int], parent_id: int, log_level: int) -> None:
    """Answer the calls that arrive on a file descriptor, until the parent closes it or dies."""
    channel = Channel(os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb"), arena_files)
    for descriptor in arena_files:
        os.close(descriptor)
    _leave_signals_to_parent()
    if sys.platform == "linux":
        _die_with_parent(parent_id)
        with contextlib.suppress(OSError):  # When memory runs out, the kernel should end a child and not the parent.
            Path("/proc/self/oom_score_adj").write_text(_FIRST_FOR_THE_OOM_KILLER)

    _library_logger.setLevel(log_level)
    _library_logger.addHandler(_ForwardingHandler(channel))
    _library_logger.propagate = False
    warnings.showwarning = _log_warning
    _CallRunner(channel).run()


class _CallRunner:
    """Runs each call in a thread that is idle. Calls that never overlap all run in the main thread."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._target: Any = None
        self._calls: dict[int, RunningCall] = {}
        self._waiting: queue.SimpleQueue[Envelope | None] = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(1)
        self._thread_count = 1

    def run(self) -> None:
        threading.Thread(target=self._receive, name="receive", daemon=True).start()
        self._answer_calls()
        if self._target is not None and not self._calls:
            self._target.close()

    def _receive(self) -> None:
        try:
            while True:
                self._dispatch(self._channel.receive())
        except EOFError:
            for _ in range(self._thread_count):
                self._waiting.put(None)
            time.sleep(EXIT_SECONDS)
        except Exception:  # Memory has run out, and the rest of the message would be taken for the next one.
            traceback.print_exc()
        os._exit(1)

    def _dispatch(self, envelope: Envelope) -> None:
        if envelope.kind == MessageKind.CANCEL:
            if call := self._calls.get(envelope.call_number):
                call.cancellation.cancel()
            return
        self._calls[envelope.call_number] = RunningCall(self._channel, envelope.call_number)
        if not self._idle_threads.acquire(blocking=False):
            self._thread_count += 1
            threading.Thread(target=self._answer_calls, name="call", daemon=True).start()
        self._waiting.put(envelope)

    def _answer_calls(self) -> None:
        while envelope := self._waiting.get():
            self._answer(envelope)
            del envelope  # Its arrays would otherwise stay in memory for as long as the thread is idle.

    def _answer(self, envelope: Envelope) -> None:
        number = envelope.call_number
        kind, value = self._outcome_of(envelope)
        del self._calls[number]
        self._idle_threads.release()  # This comes first, so that the parent's next call needs no new thread.
        try:
            self._channel.send(kind, number, value)
        except Exception as error:  # The value cannot be pickled.
            self._channel.send(MessageKind.ERROR, number, _portable(error))

    def _outcome_of(self, envelope: Envelope) -> tuple[MessageKind, object]:
        call = self._calls[envelope.call_number]
        _running_call.set(call)
        try:
            with listening(call.forward_progress):
                function, arguments = envelope.open()
                if self._target is None:
                    self._target = function(*arguments)
                    return MessageKind.VALUE, None
                return MessageKind.VALUE, function(self._target, *arguments)
        except BaseException as error:
            return MessageKind.ERROR, _portable(error)


def _portable(error: BaseException) -> BaseException:
    """Return an exception that the parent can unpickle without importing a user's code or an engine."""
    if isinstance(error, UltraInferError):
        our_class = next(cls for cls in type(error).__mro__ if cls.__module__.startswith("ultra_infer."))
        return error if our_class is type(error) else our_class(str(error))
    if isinstance(error, OSError) and type(error).__module__ == "builtins":
        return error
    substitute = RuntimeError(f"{type(error).__name__}: {error}")
    substitute.add_note("".join(traceback.format_exception(error)))
    return substitute


class _ForwardingHandler(logging.Handler):
    """Sends each log record to the parent, whose handlers show it."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"name": record.name, "levelno": record.levelno, "levelname": record.levelname}
        exception_text = logging.Formatter().formatException(record.exc_info) if record.exc_info else None
        self._channel.send(MessageKind.LOG, 0, fields | {"msg": record.getMessage(), "exc_text": exception_text})


def _log_warning(message: Warning | str, *location: object, **details: object) -> None:
    _library_logger.warning("%s", message)


def _leave_signals_to_parent() -> None:
    """Ignore the signals that a service manager sends to all processes. The parent has requests to finish first."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, a handler is not passed on to other programs.


def _die_with_parent(parent_id: int) -> None:
    """Have Linux kill this process when its parent dies, even if an engine hangs with the interpreter's lock held."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent_id:
        os._exit(1)
