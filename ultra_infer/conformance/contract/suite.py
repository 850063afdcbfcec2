"""Running the contract's cases, in a process that may crash."""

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

from ultra_infer.base.errors import AccuracyWarning, ConfigError, UnsupportedError, suggest
from ultra_infer.base.progress import progress
from ultra_infer.conformance.contract import (  # noqa: F401  (Importing a module adds its cases.)
    buffers,
    calls,
    concurrency,
    dtypes,
    files,
    lifecycle,
    shapes,
    state,
)
from ultra_infer.conformance.contract.subject import CASES, ContractError, Subject
from ultra_infer.conformance.results import Result
from ultra_infer.conformance.worker import SECONDS, CrashError, Worker
from ultra_infer.contract.option import FASTEST, RuntimeOption
from ultra_infer.runtime.selection import candidates


def run_contract(option: RuntimeOption, pattern: str | None = None) -> list[Result]:
    """Judges the option's backend. Its model is not used. `pattern` is a part of the cases' names, with wildcards."""
    option = _checked(option)
    names = [name for name in CASES if fnmatch.fnmatchcase(name, f"*{(pattern or '').strip().lower()}*")]
    if not names:
        raise ConfigError(f"no case matches {pattern!r}. {suggest(pattern, {case.group for case in CASES.values()})}")
    results = []
    with Worker(SECONDS[option.device_kind]) as worker, progress("Running the contract", len(names)) as advance:
        for name in names:
            results.append(_run(name, option, worker))
            advance(1)
    return results


def contract_tests(backend: str, **settings: Any) -> Callable[[str], None]:
    """The suite as one pytest test for each case: `test_contract = contract_tests("NAME")`.

    `settings` are those of `RuntimeOption`. A case that the backend declares unsupported is skipped.
    """
    import pytest

    worker = Worker(max(SECONDS.values()))

    def test_contract(case: str) -> None:
        result = _run(case, _checked(RuntimeOption(backend=backend, **settings)), worker)
        if result.outcome != "passed":
            (pytest.skip if result.outcome == "unsupported" else pytest.fail)(result.detail)

    weakref.finalize(test_contract, worker.close)
    return pytest.mark.parametrize("case", list(CASES))(test_contract)  # type: ignore[no-any-return]


def _checked(option: RuntimeOption) -> RuntimeOption:
    option = dataclasses.replace(option, model=None).snapshot()
    if option.backend in (None, FASTEST):
        raise ConfigError("the contract judges one backend. Name it.")
    candidates(option)  # A missing engine is one error, not one for each case.
    return option


def _run(name: str, option: RuntimeOption, worker: Worker) -> Result:
    case, start = CASES[name], time.perf_counter()
    if case.alone:
        worker.close()
    with tempfile.TemporaryDirectory(prefix="ultra-infer-", ignore_cleanup_errors=True) as folder:
        try:
            outcome, detail = worker.call(judge, name, option, Path(folder))
        except CrashError as crash:
            outcome, detail = "failed", f"a crash or a hang: {crash}"
    if case.alone or outcome == "failed":
        worker.close()
    return Result(name, outcome, " ".join(detail.split()), time.perf_counter() - start, case.group, str(option.backend))


def judge(name: str, option: RuntimeOption, folder: Path) -> tuple[str, str]:
    os.environ["ULTRA_INFER_CACHE"] = str(folder / "cache")
    try:
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning), ExitStack() as stack:
            CASES[name].check(Subject(option, folder, stack))
    except ContractError as error:
        return "failed", str(error)
    except UnsupportedError as error:
        # A runtime also turns an engine's own exception into this error, and that is no declaration.
        declared = error.__cause__ is None or isinstance(error.__cause__, UnsupportedError)
        return "unsupported" if declared and not CASES[name].required else "failed", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    return "passed", ""
