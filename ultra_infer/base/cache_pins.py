"""Keeping the cache entries of an open model from being evicted, by this process or by any other.

A pin is a shared lock on an entry's manifest, so the system drops it when its process dies. Windows has no such locks.
"""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from ultra_infer.base.cache_folder import MANIFEST

if sys.platform != "win32":
    import fcntl


class CachePins:
    """The entries that were looked up or built within `collecting`. They stay for as long as this object lives."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        weakref.finalize(self, _close_all, self._descriptors)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Pin each entry whose folder the block asks the cache for."""
        token = _collector.set(self._descriptors)
        try:
            yield
        finally:
            _collector.reset(token)


_collector: ContextVar[list[int] | None] = ContextVar("cache_pins", default=None)


def pin(folder: Path) -> None:
    """Pin an entry, if it exists and the caller is within `CachePins.collecting`."""
    descriptors = _collector.get()
    if descriptors is not None and sys.platform != "win32":
        with contextlib.suppress(OSError):
            descriptors.append(os.open(folder / MANIFEST, os.O_RDONLY))
            fcntl.flock(descriptors[-1], fcntl.LOCK_SH)


@contextlib.contextmanager
def excluding_pins(folder: Path) -> Iterator[bool]:
    """Yield whether an entry is free of pins. If it is, it gets none until the block ends."""
    with contextlib.ExitStack() as stack:
        is_free = True
        try:
            if sys.platform != "win32":
                manifest = stack.enter_context((folder / MANIFEST).open("rb"))
                fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Any other error means that the entry is gone, or that its disk has no locks.
            is_free = not isinstance(error, BlockingIOError)
        yield is_free


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
