"""A deployment with everything found, imported and built. No engine is loaded yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ultra_infer.base.cache_pins import CachePins
from ultra_infer.base.errors import ConfigError, suggest
from ultra_infer.base.importing import Code
from ultra_infer.base.schema_paths import paths_in
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.schema import DeploymentSettings
from ultra_infer.media.custom_steps import CustomStep
from ultra_infer.media.steps import Step
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.pipeline import nested_role
from ultra_infer.tasks.registry import TaskType


@dataclass(frozen=True)
class Deployment:
    """What `resolve` makes of a description. The loader opens it, and the tools read it."""

    description: Description
    task: TaskType
    graphs: Mapping[str, RuntimeOption]
    """Its own graphs, by role."""
    uses: Mapping[str, "Deployment"]
    folder: ModelFolder | None
    """Where the model's own configs are, if it came with any."""
    rebuildable_roles: tuple[str, ...]
    """The graphs that a model family has built, and could build again with weights of another precision."""
    labels: list[str] | None
    preprocess: Sequence[Step | CustomStep] | None
    options: Mapping[str, Any]
    """The deployment's `options`, with full paths."""
    model_options: Mapping[str, Any]
    """The options that the model's own files give."""
    cache_pins: CachePins = field(default_factory=CachePins)
    """They keep its files in the cache, and those of the deployments that it uses."""

    @property
    def settings(self) -> DeploymentSettings:
        return self.description.settings

    @property
    def decoder_role(self) -> str | None:
        """The role of its own graph that holds a KV cache, if it has one."""
        return self.task.cls.conventions.decoder_role(self.graphs)

    @property
    def has_dumps(self) -> bool:
        return bool(self.settings.dumps) or any(use.has_dumps for use in self.uses.values())

    def owners(self) -> dict[str, tuple["Deployment", str]]:
        """Return the deployment that each graph belongs to, and its role there. Those of `uses` are `NAME/ROLE`."""
        owners = {role: (self, role) for role in self.graphs}
        for name, use in self.uses.items():
            owners |= {nested_role(name, role): owner for role, owner in use.owners().items()}
        return owners

    def all_graphs(self) -> dict[str, RuntimeOption]:
        """Return its own graphs and those of the deployments that it uses."""
        return {role: owner.graphs[own_role] for role, (owner, own_role) in self.owners().items()}

    def find_role(self, role: str) -> str:
        """Return the key in `all_graphs` that a --graph flag means. A used deployment's name means its first graph."""
        roles = list(self.all_graphs())
        if role in roles:
            return role
        for candidate in roles:
            if candidate.startswith(nested_role(role, "")):
                return candidate
        raise ConfigError(f"there is no graph {role!r}. {suggest(role, roles)}")

    def all_options(self) -> dict[str, Any]:
        """Return its options over those of the model's that the task has."""
        fields = self.task.cls.Options.model_fields
        return {name: value for name, value in self.model_options.items() if name in fields} | dict(self.options)

    def option_files(self) -> list[Path]:
        """Return the paths that the options of its task and of its custom steps name."""
        paths = paths_in(self.task.cls.Options, self.all_options())
        for step in self.preprocess or ():
            if isinstance(step, CustomStep):
                paths += paths_in(step.schema, step.settings)
        return paths

    def task_files(self) -> list[str]:
        """Return the names of the further files in `folder` that decide the task's results."""
        return self.task.cls.conventions.task_files(self.folder) if self.folder else []

    def code(self) -> list[Code]:
        """Return its task and its custom steps."""
        steps = [step.code for step in self.preprocess or () if isinstance(step, CustomStep)]
        return [self.task.code, *steps]
