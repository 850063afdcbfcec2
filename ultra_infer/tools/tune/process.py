"""A candidate, loaded in a process of its own: there its memory can be measured, and its threads disturb no other."""

import collections
import multiprocessing
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from ultra_infer.base.errors import AccuracyWarning, UnsupportedError
from ultra_infer.base.machine import peak_memory
from ultra_infer.contract import registry
from ultra_infer.deploy.loading import load
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.timing import wait_until_idle
from ultra_infer.tools.tune.accuracy import GATES

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LEAST_ROUND_SECONDS = 0.25
_MOST_SAMPLES, _MOST_SAMPLE_BYTES = 64, 2**29


@dataclass(frozen=True)
class Survey:
    """What a pass over some inputs shows."""

    shares: dict[str, float]
    """By role, of the time. Preprocessing counts for the graph that follows it."""
    shapes: dict[str, dict[str, tuple[int, ...]]]
    """By role, where every call had the same."""
    batch_size: int
    same_size: bool
    """Whether every picture is brought to one size."""


class Loaded:
    """The side of a `Trial` in its own process."""

    def __init__(self, file: Path) -> None:
        self._stack = ExitStack()
        self._peak = self._stack.enter_context(peak_memory())
        self._warnings = self._stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", AccuracyWarning)
        self._task = load(file)
        if self._task.task == "generate":
            self._task.kept_sessions = 0  # A prompt that is timed again must be read again.
            self._task.warm_up()

    def answer(self, item: Any, expected: Any) -> Any:
        return GATES[self._task.task].answer(self._task, item, expected)

    def seconds(self, items: Sequence[Any], lengths: Sequence[int], together: bool) -> float:
        """For one item. `lengths` are those of a language model's answers."""
        task, passes, start = self._task, 0, time.perf_counter()
        configs = [GenerationConfig(max_new_tokens=max(n, 1), temperature=0, ignore_eos=True) for n in lengths]
        while time.perf_counter() - start < _LEAST_ROUND_SECONDS:
            if together:
                task.batch_predict(items, *[configs] * bool(configs))
            for index, item in enumerate(() if together else items):
                task.predict(item, *configs[index : index + 1])
            passes += 1
        spent = time.perf_counter() - start
        wait_until_idle()
        return spent / passes / len(items)

    def survey(self, items: Sequence[Any]) -> Survey:
        spent, seen = collections.defaultdict[str, float](float), collections.defaultdict[str, list[Any]](list)
        start = last = time.perf_counter()

        def note(role: str, inputs: Mapping[str, Any], outputs: object) -> None:
            nonlocal last
            spent[role] += time.perf_counter() - last
            seen[role].append({name: np.shape(value) for name, value in inputs.items()})
            last = time.perf_counter()

        with self._task._graphs.observing(note):
            for item in items:
                last = time.perf_counter()
                self.answer(item, None)
        shares = {role: seconds / (time.perf_counter() - start) for role, seconds in spent.items()}
        shapes = {role: calls[0] for role, calls in seen.items() if all(call == calls[0] for call in calls)}
        same_size = getattr(getattr(self._task, "_preprocess", None), "size", None) is not None
        return Survey(shares, shapes, self._task.batch_size, same_size)

    def calibrate(self, role: str, model: Path, items: Sequence[Any], share: float, path: Path) -> None:
        """Has the first backend that can do it write the role's graph in int8, but for a `share` at its start."""
        samples: list[dict[str, Array]] = []
        random = np.random.default_rng(0)

        def keep(ran: str, inputs: Mapping[str, Any], outputs: object) -> None:
            if ran == role:
                samples.append({info.name: np.array(inputs[info.name], info.dtype) for info in graph.inputs})
                size = sum(array.nbytes for sample in samples for array in sample.values())
                if len(samples) > (1 if size > _MOST_SAMPLE_BYTES else _MOST_SAMPLES):
                    del samples[random.integers(len(samples))]

        graph, reasons = Graph.load(model), list[str]()
        with self._task as task, task._graphs.observing(keep):
            for item in items:
                self.answer(item, None)
        if not samples:
            raise UnsupportedError("the inputs that calibrate never reach this graph")
        for name in registry.names():
            try:
                if registry.backend_class(name).quantise(graph, samples, _delicate(graph, share), path):
                    return
            except Exception as error:  # A tool that fails costs only its candidates.
                reasons.append(f"{name}: {error}")
        raise UnsupportedError("; ".join(reasons) or "no backend has a quantiser")

    def report(self) -> tuple[int, list[str]]:
        """The peak memory so far, and the warnings."""
        said = (str(one.message) for one in self._warnings or () if issubclass(one.category, AccuracyWarning))
        return self._peak[0], list(dict.fromkeys(said))


def _delicate(graph: Graph, share: float) -> set[str]:
    """Rounding costs most in the first layers, and from the last one on, where boxes and scores share a tensor."""
    nodes = graph.model.graph.node
    layers = [index for index, node in enumerate(nodes) if node.op_type in ("Conv", "Gemm", "MatMul")]
    if len(layers) < 2:
        raise UnsupportedError("it has too few layers to gain from int8")
    return {node.output[0] for node in (*nodes[: layers[int(len(layers) * share)]], *nodes[layers[-1] :])}


_here: list[Loaded] = []


def _load(file: Path) -> None:
    _here.append(Loaded(file))


def _call(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return method(_here[0], *arguments, **keywords)


class Trial:
    def __init__(self, file: Path) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with ExitStack() as stack:
            stack.callback(self.close)
            self._pool.submit(_load, file).result()
            stack.pop_all()

    def ask(
        self, method: Callable[Concatenate[Loaded, Arguments], Result], *args: Arguments.args, **more: Arguments.kwargs
    ) -> Result:
        result: Result = self._pool.submit(_call, method, *args, **more).result()
        return result

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
