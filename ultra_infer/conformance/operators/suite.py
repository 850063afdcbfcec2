"""Sharing the cases out among workers."""

import dataclasses
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from ultra_infer.base.machine import usable_cores
from ultra_infer.base.progress import progress
from ultra_infer.conformance.operators.cases import Case, select_cases
from ultra_infer.conformance.operators.judging import judge
from ultra_infer.conformance.results import Result
from ultra_infer.conformance.worker import SECONDS, CrashError, Worker
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.runtime.selection import candidates

_MOST_WORKERS = 8
_CASES_A_WORKER = 50
"""Starting a worker takes about as long as this many cases."""


def run_operators(option: RuntimeOption, pattern: str | None = None) -> list[Result]:
    """Judges the option's backend, or automatic selection if it names none. The option's model is not used.

    `pattern` is an operator, or a part of the cases' names that may have wildcards.
    """
    option = dataclasses.replace(option, model=None).snapshot()
    candidates(option)  # A missing engine is one error, not two thousand refusals.
    return run_cases(select_cases(pattern), option)


def run_cases(cases: Sequence[Case], option: RuntimeOption, seconds: float | None = None) -> list[Result]:
    option = dataclasses.replace(option, threads=option.threads or 1)
    # Several processes on one accelerator would compete for its memory.
    cores = usable_cores() // (option.threads or 1) if option.device_kind == "cpu" else 1
    count = max(1, min(cores, _MOST_WORKERS, len(cases) // _CASES_A_WORKER))
    results = []
    with ExitStack() as stack, progress("Running operator cases", len(cases)) as advance:
        idle = deque(stack.enter_context(Worker(seconds or SECONDS[option.device_kind])) for _ in range(count))
        pool = ThreadPoolExecutor(count)
        stack.callback(pool.shutdown, cancel_futures=True)

        def run(case: Case) -> Result:
            worker = idle.pop()
            try:
                return _run(case, option, worker)
            finally:
                idle.append(worker)

        for result in pool.map(run, cases):
            results.append(result)
            advance(1)
    return results


def _run(case: Case, option: RuntimeOption, worker: Worker) -> Result:
    start = time.perf_counter()
    try:
        return worker.call(judge, case, option)
    except CrashError as crash:
        return Result(
            case.name, "crashed", str(crash), time.perf_counter() - start, case.operator, option.backend or ""
        )
