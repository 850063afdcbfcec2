"""This module runs the contract's cases in a child process, either as one suite or as pytest tests."""

import dataclasses
import fnmatch
import os
import tempfile
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ultra_infer.conformance.contract.cases  # noqa: F401  (Importing the cases registers them.)
from ultra_infer.base.errors import AccuracyWarning, ConfigError, UnsupportedError, suggest
from ultra_infer.base.progress import progress
from ultra_infer.conformance.contract.assertions import ContractError
from ultra_infer.conformance.contract.backend_under_test import BackendUnderTest
from ultra_infer.conformance.contract.registry import CASES, ContractCase
from ultra_infer.conformance.isolated_process import CASE_TIMEOUTS, CrashError, IsolatedProcess
from ultra_infer.conformance.results import Result, as_one_line
from ultra_infer.contract.option import FASTEST, VERIFY_OFF, RuntimeOption
from ultra_infer.runtime.selection import candidates


def run_contract(option: RuntimeOption, pattern: str | None = None) -> list[Result]:
    """Run the contract's cases on the option's backend.

    The option's model is not used. `pattern` is a part of the cases' names, and may have wildcards.
    """
    option = _validate_option(option)
    cases = _select_cases(pattern)
    timeout = CASE_TIMEOUTS[option.device_kind]
    results = []
    with IsolatedProcess(timeout) as process, progress("Running the contract", len(cases)) as advance:
        for case in cases:
            results.append(_run_isolated(case, option, process))
            advance(1)
    return results


def contract_tests(backend: str, **settings: Any) -> Callable[[str], None]:
    """Return a pytest test with one parameter for each case. Use it as `test_contract = contract_tests("NAME")`.

    `settings` are arguments of `RuntimeOption`. A case that the backend declares unsupported is skipped.
    """
    import pytest

    process = IsolatedProcess(max(CASE_TIMEOUTS.values()))

    def test_contract(case: str) -> None:
        option = _validate_option(RuntimeOption(backend=backend, **settings))
        result = _run_isolated(CASES[case], option, process)
        if result.outcome == "unsupported":
            pytest.skip(result.detail)
        elif result.outcome != "passed":
            pytest.fail(result.detail)

    weakref.finalize(test_contract, process.close)
    return pytest.mark.parametrize("case", list(CASES))(test_contract)  # type: ignore[no-any-return]


def _validate_option(option: RuntimeOption) -> RuntimeOption:
    """Return the option without its model, and with verifying off. Raise unless it names one backend that runs here."""
    option = dataclasses.replace(option, model=None, verify=VERIFY_OFF).snapshot()
    if option.backend in (None, FASTEST):
        raise ConfigError("the contract judges one backend. Name it.")
    candidates(option)  # This raises if the engine is missing, which is one error and not one for each case.
    return option


def _select_cases(pattern: str | None) -> list[ContractCase]:
    wanted = (pattern or "").strip().lower()
    cases = [case for case in CASES.values() if fnmatch.fnmatchcase(case.name, f"*{wanted}*")]
    if not cases:
        groups = {case.group for case in CASES.values()}
        raise ConfigError(f"no case matches {pattern!r}. {suggest(pattern, groups)}")
    return cases


def _run_isolated(case: ContractCase, option: RuntimeOption, process: IsolatedProcess) -> Result:
    """Run the case in the child process. Closing that makes the next call start a new one."""
    start = time.perf_counter()
    if case.own_process:
        process.close()
    with tempfile.TemporaryDirectory(prefix="ultra-infer-", ignore_cleanup_errors=True) as folder:
        try:
            outcome, detail = process.call(_run_in_child, case.name, option, Path(folder))
        except CrashError as crash:
            outcome, detail = "failed", f"a crash or a hang: {crash}"
    if case.own_process or outcome == "failed":
        process.close()
    seconds = time.perf_counter() - start
    return Result(case.name, outcome, as_one_line(detail), seconds, group=case.group, backend=str(option.backend))


def _run_in_child(case_name: str, option: RuntimeOption, folder: Path) -> tuple[str, str]:
    """Run the case here, with an empty cache in `folder`, and return its outcome and the detail."""
    case = CASES[case_name]
    os.environ["ULTRA_INFER_CACHE"] = str(folder / "cache")
    try:
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning), ExitStack() as cleanup:
            case.function(BackendUnderTest(option, folder, cleanup))
    except ContractError as error:
        return "failed", str(error)
    except UnsupportedError as error:
        if _was_declared_by_backend(error) and not case.required:
            return "unsupported", str(error)
        return "failed", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    return "passed", ""


def _was_declared_by_backend(error: UnsupportedError) -> bool:
    """A runtime also turns an engine's own exception at load into this error, and that is no declaration."""
    return error.__cause__ is None or isinstance(error.__cause__, UnsupportedError)
