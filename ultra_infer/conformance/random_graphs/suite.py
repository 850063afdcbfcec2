"""This module runs the random graphs of a seed, and saves each one that needs a closer look."""

import dataclasses
import functools
import tempfile
import threading
import time
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

from ultra_infer.base.errors import BackendUnavailableError, ConfigError, suggest
from ultra_infer.conformance.parallel import run_in_parallel
from ultra_infer.conformance.random_graphs.case import GraphCase
from ultra_infer.conformance.random_graphs.engines import Engines, Outputs, find_judges
from ultra_infer.conformance.random_graphs.generator import make_case
from ultra_infer.conformance.random_graphs.shrinking import shrink
from ultra_infer.conformance.random_graphs.voting import judge_case
from ultra_infer.conformance.results import FAILURES, Result, as_one_line, split_backends
from ultra_infer.contract.option import VERIFY_OFF, RuntimeOption
from ultra_infer.runtime.selection import candidates

_MAX_COUNT = 1_000_000


def run_random(
    option: RuntimeOption, count: int, seed: int = 0, *, pattern: str | None = None, folder: Path | None = None
) -> list[Result]:
    """Run the first `count` graphs of a seed on the option's backend, or with automatic selection if it names none.

    The option's model is not used. `pattern` is the number of one graph, or an operator that the graphs must have.
    Each failure is shrunk and saved in `folder`, which by default is a new temporary one.
    """
    if not _is_whole_number(count) or not 1 <= count <= _MAX_COUNT:
        raise ConfigError(f"the number of random graphs must be from 1 to {_MAX_COUNT:,}; got {count!r}")
    if not _is_whole_number(seed) or seed < 0:
        raise ConfigError(f"the seed must be a whole number from 0; got {seed!r}")
    option = dataclasses.replace(option, model=None, verify=VERIFY_OFF, program_cache=False).snapshot()
    option.threads = option.threads or 1
    candidates(option)  # This raises if the engine is missing, which is one error and not one for each graph.
    judges = find_judges()
    if all(judge.backend == option.backend for judge in judges):
        raise BackendUnavailableError("random graphs need another backend as a judge, and none that can is installed")

    numbers = _select_numbers(count, seed, pattern)
    run_graph = functools.partial(_run_graph, seed=seed, option=option, failures=_FailureFolder(folder))
    return run_in_parallel("Running random graphs", numbers, option, lambda: Engines(judges), run_graph)


def _is_whole_number(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _select_numbers(count: int, seed: int, pattern: str | None) -> Sequence[int]:
    wanted = (pattern or "").strip().lower()
    if not wanted:
        return range(count)
    if wanted.isdecimal():
        if int(wanted) >= count:
            raise ConfigError(f"there is no graph {wanted}: the {count} graphs are numbered from 0 to {count - 1}")
        return [int(wanted)]
    operators = [make_case(seed, number).operators() for number in range(count)]
    numbers = [number for number, each in enumerate(operators) if wanted in map(str.lower, each)]
    if not numbers:
        known = sorted({operator for each in operators for operator in each})
        raise ConfigError(f"none of these random graphs has the operator {pattern!r}. {suggest(pattern, known)}")
    return numbers


class _FailureFolder:
    """The folder of the shrunk cases. One that the user names is made at once, so that a wrong name costs no run."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = None if folder is None else Path(folder).expanduser()
        self._lock = threading.Lock()
        if self._folder is not None:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ConfigError(f"cannot make the folder {folder} for the failures: {error.strerror}") from error

    def save(self, name: str, case: GraphCase, expected: Outputs) -> Path:
        """Save a case in a folder of its own, and return that."""
        with self._lock:
            if self._folder is None:
                self._folder = Path(tempfile.mkdtemp(prefix="ultra-infer-random-"))
        case.save(self._folder / name, expected)
        return self._folder / name


def _run_graph(number: int, engines: Engines, *, seed: int, option: RuntimeOption, failures: _FailureFolder) -> Result:
    start = time.perf_counter()
    name = f"seed{seed}_graph{number}"
    case = make_case(seed, number)
    ruling = judge_case(case, option, engines)
    detail = ruling.detail
    if ruling.outcome in FAILURES or ruling.expected:
        small_case, ruling = shrink(case, ruling, option, engines)
        expected = ruling.expected or _first_answer(small_case, engines, ruling.backend)
        saved = failures.save(name, small_case, expected)
        detail = f"{', '.join(small_case.operators())}: {ruling.detail}. Saved as {saved / 'model.onnx'}"
    seconds = time.perf_counter() - start
    return Result(name, ruling.outcome, as_one_line(detail), seconds, group=f"seed{seed}", backend=ruling.backend)


def _first_answer(case: GraphCase, engines: Engines, suspect: str) -> Outputs:
    """Return the outputs of the first judge that answers, other than `suspect`. They are empty if none does."""
    runs = (engines.run(case, judge) for judge in engines.judges if judge.backend not in split_backends(suspect))
    return next((run.outputs for run in runs if run.status == "answered"), ())
