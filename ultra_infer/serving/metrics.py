"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    """A label never holds a client's text, so no client can add a series."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "ultra_infer_requests", "Requests that have ended.", ["model", "route", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "ultra_infer_request_seconds",
            "From a successful request's start to its last byte.",
            ["model", "route"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.queue_seconds = Histogram(
            "ultra_infer_queue_seconds", "Time spent waiting.", ["model"], registry=registry, buckets=_SECONDS
        )
        self.batch_size = Histogram(
            "ultra_infer_batch_size", "Items that ran together.", ["model"], registry=registry, buckets=_SIZES
        )
        self.waiting = Gauge("ultra_infer_requests_waiting", "Requests in the queue.", ["model"], registry=registry)
        self.running = Gauge("ultra_infer_requests_running", "Requests on the model.", ["model"], registry=registry)
        self.tokens = Counter("ultra_infer_tokens", "Tokens read and generated.", ["model", "kind"], registry=registry)
