"""What all requests to one server share."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ultra_infer.base.errors import ConfigError, suggest
from ultra_infer.deploy.description import Description
from ultra_infer.serving.access import AccessPolicy
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.metrics import ServerMetrics
from ultra_infer.serving.model_slot import ModelSlot, ServedSource
from ultra_infer.serving.request_ids import put_request_ids_in_log
from ultra_infer.serving.served_model import ServedModel

_BODY_BUDGET_BYTES = 2**30
"""The memory for the bodies of all requests under way, unless a model allows a single body that is larger."""


class ModelService:
    """A server's models, its rules of access, its metrics and its memory for bodies.

    It can answer probes as soon as it is made. `load` then adds the models one by one.
    """

    def __init__(self, sources: Sequence[ServedSource], access: AccessPolicy) -> None:
        put_request_ids_in_log()
        descriptions = descriptions_by_name([source.description for source in sources])
        self.access = access
        self.metrics = ServerMetrics(descriptions)
        self.slots = {source.description.name: ModelSlot(source, self.metrics) for source in sources}
        self.stopping = False
        self._held_body_bytes = 0

        # A model that was given with no YAML file also answers to its source, such as its full hub id.
        self._names_by_source = {
            str(description.settings.model): name
            for name, description in descriptions.items()
            if not description.origin.document
        }

    @property
    def is_ready(self) -> bool:
        """Whether every model that was not unloaded can answer now, and the server is not stopping."""
        return all(slot.is_ready or slot.is_unloaded for slot in self.slots.values()) and not self.stopping

    @property
    def max_body_bytes(self) -> int:
        """The largest body that any model takes. It is the limit for a route whose model is named in the body."""
        return max(slot.description.settings.serve.max_body_bytes for slot in self.slots.values())

    @property
    def longest_timeout(self) -> float:
        """The largest `serve.timeout_s` of any model."""
        return max(slot.description.settings.serve.timeout_s for slot in self.slots.values())

    def load(self) -> None:
        """Load and warm up each model."""
        for slot in self.slots.values():
            slot.load_first()

    def loaded_models(self) -> list[ServedModel]:
        """Return the models that are loaded."""
        return [model for slot in self.slots.values() if (model := slot.model)]

    def find_slot(self, name: str) -> ModelSlot:
        """Return the place of the model with this name or source, or raise a 404."""
        slot = self.slots.get(name) or self.slots.get(self._names_by_source.get(name, name))
        if slot is None:
            message = f"there is no model {name!r:.200}. {suggest(name[:200], self.slots)}"
            raise RequestError(404, message, "model_not_found", "model")
        return slot

    def reserve_body_memory(self, size: int) -> None:
        """Count more bytes against the memory for all bodies, or raise a 503. Only the event loop calls this."""
        total = self._held_body_bytes + size
        if total > _BODY_BUDGET_BYTES and total > self.max_body_bytes:
            message = "the server holds as many request bodies as it has room for. Try again."
            raise RequestError(503, message, "overloaded")
        self._held_body_bytes = total

    def release_body_memory(self, size: int) -> None:
        self._held_body_bytes -= size

    def check_not_stopping(self) -> None:
        """Raise a 503 once the server has been asked to stop."""
        if self.stopping:
            raise RequestError(503, "the server is stopping", "stopping")

    def begin_stopping(self) -> None:
        """Take no more work, and abandon the loads that are under way."""
        self.stopping = True
        for slot in self.slots.values():
            slot.stop_loading()

    def close(self) -> None:
        """End the workers."""
        with ThreadPoolExecutor(len(self.slots)) as pool:
            list(pool.map(ModelSlot.close, self.slots.values()))


def descriptions_by_name(descriptions: Sequence[Description]) -> dict[str, Description]:
    """Return the deployments by their names. There must be at least one, and no two may share a name."""
    by_name: dict[str, Description] = {}
    for description in descriptions:
        first_of_its_name = by_name.setdefault(description.name, description)
        if first_of_its_name is not description:
            raise ConfigError(f"two deployments are called {description.name!r}. Give one of them another `name`.")
    if not by_name:
        raise ConfigError("there is nothing to serve. Give at least one deployment.")
    return by_name
