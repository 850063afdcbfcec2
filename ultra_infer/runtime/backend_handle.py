"""The owner of a running backend, through which every call into it goes.

It lets no call in after `close` or a `fork`, and only one at a time unless the backend is thread-safe.
"""

import ctypes
import os
import re
import threading
import time
import weakref
from types import TracebackType
from typing import Protocol, TypeVar

from ultra_infer.base.errors import InferenceError, RejectedInputError, UltraInferError
from ultra_infer.contract.backend import Backend

UNWRAPPED_ERRORS = (UltraInferError, Warning, MemoryError)
"""The exceptions that reach the caller as they are. Any other is an engine's own, and is wrapped in one of ours."""

_CLOSED = "this runtime is closed"
_FORKED = (
    "this runtime was loaded before the process forked, and an engine's threads do not survive that. "
    "Load it in the child, and start the child with multiprocessing's 'spawn' method."
)
_POLL_SECONDS = 0.001


class Closeable(Protocol):
    """A buffer, a state or anything else that holds an engine's memory."""

    def close(self) -> None:
        """Free the memory."""


Resource = TypeVar("Resource", bound=Closeable)


class BackendHandle:
    """Owns a backend, and closes it on `close` or when the handle is garbage-collected.

        with handle as backend:
            outputs = backend.infer(inputs)

    An engine's own exception leaves the block as an InferenceError that names the backend.
    """

    def __init__(self, name: str, backend: Backend) -> None:
        self._name = name
        self._backend: Backend | None = backend
        self._input_errors = backend.input_errors
        self._lock = None if backend.thread_safe else threading.RLock()
        # One item for each call under way. append and pop are atomic, and cheaper than a lock around a count.
        self._active_calls: list[None] = []
        self._closed_reason: str | None = None
        self._resources: weakref.WeakSet[Closeable] = weakref.WeakSet()
        self._finalizer = weakref.finalize(self, _release, backend, self._resources)
        _live_handles.add(self)

    @property
    def is_open(self) -> bool:
        """Whether calls are still let in."""
        return self._closed_reason is None

    def track(self, resource: Resource) -> Resource:
        """Have a buffer or a state closed just before the backend, if it is still alive then. Return it."""
        self._resources.add(resource)
        return resource

    def __enter__(self) -> Backend:
        # The call is counted before the check, so `close` either waits for it or is seen by it.
        self._active_calls.append(None)
        try:
            if self._closed_reason or self._backend is None:
                raise InferenceError(self._closed_reason)
            if self._lock:
                self._lock.acquire()
        except BaseException:
            self._active_calls.pop()
            raise
        return self._backend

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._lock:
            self._lock.release()
        self._active_calls.pop()
        if isinstance(error, Exception) and not isinstance(error, UNWRAPPED_ERRORS):
            blames_input = any(re.search(pattern, str(error)) for pattern in self._input_errors)
            error_class = RejectedInputError if blames_input else InferenceError
            raise error_class(f"{self._name} failed: {message_of(error)}") from error

    def close(self) -> None:
        """Wait for the calls that are under way, then close the backend. A second call does nothing."""
        if self._closed_reason:
            return
        self._closed_reason = _CLOSED
        while self._active_calls:
            time.sleep(_POLL_SECONDS)
        self._backend = None
        try:
            self._finalizer()
        except Exception as error:
            raise InferenceError(f"{self._name} failed while closing: {error}") from error

    def abandon_after_fork(self) -> None:
        """In a forked child, refuse further calls and leak the backend on purpose.

        An engine's destructor waits for threads that the child lacks, so it must never run, not even at exit.
        """
        was_alive = self._finalizer.detach() is not None
        if was_alive:
            self._closed_reason = _FORKED
            for leaked in (self._backend, *self._resources):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))


def message_of(error: BaseException) -> str:
    """Return an exception's message, or its repr if it has none."""
    return str(error).strip() or repr(error)


def _release(backend: Backend, resources: "weakref.WeakSet[Closeable]") -> None:
    """Close the resources and then their backend. This is no method, since a finalizer must not hold its object."""
    try:
        for resource in list(resources):
            resource.close()
    finally:
        backend.close()


def _abandon_all_after_fork() -> None:
    for handle in list(_live_handles):
        handle.abandon_after_fork()


_live_handles: weakref.WeakSet[BackendHandle] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all_after_fork)
