"""A candidate loaded in a process of its own, where its memory can be measured and its threads disturb no other."""

import multiprocessing
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from ultra_infer.base.errors import AccuracyWarning
from ultra_infer.base.machine import peak_memory
from ultra_infer.deploy.loading import load
from ultra_infer.ir.graph import Graph
from ultra_infer.runtime.timing import wait_until_idle
from ultra_infer.tasks.tuning import Tuning
from ultra_infer.tools.tune.calibration import SampleCollector, quantise

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MIN_TIMING_SECONDS = 0.25


@dataclass(frozen=True)
class Profile:
    """What a pass over some inputs shows of a deployment."""

    time_shares: dict[str, float]
    """Each graph's share of the time, by role. Preprocessing counts for the graph that follows it."""
    constant_shapes: dict[str, dict[str, tuple[int, ...]]]
    """The input shapes of each graph that got the same ones in every call."""
    batch_size: int
    has_fixed_input_size: bool


class LoadedCandidate:
    """The candidate's task, inside its process. `CandidateProcess.call` runs these methods there."""

    def __init__(self, file: Path) -> None:
        self._measuring = ExitStack()  # It stays open until the process ends.
        self._peak = self._measuring.enter_context(peak_memory())
        self._warnings = self._measuring.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", AccuracyWarning)

        self._task = load(file)
        self._tuning: Tuning = type(self._task).tuning
        self._tuning.prepare(self._task)

    def answer(self, item: Any, hint: Any) -> Any:
        """Return what the task's metric compares."""
        return self._tuning.answer(self._task, item, hint)

    def seconds_per_item(self, items: Sequence[Any], hints: Sequence[Any], throughput: bool) -> float:
        """Time the items, as often as it takes for the clock to mean something."""
        passes = 0
        start = time.perf_counter()
        while time.perf_counter() - start < _MIN_TIMING_SECONDS:
            self._tuning.run(self._task, items, hints, throughput)
            passes += 1
        seconds = time.perf_counter() - start
        wait_until_idle()  # An engine's threads spin for a while, and would slow the other candidate.
        return seconds / passes / len(items)

    def profile(self, items: Sequence[Any], hints: Sequence[Any]) -> Profile:
        """Run the items, and note where the time goes and which shapes each graph gets."""
        seconds: dict[str, float] = defaultdict(float)
        shapes: dict[str, list[dict[str, tuple[int, ...]]]] = defaultdict(list)
        start = time.perf_counter()
        last_event = start

        def note_run(role: str, inputs: Mapping[str, Any], outputs: object) -> None:
            nonlocal last_event
            seconds[role] += time.perf_counter() - last_event
            shapes[role].append({name: np.shape(value) for name, value in inputs.items()})
            last_event = time.perf_counter()

        with self._task.observing(note_run):
            for item, hint in zip(items, hints, strict=True):
                last_event = time.perf_counter()
                self._tuning.run(self._task, [item], [hint], False)
        total = time.perf_counter() - start

        return Profile(
            time_shares={role: spent / total for role, spent in seconds.items()},
            constant_shapes={role: calls[0] for role, calls in shapes.items() if calls.count(calls[0]) == len(calls)},
            batch_size=self._task.batch_size,
            has_fixed_input_size=self._tuning.has_fixed_input_size(self._task),
        )

    def calibrate(self, role: str, model: Path, items: Sequence[Any], float_share: float, output: Path) -> None:
        """Write one graph in int8, calibrated on what it gets for these items. The task is closed afterwards."""
        graph = Graph.load(model)
        collector = SampleCollector(role, graph.inputs)
        with self._task, self._task.observing(collector.observe):
            for item in items:
                self.answer(item, None)
        quantise(graph, collector.samples, float_share, output)

    def peak_memory_bytes(self) -> int:
        return self._peak[0]

    def accuracy_warnings(self) -> list[str]:
        """Return the distinct accuracy warnings so far."""
        caught = self._warnings or []
        return list(dict.fromkeys(str(one.message) for one in caught if issubclass(one.category, AccuracyWarning)))


class CandidateProcess:
    """Loads a deployment file in a new process, and keeps it loaded until `close`."""

    def __init__(self, file: Path) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with ExitStack() as stack:
            stack.callback(self.close)
            self._pool.submit(_load_in_process, file).result()
            stack.pop_all()

    def call(
        self,
        method: Callable[Concatenate[LoadedCandidate, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Run a method of `LoadedCandidate` in the process, and return its result."""
        result: Result = self._pool.submit(_call_in_process, method, *arguments, **keywords).result()
        return result

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


_candidate_of_this_process: LoadedCandidate | None = None


def _load_in_process(file: Path) -> None:
    global _candidate_of_this_process
    _candidate_of_this_process = LoadedCandidate(file)


def _call_in_process(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return method(_candidate_of_this_process, *arguments, **keywords)
