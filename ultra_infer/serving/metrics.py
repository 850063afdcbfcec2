"""The Prometheus metrics that the route /metrics reports."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ultra_infer.runtime.verifying.verdict import STATUSES, Verification
from ultra_infer.serving.statistics import ModelStatistics

logger = logging.getLogger(__name__)

_SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class ServerMetrics:
    """The metrics of one server, in a registry of their own.

    A label must never hold text that a client sent, or else a client could add any number of time series.
    """

    def __init__(self, model_names: Iterable[str]) -> None:
        self.statistics = {name: ModelStatistics() for name in model_names}
        """What Triton's statistics route reports."""
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

        self.requests = Counter(
            "ultra_infer_requests",
            "Requests that have ended.",
            ["model", "route", "status"],
            registry=self.registry,
        )
        self.request_seconds = Histogram(
            "ultra_infer_request_seconds",
            "From a successful request's start to its last byte.",
            ["model", "route"],
            registry=self.registry,
            buckets=_SECONDS_BUCKETS,
        )
        self.queue_seconds = Histogram(
            "ultra_infer_queue_seconds",
            "Seconds that a request waited in the model's queue.",
            ["model"],
            registry=self.registry,
            buckets=_SECONDS_BUCKETS,
        )
        self.batch_size = Histogram(
            "ultra_infer_batch_size",
            "The number of items in each batch.",
            ["model"],
            registry=self.registry,
            buckets=_BATCH_SIZE_BUCKETS,
        )
        self.requests_waiting = Gauge(
            "ultra_infer_requests_waiting",
            "Requests in the queue.",
            ["model"],
            registry=self.registry,
        )
        self.requests_running = Gauge(
            "ultra_infer_requests_running",
            "Requests that the model is running.",
            ["model"],
            registry=self.registry,
        )
        self.tokens = Counter(
            "ultra_infer_tokens",
            "Tokens, by their kind: prompt or generated.",
            ["model", "kind"],
            registry=self.registry,
        )
        self.worker_restarts = Counter(
            "ultra_infer_worker_restarts",
            "Worker processes that have died, by the cause: crash or timeout.",
            ["model", "cause"],
            registry=self.registry,
        )
        self.reloads = Counter(
            "ultra_infer_reloads",
            "Requests to load a model again, by their outcome: loaded or failed.",
            ["model", "outcome"],
            registry=self.registry,
        )
        self.model_ready = Gauge(
            "ultra_infer_model_ready",
            "1 while the model has a worker that is loaded and alive, and else 0.",
            ["model"],
            registry=self.registry,
        )
        self.worker_memory = Gauge(
            "ultra_infer_worker_memory_bytes",
            "The resident memory of the model's worker process.",
            ["model"],
            registry=self.registry,
        )
        self._verification = Gauge(
            "ultra_infer_verification",
            "1 for the status of the model's verification, and 0 for the others. All are 0 without a verdict.",
            ["model", "status"],
            registry=self.registry,
        )

        for name in self.statistics:  # A counter that appears with the value 1 would not show as an increase.
            self.worker_restarts.labels(name, "crash")
            self.worker_restarts.labels(name, "timeout")

    def record_request(self, model: str, route: str, status: int, seconds: float) -> None:
        """Count a request that has ended, and give it a line in the verbose log."""
        self.requests.labels(model, route, status).inc()
        if status == 200:
            self.request_seconds.labels(model, route).observe(seconds)
        logger.info("%s%s: %d in %.1f ms", route, model and f" of {model}", status, seconds * 1000)

    def watch_verification(self, model: str, current: Callable[[], Verification | None]) -> None:
        """Report a model's verdict as `current` gives it at each scrape, since a later check may change it."""

        def has_status(status: str) -> bool:
            verification = current()
            return verification is not None and verification.status == status

        for status in STATUSES:
            self._verification.labels(model, status).set_function(partial(has_status, status))
