"""This module runs the operator cases, shared out among several child processes."""

import dataclasses
import time

from ultra_infer.conformance.isolated_process import CASE_TIMEOUTS, CrashError, IsolatedProcess
from ultra_infer.conformance.operators.cases import OperatorCase, select_cases
from ultra_infer.conformance.operators.verdict import run_case
from ultra_infer.conformance.parallel import run_in_parallel
from ultra_infer.conformance.results import Result
from ultra_infer.contract.option import VERIFY_OFF, RuntimeOption
from ultra_infer.runtime.selection import candidates


def run_operators(option: RuntimeOption, pattern: str | None = None) -> list[Result]:
    """Run the operator cases on the option's backend, or with automatic selection if it names none.

    The option's model is not used. `pattern` is an operator, or a part of the cases' names that may have wildcards.
    """
    option = dataclasses.replace(option, model=None, verify=VERIFY_OFF).snapshot()
    candidates(option)  # This raises if the engine is missing, which is one error and not two thousand refusals.
    cases = select_cases(pattern)
    option = dataclasses.replace(option, threads=option.threads or 1)
    return run_in_parallel(
        "Running operator cases",
        cases,
        option,
        new_worker=lambda: IsolatedProcess(CASE_TIMEOUTS[option.device_kind]),
        run_case=lambda case, process: _run_isolated(case, option, process),
    )


def _run_isolated(case: OperatorCase, option: RuntimeOption, process: IsolatedProcess) -> Result:
    start = time.perf_counter()
    try:
        return process.call(run_case, case, option)
    except CrashError as crash:
        seconds = time.perf_counter() - start
        return Result(case.name, "crashed", str(crash), seconds, group=case.operator, backend=option.backend or "")
