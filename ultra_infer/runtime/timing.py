"""Functions that time a call on a machine that is busy with other things."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

_MIN_RUNS = 2
"""Quartiles cannot be computed from fewer."""
_MAX_RUNS = 2000

# The process counts as idle once it uses less than a tenth of a core over one interval.
_IDLE_INTERVAL_SECONDS = 0.02
_IDLE_CPU_SECONDS = 0.002


@dataclass(frozen=True)
class Timing:
    """The seconds that one call takes, over several runs."""

    low: float
    """The first quartile. Other work only ever adds time, so this is the steadiest figure to rank by."""
    median: float
    high: float
    """The third quartile."""
    runs: int


def time_calls(call: Callable[[], object], seconds: float, at_least: int = 3) -> Timing:
    """Repeat a call for about `seconds`, and `at_least` so many times. The caller must have warmed it up."""
    min_runs = max(at_least, _MIN_RUNS)
    deadline = time.perf_counter() + seconds
    durations = [_time_once(call) for _ in range(min_runs)]
    while time.perf_counter() < deadline and len(durations) < _MAX_RUNS:
        durations.append(_time_once(call))
    low, median, high = statistics.quantiles(durations, n=4, method="inclusive")
    return Timing(low, median, high, len(durations))


def _time_once(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def wait_until_idle(limit: float = 1.0) -> None:
    """Wait up to `limit` seconds for this process to go idle. An engine's threads spin for a while after a call."""
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        cpu_seconds_before = time.process_time()
        time.sleep(_IDLE_INTERVAL_SECONDS)
        if time.process_time() - cpu_seconds_before < _IDLE_CPU_SECONDS:
            return
