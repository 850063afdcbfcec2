"""A process that runs calls one by one, and is replaced when one of them kills it or never ends."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar

Value = TypeVar("Value")

SECONDS = {"cpu": 60.0, "gpu": 600.0, "npu": 600.0}
"""The limit of one case, by device. An accelerator's compiler is slow."""

# Not multiprocessing: a fork inherits engines that then hang, and its spawn runs the caller's script again.
_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from {__name__} import serve; serve()"


class CrashError(Exception):
    """The call ended its process, or ran out of time."""


class Worker:
    """For one thread at a time. `seconds` is the limit of each call."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """`function` must be one that a module exports."""
        messages: list[object] = [(function, arguments)]
        if self._process is None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
            )
            messages.insert(0, sys.path)
        process, late = self._process, threading.Event()
        assert process.stdin and process.stdout

        def give_up() -> None:
            late.set()
            process.kill()

        timer = threading.Timer(self._seconds, give_up)
        timer.start()
        try:
            process.stdin.write(b"".join(map(pickle.dumps, messages)))
            process.stdin.flush()
            value: Value
            value, error = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            code = process.wait()
            self.close()
            ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise CrashError(
                f"no answer within {self._seconds:g} seconds" if late.is_set() else f"the process died: {ending}"
            ) from None
        finally:
            timer.cancel()
        if error:
            raise error
        return value

    def close(self) -> None:
        """Ends the process. The next call starts another."""
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Engines print, and that must not get among the answers.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        answer: tuple[object, Exception | None]
        try:
            answer = function(*arguments), None
        except Exception as error:
            answer = None, error
        answers.write(pickle.dumps(answer))
        answers.flush()
