"""The cores and the memory that this process may use, which in a container are less than the machine has."""

import contextlib
import math
import os
import platform
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_SECONDS_BETWEEN_MEMORY_SAMPLES = 0.05


@dataclass(frozen=True)
class _CgroupMemoryNames:
    """The names under which one version of Linux's control groups (cgroups) reports a group's memory."""

    limit_file: str
    usage_file: str
    reclaimable_key: str
    """The line of memory.stat that counts file cache, which is part of the usage but can be dropped."""


_CGROUP_V1 = _CgroupMemoryNames("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_CGROUP_V2 = _CgroupMemoryNames("memory.max", "memory.current", "inactive_file")
_MEMORY_NAMES_BY_CONTROLLER = {"memory": _CGROUP_V1, "": _CGROUP_V2}
"""The key is the controller that a line of /proc/self/cgroup names. Version 2 leaves it empty."""


def usable_cores() -> int:
    """Return the number of physical cores, less any that the CPU affinity or a container's quota withholds."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    # Without a quota the file is missing, or holds the word "max" in place of a number.
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def cpu_name() -> str:
    """Return the CPU's model name, or its architecture where the system gives no name."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def available_memory(root: Path = Path("/")) -> int:
    """Return how many more bytes this process could allocate.

    That is the machine's available memory, unless a cgroup's limit leaves less. `root` is the folder that holds
    `proc` and `sys`.
    """
    available = int(psutil.virtual_memory().available)
    for group, names in _memory_cgroups(root):
        # A group without a limit has no such files, or the word "max" in place of a number.
        with contextlib.suppress(OSError, ValueError):
            available = min(available, _bytes_left_in_cgroup(group, names))
    return max(available, 0)


def _memory_cgroups(root: Path) -> Iterator[tuple[Path, _CgroupMemoryNames]]:
    """Yield the folder of each cgroup that can limit this process's memory: its group, and all groups above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controller, group_path = membership.split(":", 2)
        if controller not in _MEMORY_NAMES_BY_CONTROLLER:
            continue
        mount_point = root / "sys/fs/cgroup" / controller
        group = Path(group_path.lstrip("/"))
        for folder in (group, *group.parents):
            yield mount_point / folder, _MEMORY_NAMES_BY_CONTROLLER[controller]


def _bytes_left_in_cgroup(group: Path, names: _CgroupMemoryNames) -> int:
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    limit = int((group / names.limit_file).read_text())
    usage = int((group / names.usage_file).read_text())
    reclaimable = int(statistics.get(names.reclaimable_key, 0))
    return limit - usage + reclaimable


@contextlib.contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Measure the peak resident memory of this process while the block runs.

    This yields a list whose only item is the peak so far, in bytes. A thread updates it 20 times a second, and once
    more when the block ends.
    """
    process = psutil.Process()
    block_ended = threading.Event()
    peak = [process.memory_info().rss]

    def sample_until_block_ends() -> None:
        is_last_sample = False
        while not is_last_sample:
            is_last_sample = block_ended.wait(_SECONDS_BETWEEN_MEMORY_SAMPLES)
            peak[0] = max(peak[0], process.memory_info().rss)

    sampler = threading.Thread(target=sample_until_block_ends, daemon=True)
    sampler.start()
    try:
        yield peak
    finally:
        block_ended.set()
        sampler.join()
