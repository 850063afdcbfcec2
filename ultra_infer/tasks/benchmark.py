"""What a task tells `bench`: which precisions to try, and what to measure at each."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ultra_infer.base.machine import peak_memory
from ultra_infer.base.user_code import failing_the_load
from ultra_infer.contract.option import FLOAT_PRECISIONS
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.agreement import relative_error
from ultra_infer.runtime.timing import time_calls

_LATENCY_SHARE = 2 / 3
"""The share of the time that goes to single items. The rest goes to batches."""


@dataclass(frozen=True)
class Measurement:
    """What one process has found for one backend and precision."""

    backend: str
    precision: str
    figures: dict[str, Any]
    outputs: list[Array]
    """Its outputs for the probe, which are compared with the reference's."""


class Benchmark:
    """The defaults time `predict` and `batch_predict`, and compare the model's outputs with the reference's."""

    figures: tuple[str, ...] = (
        "load_seconds",
        "latency_ms",
        "latency_quartiles_ms",
        "items_per_second",
        "peak_memory_bytes",
        "error",
    )
    """The keys of a row, in order."""
    reference_precision: str | None = None
    """None is the model's own."""
    rebuilds_for_precision = False
    """Whether a precision makes another graph. That is built before the measuring begins."""

    def precisions(self, supported: Collection[str], reference: str) -> list[str | None]:
        """Return the precisions to measure on a backend that supports these. None is the model's own."""
        others = [precision for precision in FLOAT_PRECISIONS if precision in supported and precision != reference]
        return [None, *others]

    def default_item(self, task: Any) -> Any:
        """Return what is timed when the user gives no input."""
        with failing_the_load(f"{type(task).__name__}.example"):
            return task.example()

    def probe(self, reference: Any, item: Any) -> Any:
        """Return the input on which every candidate's error is measured."""
        return item

    def outputs(self, task: Any, probe: Any) -> list[Array]:
        """Return the numbers that are compared."""
        outputs: list[Array] = task.raw_outputs(probe)
        return outputs

    def errors(self, outputs: list[Array], expected: list[Array]) -> Mapping[str, float | None]:
        """Return the figures that say how far a candidate is from the reference. None means that nothing was run."""
        return {"error": relative_error(outputs, expected) if expected else None}

    def measure(self, load: Callable[[], Any], item: Any, probe: Any, seconds: float) -> Measurement:
        """Load the task and time it for about `seconds`. This runs in a process of its own."""
        start = time.perf_counter()
        with peak_memory() as peak, load() as task:
            load_seconds = time.perf_counter() - start
            outputs = self.outputs(task, probe)
            latency = time_calls(lambda: task.predict(item), seconds * _LATENCY_SHARE)

            batch = [item] * task.batch_size
            task.batch_predict(batch)  # An engine compiles for each new batch size.
            batch_time = time_calls(lambda: task.batch_predict(batch), seconds * (1 - _LATENCY_SHARE), at_least=2)
            backend, precision = task.backend_name, task.precision

        figures = {
            "load_seconds": load_seconds,
            "latency_ms": latency.median * 1e3,
            "latency_quartiles_ms": (latency.low * 1e3, latency.high * 1e3),
            "items_per_second": len(batch) / batch_time.median,
            "peak_memory_bytes": peak[0],
        }
        return Measurement(backend, precision, figures, outputs)
