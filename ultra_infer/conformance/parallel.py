"""This module shares a suite's cases out among workers, each of which owns its child processes."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import TypeVar

from ultra_infer.base.machine import usable_cores
from ultra_infer.base.progress import progress
from ultra_infer.conformance.results import Result
from ultra_infer.contract.option import RuntimeOption

Case = TypeVar("Case")
Worker = TypeVar("Worker")

_MAX_WORKERS = 8

_MIN_CASES_PER_WORKER = 50
"""Starting a process takes about as long as this many cases."""


def run_in_parallel(
    label: str,
    cases: Sequence[Case],
    option: RuntimeOption,
    new_worker: Callable[[], AbstractContextManager[Worker]],
    run_case: Callable[[Case, Worker], Result],
) -> list[Result]:
    """Return the results in the order of the cases. Each worker has a thread here that waits on its processes."""
    worker_count = _worker_count(len(cases), option)
    results = []
    with ExitStack() as stack, progress(label, len(cases)) as advance:
        idle_workers = deque(stack.enter_context(new_worker()) for _ in range(worker_count))
        threads = ThreadPoolExecutor(worker_count)
        stack.callback(threads.shutdown, cancel_futures=True)

        def run_on_idle_worker(case: Case) -> Result:
            worker = idle_workers.pop()
            try:
                return run_case(case, worker)
            finally:
                idle_workers.append(worker)

        for result in threads.map(run_on_idle_worker, cases):
            results.append(result)
            advance(1)
    return results


def _worker_count(case_count: int, option: RuntimeOption) -> int:
    if option.device_kind != "cpu":
        return 1  # Several processes on one accelerator would compete for its memory.
    limit_by_cores = usable_cores() // (option.threads or 1)
    limit_by_cases = case_count // _MIN_CASES_PER_WORKER
    return max(1, min(limit_by_cores, limit_by_cases, _MAX_WORKERS))
