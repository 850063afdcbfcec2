"""Threads, cores and child processes."""

import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil

from ultra_infer.base.errors import UltraInferError, UnsupportedError
from ultra_infer.conformance.contract.subject import STATIC, Subject, case, floats, model, require, require_scales
from ultra_infer.conformance.worker import SECONDS, Worker
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.runtime.timing import wait_until_idle

_THREADS = 8
_SECONDS_FOR_A_CHILD = 20


def _heavy(subject: Subject, threads: int | None) -> Runtime:
    text = "heavy (float[256, 512] x) => (float[256, 512] y) { y = MatMul(x, w) }"
    return subject.load(model(text, w=np.eye(512, dtype=np.float32) * 2), threads=threads)


@case(required=True)
def eight_threads_get_their_own_answers(subject: Subject) -> None:
    runtime, start = _heavy(subject, subject.option.threads), threading.Barrier(_THREADS)

    def count_wrong(seed: int) -> int:
        x = floats(256, 512, seed=seed)
        start.wait()
        return sum(not np.array_equal(runtime.infer({"x": x})[0], x + x) for _ in range(12))

    require_scales(runtime, 2, "a wrong result on one thread")
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(_THREADS) as pool:
        wrong = sum(pool.map(count_wrong, range(_THREADS)))
    sys.setswitchinterval(5e-3)
    require(not wrong, f"a race: {wrong} concurrent calls got a wrong answer. Lock, or set thread_safe to False")


@case(alone=True)
def one_thread_means_one_busy_thread(subject: Subject) -> None:
    if subject.option.device_kind != "cpu":
        raise UnsupportedError("`threads` limits only a CPU")
    runtime, x = _heavy(subject, 1), floats(256, 512)
    runtime.infer({"x": x})
    wait_until_idle()
    wall, used = time.perf_counter(), time.process_time()
    while time.perf_counter() - wall < 0.4:
        runtime.infer({"x": x})
    busy = (time.process_time() - used) / (time.perf_counter() - wall)
    require(busy < 1.35, f"`threads` is ignored: {busy:.1f} cores were busy with threads=1")


def cores_in_use(option: RuntimeOption, folder: Path) -> set[int]:
    with ExitStack() as stack:
        require_scales(_heavy(Subject(option, folder, stack), 2), 2, "a wrong result on one core")
        return {core for thread in psutil.Process().threads() for core in os.sched_getaffinity(thread.id)}


@case(alone=True)
def threads_stay_within_the_affinity(subject: Subject) -> None:
    if sys.platform != "linux":
        raise UnsupportedError("a thread's affinity is read only on Linux")
    allowed = {max(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, allowed)
    with Worker(SECONDS[subject.option.device_kind]) as child:  # It starts under that affinity, as with taskset.
        used = child.call(cores_in_use, subject.option, subject.folder)
    require(used == allowed, f"the affinity is ignored: threads may run on {sorted(used)}, not only {sorted(allowed)}")


@case(alone=True)
def a_forked_child_never_hangs(subject: Subject) -> None:
    if sys.platform == "win32":
        raise UnsupportedError("this system does not fork")
    runtime, path = _heavy(subject, 2), subject.save(STATIC)
    require_scales(runtime, 2, "a wrong result")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        signal.alarm(_SECONDS_FOR_A_CHILD)
        status = 1
        try:
            for inherited in (True, False):
                try:
                    require_scales(runtime if inherited else subject.load(path), 2, "a wrong result")
                except UltraInferError as error:
                    require("spawn" in str(error), "no advice")
            runtime.close()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    require(status != -signal.SIGALRM, "a hang after fork")
    require(status == 0, "after fork, it must work, or raise an error that advises the 'spawn' method")
    require_scales(runtime, 2, "a forked child broke its parent's runtime")
