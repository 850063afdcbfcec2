"""One load of a deployment: its worker, its queue, and the requests that are using them."""

import threading
from typing import Any

from ultra_infer.deploy.description import Description
from ultra_infer.deploy.serve_settings import ServeSettings
from ultra_infer.serving.batcher import RequestBatcher
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.metrics import ServerMetrics
from ultra_infer.serving.supervisor import WorkerSupervisor, restarting_error
from ultra_infer.serving.worker.facts import EngineStatus, TaskFacts

_ROUTE_BY_API = {
    "tensors": "/v2/models/{}/infer",
    "chat": "/v1/chat/completions",
    "embeddings": "/v1/embeddings",
    "ranking": "/v1/rerank",
    "transcription": "/v1/audio/transcriptions",
    "predict": "/v1/models/{}/predict",
}


class ServedModel:
    """A deployment's worker and its queue.

    Each request calls `hold` when it finds the model, and `release` when it ends. A reload closes the old model only
    once nothing holds it.
    """

    queue: RequestBatcher

    def __init__(self, description: Description, metrics: ServerMetrics) -> None:
        self.description = description
        self.name = description.name
        self.worker = WorkerSupervisor(description, metrics)
        self.last_inputs: Any = None
        """The inputs that a bare model last answered, if they are kept for a reload to be tried on."""
        self._metrics = metrics
        self._holders = 0
        self._holders_changed = threading.Condition()

    @property
    def facts(self) -> TaskFacts:
        return self.worker.facts

    @property
    def status(self) -> EngineStatus:
        return self.worker.status

    @property
    def limits(self) -> ServeSettings:
        """The settings under the deployment's `serve` key."""
        return self.description.settings.serve

    def start(self, has_deadline: bool) -> None:
        """Load the model and warm it up, and start its queue."""
        self.worker.start(has_deadline)
        self.queue = RequestBatcher(self.name, self.worker, self.limits, self._metrics)

    def check_can_run(self, api: str) -> None:
        """Raise unless the task speaks an API, and a request would have its turn."""
        if not self.facts.speaks(api):
            route = _ROUTE_BY_API[self.facts.api].format(self.name)
            raise RequestError(400, f"the task of {self.name} is {self.facts.task}. Post to {route}.", param="model")
        if self.worker.restart_error:
            raise restarting_error(self.name)
        self.queue.check_room()

    def hold(self) -> None:
        """Keep the model open until `release`."""
        with self._holders_changed:
            self._holders += 1

    def release(self) -> None:
        with self._holders_changed:
            self._holders -= 1
            self._holders_changed.notify_all()

    def close_when_released(self) -> None:
        """Wait until no request holds the model, and close it."""
        with self._holders_changed:
            self._holders_changed.wait_for(lambda: self._holders == 0)
        self.close()

    def close(self) -> None:
        """End the worker and the queue now."""
        if hasattr(self, "queue"):
            self.queue.close()
        self.worker.close()
