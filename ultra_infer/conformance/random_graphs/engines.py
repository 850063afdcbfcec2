"""This module runs a case on the backend under test and on the judges, each in a child process of its own."""

import copy
import dataclasses
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from ultra_infer.base.errors import AccuracyWarning, BackendUnavailableError, UltraInferError
from ultra_infer.conformance.isolated_process import CASE_TIMEOUTS, CrashError, IsolatedProcess
from ultra_infer.conformance.random_graphs.case import GraphCase
from ultra_infer.conformance.results import join_backends
from ultra_infer.contract import registry
from ultra_infer.contract.option import VERIFY_OFF, RuntimeOption
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.runtime.selection import candidate

Outputs = Sequence[Sequence[Array]]
"""The outputs of each call of a case."""

_REMEMBERED_RUNS = 64


@dataclass(frozen=True)
class GraphRun:
    """What a backend made of a case."""

    status: str
    """One of answered, warned, refused and crashed."""
    backend: str
    outputs: Outputs = ()
    detail: str = ""
    """The warning or the error."""


def find_judges() -> list[RuntimeOption]:
    """Return an option for each installed backend that can judge, in the order in which they are asked."""
    ranked = []
    for name in registry.names():
        option = RuntimeOption(backend=name, device="cpu", threads=1, verify=VERIFY_OFF, program_cache=False)
        try:
            backend = candidate(name, option).backend
        except BackendUnavailableError:
            continue
        if backend.judge_rank is not None:
            settings = {name: dict(backend.judge_settings)} if backend.judge_settings else {}
            ranked.append((backend.judge_rank, dataclasses.replace(option, backend_options=settings).snapshot()))
    return [option for _, option in sorted(ranked, key=lambda entry: entry[0])]


class Engines:
    """The child processes of one worker. Each backend has its own, so that a crash is blamed on the right one."""

    def __init__(self, judges: Sequence[RuntimeOption]) -> None:
        self.judges = judges
        self._processes: dict[str | None, IsolatedProcess] = {}
        self._cleanup = ExitStack()
        self._recent: list[tuple[GraphCase, RuntimeOption, GraphRun]] = []

    def run(self, case: GraphCase, option: RuntimeOption) -> GraphRun:
        """Load the case with the option, and make its calls. A recent run is not repeated."""
        for known_case, known_option, run in self._recent:
            if known_case is case and known_option == option:
                return run
        if option.backend not in self._processes:
            process = IsolatedProcess(CASE_TIMEOUTS[option.device_kind])
            self._processes[option.backend] = self._cleanup.enter_context(process)
        try:
            run = self._processes[option.backend].call(run_here, case, option)
        except CrashError as crash:
            run = GraphRun("crashed", option.backend or "", detail=str(crash))
        self._recent = [(case, option, run), *self._recent[:_REMEMBERED_RUNS]]
        return run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()


def run_here(case: GraphCase, option: RuntimeOption) -> GraphRun:
    """Run a case in the present process."""
    backend = option.backend or ""
    feeds = copy.deepcopy(case.feeds)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AccuracyWarning)
        try:
            with Runtime(dataclasses.replace(option, model=case.model)) as runtime:
                backend = join_backends(piece.backend for piece in runtime.placement)
                outputs = [runtime.infer(feed) for feed in feeds]
        except UltraInferError as error:
            return GraphRun("refused", backend, detail=str(error))
        except Exception as error:
            return GraphRun("crashed", backend, detail=repr(error))
    for feed, original in zip(feeds, case.feeds, strict=True):
        for name, array in feed.items():
            if array.tobytes() != original[name].tobytes():
                return GraphRun("crashed", backend, detail=f"it wrote to the caller's array for the input {name!r}")
    messages = [str(warning.message) for warning in caught if issubclass(warning.category, AccuracyWarning)]
    return GraphRun("warned" if messages else "answered", backend, outputs, " ".join(messages))
