"""Who may enter a backend: not after `close` or `fork`, and one at a time unless it is thread-safe."""

import ctypes
import os
import threading
import time
import weakref
from types import TracebackType
from typing import Protocol, TypeVar

from ultra_infer.base.errors import InferenceError, UltraInferError
from ultra_infer.contract.backend import Backend

_FORKED = (
    "this runtime was loaded before the process forked, and an engine's threads do not survive that. "
    "Load it in the child, and start the child with multiprocessing's 'spawn' method."
)


class Closeable(Protocol):
    def close(self) -> None: ...


Resource = TypeVar("Resource", bound=Closeable)


class Gate:
    """Owns a backend. Every call into it goes inside `with gate:`, which also words the engine's errors."""

    def __init__(self, name: str, backend: Backend) -> None:
        self._name = name
        self._backend: Backend | None = backend
        self._lock = None if backend.thread_safe else threading.RLock()
        self._inside: list[None] = []  # append and pop are atomic, and cheaper than a lock around a count.
        self._shut: str | None = None
        self._resources: weakref.WeakSet[Closeable] = weakref.WeakSet()
        self._finalizer = weakref.finalize(self, _release, backend, self._resources)
        _gates.add(self)

    def own(self, resource: Resource) -> Resource:
        """Closes a buffer or a state before the backend, if it is still around then."""
        self._resources.add(resource)
        return resource

    @property
    def is_open(self) -> bool:
        return self._shut is None

    def __enter__(self) -> Backend:
        self._inside.append(None)
        try:
            if self._shut or self._backend is None:
                raise InferenceError(self._shut)
            if self._lock:
                self._lock.acquire()
        except BaseException:
            self._inside.pop()
            raise
        return self._backend

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._lock:
            self._lock.release()
        self._inside.pop()
        if isinstance(error, Exception) and not isinstance(error, UltraInferError | Warning | MemoryError):
            raise InferenceError(f"{self._name} failed: {str(error).strip() or repr(error)}") from error

    def close(self) -> None:
        """Lets the calls that are under way finish first."""
        if self._shut:
            return
        self._shut = "this runtime is closed"
        while self._inside:
            time.sleep(0.001)
        self._backend = None
        try:
            self._finalizer()
        except Exception as error:
            raise InferenceError(f"{self._name} failed while closing: {error}") from error

    def _abandon(self) -> None:
        """An engine's destructor waits for threads that a forked child lacks, so it must never run."""
        if self._finalizer.detach():
            self._shut = _FORKED
            for kept in (self._backend, *self._resources):
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))


def _release(backend: Backend, resources: "weakref.WeakSet[Closeable]") -> None:
    try:
        for resource in list(resources):
            resource.close()
    finally:
        backend.close()


def _abandon_all() -> None:
    for gate in list(_gates):
        gate._abandon()


_gates: weakref.WeakSet[Gate] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all)
