"""Timing a call on a machine that is busy with other things."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """Seconds for one call."""

    low: float
    """The first quartile. Other work only ever adds time, so this is the steadiest figure to rank by."""
    median: float
    high: float
    runs: int


def time_calls(call: Callable[[], object], seconds: float, at_least: int = 3) -> Timing:
    """Repeats a call that is already warm for about `seconds`."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < max(at_least, 2) or (time.perf_counter() < deadline and len(times) < 2000):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(low, median, high, len(times))


def wait_until_idle(limit: float = 1.0) -> None:
    """Waits for this process's other threads to stop spinning, as an engine's pool does after a call."""
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return
