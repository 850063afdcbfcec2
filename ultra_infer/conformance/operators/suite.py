"""This module runs the operator cases, shared out among several child processes."""

import dataclasses
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from ultra_infer.base.machine import usable_cores
from ultra_infer.base.progress import progress
from ultra_infer.conformance.isolated_process import CASE_TIMEOUTS, CrashError, IsolatedProcess
from ultra_infer.conformance.operators.cases import OperatorCase, select_cases
from ultra_infer.conformance.operators.verdict import run_case
from ultra_infer.conformance.results import Result
from ultra_infer.contract.option import VERIFY_OFF, RuntimeOption
from ultra_infer.runtime.selection import candidates

_MAX_PROCESSES = 8

_MIN_CASES_PER_PROCESS = 50
"""Starting a process takes about as long as this many cases."""


def run_operators(option: RuntimeOption, pattern: str | None = None) -> list[Result]:
    """Run the operator cases on the option's backend, or with automatic selection if it names none.

    The option's model is not used. `pattern` is an operator, or a part of the cases' names that may have wildcards.
    """
    option = dataclasses.replace(option, model=None, verify=VERIFY_OFF).snapshot()
    candidates(option)  # This raises if the engine is missing, which is one error and not two thousand refusals.
    cases = select_cases(pattern)
    return _run_in_parallel(cases, dataclasses.replace(option, threads=option.threads or 1))


def _run_in_parallel(cases: Sequence[OperatorCase], option: RuntimeOption) -> list[Result]:
    """Return the results in the order of the cases. Each child process has a thread here that waits on it."""
    process_count = _process_count(len(cases), option)
    timeout = CASE_TIMEOUTS[option.device_kind]
    results = []
    with ExitStack() as stack, progress("Running operator cases", len(cases)) as advance:
        idle_processes = deque(stack.enter_context(IsolatedProcess(timeout)) for _ in range(process_count))
        threads = ThreadPoolExecutor(process_count)
        stack.callback(threads.shutdown, cancel_futures=True)

        def run_in_idle_process(case: OperatorCase) -> Result:
            process = idle_processes.pop()
            try:
                return _run_isolated(case, option, process)
            finally:
                idle_processes.append(process)

        for result in threads.map(run_in_idle_process, cases):
            results.append(result)
            advance(1)
    return results


def _process_count(case_count: int, option: RuntimeOption) -> int:
    if option.device_kind != "cpu":
        return 1  # Several processes on one accelerator would compete for its memory.
    limit_by_cores = usable_cores() // (option.threads or 1)
    limit_by_cases = case_count // _MIN_CASES_PER_PROCESS
    return max(1, min(limit_by_cores, limit_by_cases, _MAX_PROCESSES))


def _run_isolated(case: OperatorCase, option: RuntimeOption, process: IsolatedProcess) -> Result:
    start = time.perf_counter()
    try:
        return process.call(run_case, case, option)
    except CrashError as crash:
        seconds = time.perf_counter() - start
        return Result(case.name, "crashed", str(crash), seconds, group=case.operator, backend=option.backend or "")
