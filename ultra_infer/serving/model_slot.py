"""A deployment's place in the server, through loading, reloading and unloading."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from ultra_infer.base.errors import ConfigError, ModelError
from ultra_infer.base.processes.parent import ChildEndedError
from ultra_infer.deploy.description import Description
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.metrics import ServerMetrics
from ultra_infer.serving.request_ids import current_request_id
from ultra_infer.serving.served_model import ServedModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedSource:
    """A deployment that the server was started with."""

    description: Description
    read_again: Callable[[], Description] | None = None
    """It describes the deployment as its files are now. Without it, a reload keeps the settings."""


class ModelSlot:
    """Holds the model that answers to one name. One load or unload runs at a time, and requests never wait for it."""

    def __init__(self, source: ServedSource, metrics: ServerMetrics) -> None:
        self.description = source.description
        self.name = source.description.name
        self.model: ServedModel | None = None
        self.is_unloaded = False
        """Whether a client has asked for the model to be absent."""
        self._read_again = source.read_again
        self._metrics = metrics

        self._changing = threading.Lock()
        """It is held for a whole load or unload."""
        self._switching = threading.Lock()
        """It is held only for a moment, while the attributes below and `model` are used."""
        self._open_models: set[ServedModel] = set()
        """Beside the one that serves, one may be loading, and older ones may be finishing their requests."""
        self._loading: ServedModel | None = None
        self._is_stopping = False

        metrics.model_ready.labels(self.name).set_function(lambda: self.is_ready)
        metrics.worker_memory.labels(self.name).set_function(self._memory_bytes)
        metrics.watch_verification(self.name, lambda: model.status.verification if (model := self.model) else None)

    @property
    def is_ready(self) -> bool:
        model = self.model
        return model is not None and model.worker.is_ready

    def state(self) -> tuple[str, str]:
        """Return the state in Triton's words, and the reason if that is not READY."""
        model = self.model
        if model is None:
            if self.is_unloaded and not self._loading:
                return "UNAVAILABLE", "unloaded"
            return "LOADING", ""
        if model.worker.is_ready:
            return "READY", ""
        return "UNAVAILABLE", model.worker.restart_error or "its worker process is being restarted"

    def hold_model(self) -> ServedModel:
        """Return the model, which the caller must release. Raise a 503 if there is none."""
        with self._switching:
            if self.model:
                self.model.hold()
                return self.model
        if self.is_unloaded:
            raise RequestError(503, f"{self.name} has been unloaded", "model_unloaded")
        raise RequestError(503, f"{self.name} is still loading. Try again.", "model_loading")

    def load_first(self) -> None:
        """Load the model at the server's start, unless a client has loaded or unloaded it already."""
        with self._changing:
            if self.model is None and not self.is_unloaded:
                self._load(self.description, has_deadline=False)

    def reload(self) -> None:
        """Read the deployment again, load it beside the present model, and switch. If that fails, nothing changes."""
        with self._changing:
            try:
                self._load(self._describe_again(), has_deadline=True)
            except Exception as error:
                self._metrics.reloads.labels(self.name, "failed").inc()
                reason = "the server is stopping" if self._is_stopping else error
                logger.warning("%s could not be reloaded: %s", self.name, reason)
                raise
            self._metrics.reloads.labels(self.name, "loaded").inc()

    def unload(self) -> None:
        """Take no more requests. The worker ends once it has answered those that it has."""
        with self._changing:
            self._switch_to(None)

    def stop_loading(self) -> None:
        """Abandon a load that is under way, and refuse further ones."""
        with self._switching:
            self._is_stopping = True
            loading = self._loading
        if loading:
            loading.close()

    def close(self) -> None:
        """End every worker now."""
        self.stop_loading()
        for model in list(self._open_models):
            model.close()

    def _describe_again(self) -> Description:
        description = self._read_again() if self._read_again else self.description
        if description.name != self.name:
            raise ConfigError(f"its `name` is now {description.name!r}. A new name needs a restart of the server.")
        return description

    def _load(self, description: Description, has_deadline: bool) -> None:
        model = ServedModel(description, self._metrics)
        with self._switching:
            if self._is_stopping:
                raise ModelError("the server is stopping")
            self._loading = model
            self._open_models.add(model)
        try:
            model.start(has_deadline)
            if self.model:
                _check_successor(self.model, model)
            self.description = description
            self._switch_to(model)
        except BaseException:
            self._retire(model)
            raise
        finally:
            self._loading = None

    def _switch_to(self, model: ServedModel | None) -> None:
        with self._switching:
            old_model, self.model = self.model, model
            self.is_unloaded = model is None
            self._loading = None
        if old_model:
            threading.Thread(target=self._retire, args=(old_model,), name=self.name, daemon=True).start()

    def _retire(self, model: ServedModel) -> None:
        model.close_when_released()
        self._open_models.discard(model)

    def _memory_bytes(self) -> int:
        return sum(model.worker.memory_bytes for model in list(self._open_models))


def _check_successor(old: ServedModel, new: ServedModel) -> None:
    """Raise a ModelError if the new model fails where the old one did not."""
    if new.facts.warm_up_error and not old.facts.warm_up_error:
        raise ModelError(f"it fails on its example: {new.facts.warm_up_error}")

    # A bare model with dynamic axes has no example, so it is warmed up and verified on the last real inputs.
    if old.last_inputs is None or new.facts.api != old.facts.api:
        return
    try:
        (answer,) = new.worker.run([current_request_id()], [old.last_inputs])
    except ChildEndedError as error:
        raise ModelError(f"its worker process {error} on the inputs of the last request") from None
    # A 4xx only shows that the new model takes other inputs.
    if isinstance(answer, RequestError) and answer.status >= 500:
        raise ModelError(f"it fails on the inputs of the last request: {answer}")
    if not isinstance(answer, RequestError):
        new.last_inputs = old.last_inputs
