"""These cases test closing a runtime, and that a backend leaks no memory, files or threads."""

import ctypes
import gc
import sys
from collections.abc import Callable

import psutil

from ultra_infer.base.errors import BackendUnavailableError, InferenceError
from ultra_infer.conformance.contract.assertions import require, require_error, require_multiplies_by
from ultra_infer.conformance.contract.backend_under_test import BackendUnderTest
from ultra_infer.conformance.contract.registry import case
from ultra_infer.conformance.contract.sample_models import (
    STATIC_DOUBLER,
    exact_floats,
    scaling_model,
)
from ultra_infer.contract.option import DEVICES
from ultra_infer.runtime.selection import probe

_MIB = 2**20

_ALLOWED_GROWTH = 48 * _MIB
"""Allocators keep some memory. Each case below would lose several times this to a leak."""

_LEAKED_HANDLES = 10
"""This many more open files, or threads, count as a leak."""


@case(required=True)
def a_closed_runtime_says_so(backend: BackendUnderTest) -> None:
    """A runtime may be closed twice, and a call afterwards raises an error that says it is closed."""
    runtime = backend.load(STATIC_DOUBLER)
    runtime.close()
    runtime.close()
    with require_error(InferenceError, "a call after close", ["closed"]):
        runtime.infer({"x": exact_floats(2, 4)})


@case(required=True)
def runtimes_live_and_die_apart(backend: BackendUnderTest) -> None:
    """Loading or closing one runtime does not affect another, not even its clone."""
    first = backend.load(scaling_model(2, size=8))
    second = backend.load(scaling_model(3, size=8))
    clone = first.clone()
    require_multiplies_by(first, 2, "shared state: a second runtime changed the first")
    first.close()
    require_multiplies_by(second, 3, "shared state: closing one runtime broke another")
    with clone:
        require_multiplies_by(clone, 2, "shared state: closing a runtime broke its clone")


@case(required=True)
def a_missing_device_is_refused(backend: BackendUnderTest) -> None:
    """Asking for a device that is not there raises an error, and does not run the model elsewhere."""
    present_devices = probe(backend.name, backend.option).devices
    for kind in DEVICES:
        # Indices start at 0, so the count is the first that does not exist.
        absent_device = f"{kind}:{present_devices[kind].count}" if kind in present_devices else kind
        with require_error(BackendUnavailableError, f"the absent device {absent_device}"):
            backend.load(STATIC_DOUBLER, device=absent_device)


def _resident_bytes() -> int:
    """Return the process's resident memory, after whatever is free has been handed back to the system."""
    gc.collect()
    if sys.platform == "linux":
        c_library = ctypes.CDLL(None)
        if hasattr(c_library, "malloc_trim"):  # Only glibc has it.
            c_library.malloc_trim(0)
    return int(psutil.Process().memory_info().rss)


def _require_steady_memory(work: Callable[[int], object], warm_up_runs: int, measured_runs: int, fault: str) -> None:
    """Call `work` with 0, 1, 2 and so on, and require that memory stops growing after the warm-up."""
    for index in range(warm_up_runs):
        work(index)
    before = _resident_bytes()
    for index in range(warm_up_runs, warm_up_runs + measured_runs):
        work(index)
    growth = _resident_bytes() - before
    require(growth < _ALLOWED_GROWTH, f"{fault}: it grew by {growth // _MIB} MiB over {measured_runs} of them")


@case(own_process=True)
def calls_leak_no_memory(backend: BackendUnderTest) -> None:
    """A backend keeps neither the inputs nor the outputs of past calls."""
    runtime = backend.load("big (float[512, 512] x) => (float[512, 512] y) { y = Neg(x) }")
    x = exact_floats(512, 512)

    def call(_: int) -> None:
        runtime.infer({"x": x.copy()})

    _require_steady_memory(call, warm_up_runs=20, measured_runs=200, fault="a memory leak in calls")


@case(own_process=True)
def memory_levels_off_over_many_shapes(backend: BackendUnderTest) -> None:
    """Whatever a backend keeps for each input shape, such as kernels, has a limit."""
    runtime = backend.load("wide (float[n, 256] x) => (float[n, 256] y) { r = Relu(x)  y = Softmax(r) }")
    x = exact_floats(1500, 256)

    def call_with_new_shape(index: int) -> None:
        runtime.infer({"x": x[index:].copy()})

    fault = "a memory leak with each new shape"
    _require_steady_memory(call_with_new_shape, warm_up_runs=300, measured_runs=200, fault=fault)


@case(own_process=True)
def closing_frees_memory_files_and_threads(backend: BackendUnderTest) -> None:
    """Loading and closing a model again and again leaves nothing behind."""
    size = 1536
    warm_up_runs = 4
    path = backend.save(scaling_model(2, size))
    process = psutil.Process()
    counts: dict[str, list[int]] = {"open files": [], "threads": []}

    def load_run_and_close(_: int) -> None:
        with backend.load(path) as runtime:
            runtime.infer({"x": exact_floats(1, size)})
        counts["open files"].append(len(process.open_files()))
        counts["threads"].append(process.num_threads())

    _require_steady_memory(load_run_and_close, warm_up_runs, measured_runs=16, fault="a memory leak in closed runtimes")
    for resource, history in counts.items():
        before, *later = history[warm_up_runs:]
        after = later[-1]
        fault = f"a leak of {resource}: {before} became {after} over {len(later)} closed runtimes"
        require(after - before < _LEAKED_HANDLES, fault)
