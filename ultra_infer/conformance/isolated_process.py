"""This module runs functions in a child process, so that an engine's crash or hang costs only one case.

The parent pickles `(function, arguments)` to the child's standard input, and the child pickles `(value, error)` back.
It does not use `multiprocessing`: a fork inherits engines that then hang, and a spawn runs the caller's script again.
"""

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

CASE_TIMEOUTS = {"cpu": 60.0, "gpu": 600.0, "npu": 600.0}
"""The seconds that one case may take, by the kind of device. An accelerator's compiler is slow."""

_CHILD_SCRIPT = f"""
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from {__name__} import answer_calls
answer_calls()
"""
"""The child takes the parent's `sys.path` first, so that it can import whatever the parent can."""

_STDOUT, _STDERR = 1, 2


class CrashError(Exception):
    """A call ended its process, or ran out of time."""


class IsolatedProcess:
    """A child process that runs calls one by one. It starts at the first call, and again after a crash.

    `timeout` is the limit of each call, in seconds. Only one thread at a time may use an instance.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Run the function in the child, and return its value or raise its exception.

        `function` must be defined at the top level of a module. `CrashError` means that no answer came.
        """
        request = pickle.dumps((function, arguments))
        if self._process is None:
            self._process = _start_child()
            request = pickle.dumps(sys.path) + request
        process = self._process
        assert process.stdin and process.stdout
        timed_out = threading.Event()

        def kill_on_timeout() -> None:
            timed_out.set()
            process.kill()

        timer = threading.Timer(self._timeout, kill_on_timeout)
        timer.start()
        value: Value
        try:
            process.stdin.write(request)
            process.stdin.flush()
            value, error = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            exit_code = process.wait()
            self.close()
            if timed_out.is_set():
                raise CrashError(f"no answer within {self._timeout:g} seconds") from None
            raise CrashError(f"the process died: {_describe_exit(exit_code)}") from None
        finally:
            timer.cancel()
        if error:
            raise error
        return value

    def close(self) -> None:
        """End the child. The next call starts another."""
        process = self._process
        self._process = None
        if process:
            with contextlib.suppress(OSError), process:  # Leaving the block closes the pipes, and waits.
                process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _start_child() -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-c", _CHILD_SCRIPT]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def _describe_exit(exit_code: int) -> str | None:
    """A negative code is the number of the signal that ended the process."""
    return signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"


def answer_calls() -> None:
    """Run each call that arrives on standard input, until that closes. This is the child's main loop."""
    answers = os.fdopen(os.dup(_STDOUT), "wb")
    os.dup2(_STDERR, _STDOUT)  # Engines print, and that must not get among the answers.
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        answer: tuple[object, Exception | None]
        try:
            answer = (function(*arguments), None)
        except Exception as error:
            answer = (None, error)
        answers.write(pickle.dumps(answer))
        answers.flush()
