"""A model's counts and times since the server started, in the form of Triton's statistics."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

_NS_PER_SECOND = 10**9
_MAX_BATCH_SIZES = 256
"""Clients choose how many rows they send, so the sizes that are listed need a limit."""
_UNMEASURED = ("compute_input", "compute_output")
"""Triton times the copies to and from an engine. Here they are a part of `compute_infer`."""


@dataclass(frozen=True)
class FinishedRequest:
    """One request of a batch that has run."""

    item_count: int
    queue_seconds: float
    has_failed: bool


@dataclass
class _Duration:
    count: int = 0
    ns: int = 0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.ns += round(seconds * _NS_PER_SECOND)


class ModelStatistics:
    """The totals of one model. They go on through restarts and reloads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last_inference_ms = 0
        self._item_count = 0
        self._batch_count = 0
        self._durations = {name: _Duration() for name in ("success", "fail", "queue", "compute_infer")}
        self._durations_by_batch_size: dict[int, _Duration] = defaultdict(_Duration)

    def add_batch(self, requests: Sequence[FinishedRequest], seconds: float) -> None:
        """Count a batch that took this long in the worker."""
        answered_items = sum(request.item_count for request in requests if not request.has_failed)
        with self._lock:
            self._last_inference_ms = int(time.time() * 1000)
            for request in requests:
                self._durations["fail" if request.has_failed else "success"].add(request.queue_seconds + seconds)
                if not request.has_failed:
                    self._durations["queue"].add(request.queue_seconds)
                    self._durations["compute_infer"].add(seconds)
            if not answered_items:
                return
            self._item_count += answered_items
            self._batch_count += 1
            by_size = self._durations_by_batch_size
            if answered_items in by_size or len(by_size) < _MAX_BATCH_SIZES:
                by_size[answered_items].add(seconds)

    def as_json(self) -> dict[str, Any]:
        """Return the fields of an entry of `model_stats`, without the model's name and version."""
        with self._lock:
            inference_stats = {name: asdict(duration) for name, duration in self._durations.items()}
            inference_stats |= _zeros(*_UNMEASURED, "cache_hit", "cache_miss")
            batch_stats = [
                {"batch_size": size, "compute_infer": asdict(duration), **_zeros(*_UNMEASURED)}
                for size, duration in sorted(self._durations_by_batch_size.items())
            ]
            return {
                "last_inference": self._last_inference_ms,
                "inference_count": self._item_count,
                "execution_count": self._batch_count,
                "inference_stats": inference_stats,
                "batch_stats": batch_stats,
            }


def _zeros(*names: str) -> dict[str, Any]:
    return {name: asdict(_Duration()) for name in names}
