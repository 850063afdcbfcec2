"""Measuring one deployment on each backend and precision, each in a process of its own."""

import multiprocessing
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from typing import Any

from ultra_infer.base.errors import BackendUnavailableError, UnsupportedError
from ultra_infer.base.machine import peak_memory
from ultra_infer.base.progress import progress
from ultra_infer.contract.option import FLOAT_PRECISIONS
from ultra_infer.deploy.description import describe
from ultra_infer.deploy.loading import load
from ultra_infer.deploy.plan import make_plan
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.agreement import relative_error
from ultra_infer.runtime.selection import Candidate, candidates
from ultra_infer.runtime.timing import time_calls

REFUSED = (BackendUnavailableError, UnsupportedError, BrokenProcessPool)


@dataclass(frozen=True)
class Measurement:
    backend: str
    precision: str
    load_seconds: float | None = None
    latency_ms: float | None = None
    """The median for one item, pre- and post-processing included."""
    latency_quartiles_ms: tuple[float, float] | None = None
    items_per_second: float | None = None
    """Through `batch_predict`."""
    peak_memory_bytes: int | None = None
    error: float | None = None
    """The relative error against the best-ranked backend at the model's own precision."""
    refused: str | None = None


def bench(
    source: str, overrides: Mapping[str, Any], read_item: Callable[[str], Any] | None, seconds: float
) -> list[Measurement]:
    """An override of backend or precision narrows the comparison.

    `read_item` gets the task's kind of item. Without it, the task's example is timed.
    """
    ranked, baseline = rivals(source, overrides)
    with load(source, **{**overrides, "backend": baseline, "precision": None}) as task:
        item = read_item(task.takes) if read_item else task.example()
        expected, stored = task.raw_outputs(item), task.precision
    settings: list[tuple[str, str | None]] = []
    for one in ranked:
        others = [name for name in FLOAT_PRECISIONS if name in one.support.precisions and name != stored]
        wanted = [overrides["precision"]] if overrides.get("precision") else [None, *others]
        settings += [(one.name, precision) for precision in wanted]
    rows = []
    with progress("Measuring", len(settings)) as advance:
        for backend, precision in settings:
            chosen = {**overrides, "backend": backend, "precision": precision}
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    row, outputs = pool.submit(_measure, source, chosen, item, seconds).result()
                rows.append(replace(row, error=relative_error(outputs, expected)))
            except REFUSED as error:
                rows.append(Measurement(backend, precision or stored, refused=str(error)))
            advance(1)
    return rows


def rivals(source: str, overrides: Mapping[str, Any]) -> tuple[list[Candidate], str | None]:
    """The backends to measure, and the one to judge them by: None is the best-ranked."""
    option = next(iter(make_plan(describe(source, overrides)).graphs.values())).snapshot()
    # A file's own backend is one rival among the others, unless it is one that runs only when named.
    named = overrides.get("backend") or (option.backend if candidates(option)[0].support.rank is None else None)
    ranked = candidates(replace(option, backend=named).snapshot())
    return ranked, named if ranked[0].support.rank is None else None


def _measure(source: str, overrides: dict[str, Any], item: Any, seconds: float) -> tuple[Measurement, list[Array]]:
    start = time.perf_counter()
    with peak_memory() as peak, load(source, **overrides) as task:
        loading = time.perf_counter() - start
        outputs = task.raw_outputs(item)
        one = time_calls(lambda: task.predict(item), seconds * 2 / 3)
        batch = [item] * task.batch_size
        task.batch_predict(batch)
        many = time_calls(lambda: task.batch_predict(batch), seconds / 3, at_least=2)
        quartiles = (one.low * 1e3, one.high * 1e3)
        row = Measurement(task.backend_name, task.precision, loading, one.median * 1e3, quartiles)
    return replace(row, items_per_second=len(batch) / many.median, peak_memory_bytes=peak[0]), outputs
