"""Memory that two processes share, in which one of them places large arrays for the other to use where they are.

The writer keeps the list of regions. Each starts with a flag, which the reader clears once it has dropped the array.
"""

import contextlib
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

_CAPACITY_BYTES = 2**28
"""Only the pages that have been used take memory, and the lowest free region is always used first."""
_ALIGNMENT = 64
"""Engines want their tensors aligned to this. A region's flag takes the same room."""
_FREE, _IN_USE = 0, 1


@contextlib.contextmanager
def arena_files(count: int) -> Iterator[list[int]]:
    """Yield the descriptors of files for some arenas, or none on a system that lacks files without a name.

    Such a file leaves nothing behind after a crash, and does not count against a container's small /dev/shm.
    """
    descriptors = []
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and hasattr(os, "memfd_create"):
            for _ in range(count):
                descriptors.append(os.memfd_create("ultra-infer"))
                stack.callback(os.close, descriptors[-1])
                os.ftruncate(descriptors[-1], _CAPACITY_BYTES)
        yield descriptors


class SharedArena:
    """One process's view of an arena. The memory stays valid after the other process has died."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, _CAPACITY_BYTES)
        self._lock = threading.Lock()
        self._regions: list[tuple[int, int]] = []
        """The start and the end of each region that the reader may still be using, in order."""

    def place(self, data: memoryview) -> int | None:
        """Copy the bytes into a free region, and return their offset. Return None if there is no room."""
        with self._lock:
            start = self._reserve(_ALIGNMENT + data.nbytes)
        if start is None:
            return None
        offset = start + _ALIGNMENT
        # Unlike a slice of the map, NumPy lets other threads run during the copy.
        np.copyto(np.frombuffer(self._memory, np.uint8, data.nbytes, offset), np.frombuffer(data, np.uint8))
        return offset

    def borrow(self, offset: int, size: int) -> Any:
        """Return the bytes that the other process has placed. Their region is freed with the last view of them."""
        array = np.frombuffer(self._memory, np.uint8, size, offset)
        weakref.finalize(array, self._memory.__setitem__, offset - _ALIGNMENT, _FREE)
        return array

    def _reserve(self, size: int) -> int | None:
        size += -size % _ALIGNMENT
        self._regions = [region for region in self._regions if self._memory[region[0]] == _IN_USE]
        start = 0
        for region_start, region_end in self._regions:
            if start + size <= region_start:
                break
            start = region_end
        if start + size > _CAPACITY_BYTES:
            return None
        self._memory[start] = _IN_USE
        self._regions = sorted([*self._regions, (start, start + size)])
        return start
