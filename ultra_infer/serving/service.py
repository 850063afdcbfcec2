"""The models that one server holds, from loading to closing."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from ultra_infer.base.errors import ConfigError, suggest
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.loading import load_description
from ultra_infer.deploy.serve_settings import ServeSettings
from ultra_infer.serving.batcher import RequestBatcher
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.metrics import ServerMetrics
from ultra_infer.serving.work import runner_for

_APIS_WITH_PREDICT = ("ranking", "transcription")
"""A task of one of these also answers at the predict route."""

_BODY_BUDGET_BYTES = 2**30
"""The memory for the bodies of all requests under way, unless a model allows a single body that is larger."""


@dataclass(frozen=True)
class ServedModel:
    """A deployment that is loaded and warmed up, with the queue that its requests wait in."""

    description: Description
    name: str
    task: Any
    """A `Task`, which has further methods according to its `api`."""
    queue: RequestBatcher

    @property
    def limits(self) -> ServeSettings:
        """The settings under the deployment's `serve` key."""
        return self.description.settings.serve

    def speaks(self, api: str) -> bool:
        """Return whether the routes of an API take this model."""
        return bool(self.task.api == api or (api == "predict" and self.task.api in _APIS_WITH_PREDICT))


class ModelService:
    """What all requests to a server share: its models, its API key, its metrics and its memory for bodies.

    It can answer probes as soon as it is made. `load` then adds the models one by one.
    """

    def __init__(self, descriptions: Sequence[Description], api_key: str | None = None) -> None:
        self.descriptions = descriptions_by_name(descriptions)
        self.api_key = api_key
        self.metrics = ServerMetrics()
        self.models: dict[str, ServedModel] = {}
        """The models that have been loaded so far, by name."""
        self.stopping = False

        self.max_body_bytes = max(description.settings.serve.max_body_bytes for description in descriptions)
        """The largest body that any model takes. It is the limit for a route whose model is named in the body."""
        self.free_body_bytes = max(_BODY_BUDGET_BYTES, self.max_body_bytes)
        """What is left of the memory for the bodies of all requests under way."""

        # A model that was given with no YAML file also answers to its source, such as its full hub id.
        self._names_by_source = {
            str(description.settings.model): name
            for name, description in self.descriptions.items()
            if not description.origin.document
        }
        self._resources = ExitStack()

    @property
    def is_ready(self) -> bool:
        """Whether every model is loaded, and the server is not stopping."""
        return len(self.models) == len(self.descriptions) and not self.stopping

    def load(self) -> None:
        """Load and warm up each model, and start its queue."""
        for name, description in self.descriptions.items():
            task = self._resources.enter_context(load_description(description))
            task.warm_up()
            self.metrics.watch_verification(name, partial(getattr, task, "verification"))
            queue = RequestBatcher(name, runner_for(task, description), description.settings.serve, self.metrics)
            self._resources.callback(queue.close)
            self.models[name] = ServedModel(description, name, task, queue)

    def loaded_models(self) -> list[ServedModel]:
        """Return the models that are loaded. The list is a copy, since another thread may be loading more."""
        return list(self.models.values())

    def find_model(self, name: str) -> ServedModel:
        """Return the model of this name or source. An unknown one is a 404, and one that is loading a 503."""
        if name not in self.descriptions:
            name = self._names_by_source.get(name, name)
        if name not in self.descriptions:
            message = f"there is no model {name!r:.200}. {suggest(name[:200], self.descriptions)}"
            raise RequestError(404, message, "model_not_found", "model")
        if name not in self.models:
            raise RequestError(503, f"{name} is still loading. Try again.", "model_loading")
        return self.models[name]

    def close(self) -> None:
        """Finish the queued requests, and free the models."""
        self._resources.close()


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
