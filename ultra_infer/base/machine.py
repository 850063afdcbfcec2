"""What this process may use of the machine."""

import contextlib
import math
import os
import platform
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMORY_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
"""By controller, for cgroups 2 and 1: the limit, the use, and the part that can be dropped."""


def usable_cores() -> int:
    """Physical cores, less any that the CPU affinity or a container's quota withholds."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def cpu_name() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that could still be taken: the machine's, or fewer under the limit of a cgroup or of one above it."""
    room = [int(psutil.virtual_memory().available)]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if controllers in _MEMORY_FILES:
                mount, group = root / "sys/fs/cgroup" / controllers, Path(place.lstrip("/"))
                for folder in (group, *group.parents):
                    with contextlib.suppress(OSError, ValueError):
                        room.append(_room_in(mount / folder, *_MEMORY_FILES[controllers]))
    return max(min(room), 0)


def _room_in(group: Path, limit: str, usage: str, droppable: str) -> int:
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    return int((group / limit).read_text()) - int((group / usage).read_text()) + int(counts.get(droppable, 0))


@contextlib.contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Yields a list whose one item is the most resident memory seen so far, sampled 20 times a second."""
    process, done = psutil.Process(), threading.Event()
    peak = [process.memory_info().rss]

    def watch() -> None:
        while True:
            last = done.wait(0.05)
            peak[0] = max(peak[0], process.memory_info().rss)
            if last:
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
