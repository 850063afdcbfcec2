"""The models that one server holds, from loading to closing."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ultra_infer.base.errors import ConfigError, suggest
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.loading import load_description
from ultra_infer.deploy.serve_settings import ServeSettings
from ultra_infer.serving.batcher import Batcher
from ultra_infer.serving.metrics import Metrics
from ultra_infer.serving.replies import Refusal
from ultra_infer.serving.work import work_for

_HELD_BYTES = 2**30


@dataclass(frozen=True)
class Model:
    """A deployment that is loaded and warm."""

    description: Description
    name: str
    task: Any
    queue: Batcher

    @property
    def limits(self) -> ServeSettings:
        return self.description.settings.serve


class Service:
    def __init__(self, descriptions: Sequence[Description], api_key: str | None = None) -> None:
        self.descriptions = by_name(descriptions)
        self.api_key, self.metrics = api_key, Metrics()
        self.models: dict[str, Model] = {}
        self.stopping = False
        self.largest_body = max(one.settings.serve.max_body_bytes for one in descriptions)
        self.room_for_bodies = max(_HELD_BYTES, self.largest_body)
        """What is left of the memory for the bodies of all requests under way."""
        self._aliases = {
            str(one.settings.model): name for name, one in self.descriptions.items() if not one.origin.document
        }
        self._opened = ExitStack()

    @property
    def is_ready(self) -> bool:
        return len(self.models) == len(self.descriptions) and not self.stopping

    def load(self) -> None:
        for name, description in self.descriptions.items():
            task = self._opened.enter_context(load_description(description))
            task.warm_up()
            queue = Batcher(name, work_for(task, description), description.settings.serve, self.metrics)
            self._opened.callback(queue.close)
            self.models[name] = Model(description, name, task, queue)

    def find(self, name: str) -> Model:
        """A model that was given by its hub id answers to that too."""
        name = name if name in self.descriptions else self._aliases.get(name, name)
        if name not in self.descriptions:
            message = f"there is no model {name!r:.200}. {suggest(name[:200], self.descriptions)}"
            raise Refusal(404, message, "model_not_found", "model")
        if name not in self.models:
            raise Refusal(503, f"{name} is still loading. Try again.", "model_loading")
        return self.models[name]

    def close(self) -> None:
        self._opened.close()


def by_name(descriptions: Sequence[Description]) -> dict[str, Description]:
    named: dict[str, Description] = {}
    for description in descriptions:
        if named.setdefault(description.name, description) is not description:
            raise ConfigError(f"two deployments are called {description.name!r}. Give one of them another `name`.")
    if not named:
        raise ConfigError("there is nothing to serve. Give at least one deployment.")
    return named
