"""What a request over HTTP and a call over gRPC have in common: the model that it holds, and its share of memory."""

from contextlib import ExitStack

from ultra_infer.serving.bodies import check_body_size
from ultra_infer.serving.model_slot import ModelSlot
from ultra_infer.serving.served_model import ServedModel
from ultra_infer.serving.service import ModelService


class Exchange:
    """The state of one request, from its first byte to the last byte of its reply."""

    def __init__(self, service: ModelService) -> None:
        self.service = service
        self.cleanup = ExitStack()
        """Its callbacks run when the request ends, however it does."""
        self.model_name = ""
        """The `model` label of the request's metrics. It stays empty unless the request names a model that exists."""
        self._body_bytes = 0

    def find_slot(self, name: str) -> ModelSlot:
        """Return a deployment's place by its name, whether or not it is loaded."""
        slot = self.service.find_slot(name)
        self.model_name = slot.name
        return slot

    def find_model(self, name: str, api: str | None = None) -> ServedModel:
        """Return a model by name. It stays open until the request ends.

        A handler that will run the model gives the `api` of its route. The task must then speak that API, its queue
        must have room, and a body that has been read already must be within its limit.
        """
        model = self.find_slot(name).hold_model()
        self.cleanup.callback(model.release)
        if api is not None:
            model.check_can_run(api)
            check_body_size(self._body_bytes, model.limits.max_body_bytes)
        return model

    def reserve_memory(self, size: int, limit: int) -> None:
        """Count `size` more bytes against this body's limit, and against the server's memory for all bodies."""
        check_body_size(self._body_bytes + size, limit)
        self.service.reserve_body_memory(size)
        self._body_bytes += size

    def release_memory(self) -> None:
        """Give back all that `reserve_memory` has counted."""
        self.service.release_body_memory(self._body_bytes)
        self._body_bytes = 0
