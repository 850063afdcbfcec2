"""Closing, and what is left afterwards."""

import ctypes
import gc
import sys
from collections.abc import Callable

import psutil

from ultra_infer.base.errors import BackendUnavailableError, InferenceError
from ultra_infer.conformance.contract.subject import (
    STATIC,
    Subject,
    case,
    floats,
    refusing,
    require,
    require_scales,
    scaling,
)
from ultra_infer.contract.option import DEVICES
from ultra_infer.runtime.selection import probe

_ALLOWED_GROWTH = 48 * 2**20
"""Allocators keep some memory. Each case below would lose several times this to a leak."""


@case(required=True)
def a_closed_runtime_says_so(subject: Subject) -> None:
    runtime = subject.load(STATIC)
    runtime.close()
    runtime.close()
    with refusing(InferenceError, "a call after close", ["closed"]):
        runtime.infer({"x": floats(2, 4)})


@case(required=True)
def runtimes_live_and_die_apart(subject: Subject) -> None:
    first, second = subject.load(scaling(2, 8)), subject.load(scaling(3, 8))
    clone = first.clone()
    require_scales(first, 2, "shared state: a second runtime changed the first")
    first.close()
    require_scales(second, 3, "shared state: closing one runtime broke another")
    with clone:
        require_scales(clone, 2, "shared state: closing a runtime broke its clone")


@case(required=True)
def a_missing_device_is_refused(subject: Subject) -> None:
    found = probe(subject.candidate.name, subject.option).devices
    for device in (f"{kind}:{found[kind].count}" if kind in found else kind for kind in DEVICES):
        with refusing(BackendUnavailableError, f"the absent device {device}"):
            subject.load(STATIC, device=device)


def _resident() -> int:
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return int(psutil.Process().memory_info().rss)


def _require_level(work: Callable[[int], object], warm: int, total: int, fault: str) -> None:
    for index in range(warm):
        work(index)
    before = _resident()
    for index in range(warm, total):
        work(index)
    growth = _resident() - before
    require(growth < _ALLOWED_GROWTH, f"{fault}: it grew by {growth >> 20} MiB over {total - warm} of them")


@case(alone=True)
def calls_leak_no_memory(subject: Subject) -> None:
    runtime, x = subject.load("big (float[512, 512] x) => (float[512, 512] y) { y = Neg(x) }"), floats(512, 512)
    _require_level(lambda _: runtime.infer({"x": x.copy()}), 20, 220, "a memory leak in calls")


@case(alone=True)
def memory_levels_off_over_many_shapes(subject: Subject) -> None:
    runtime = subject.load("wide (float[n, 256] x) => (float[n, 256] y) { r = Relu(x)  y = Softmax(r) }")
    x = floats(1500, 256)
    _require_level(lambda i: runtime.infer({"x": x[i:].copy()}), 300, 500, "a memory leak with each new shape")


@case(alone=True)
def closing_frees_memory_files_and_threads(subject: Subject) -> None:
    path, process = subject.save(scaling(2, 1536)), psutil.Process()
    held: list[tuple[int, int]] = []

    def cycle(_: int) -> None:
        with subject.load(path) as runtime:
            runtime.infer({"x": floats(1, 1536)})
        held.append((len(process.open_files()), process.num_threads()))

    _require_level(cycle, 4, 20, "a memory leak in closed runtimes")
    for what, before, after in zip(("open files", "threads"), held[4], held[-1], strict=True):
        require(after - before < 10, f"a leak of {what}: {before} became {after} over 15 closed runtimes")
