"""How a task's models are recognised and laid out. The loader asks these questions, and knows no task."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import suggest
from ultra_infer.base.settings import SettingError
from ultra_infer.models.recipes import ExportRecipe
from ultra_infer.runtime.graph_set import parts_of
from ultra_infer.sources import paddlex
from ultra_infer.sources.folder import ModelFolder

MAIN = "model"
"""The role of a task's only graph."""


@dataclass(frozen=True)
class ModelSettings:
    """The settings that a model's own files give. Those of the deployment win over them."""

    labels: list[str] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


class Conventions:
    """The defaults describe a task of one graph, which is used only where a deployment names it."""

    roles: Sequence[str] = (MAIN,)
    """The graphs that the task needs."""
    optional_roles: Sequence[str] = ()
    graph_options: Sequence[str] = ()
    """The options that name the model of a further graph. `options.NAME` is then short for `graphs.NAME.model`."""
    export_recipe: ExportRecipe | None = None
    """How PyTorch exports a checkpoint that the task recognises and that no model family builds."""
    folder_marker: str | None = None
    """A file that the task needs beside its model. Given only a model file, the loader looks for this near it."""
    strips_labels: bool = True
    """Whether the whitespace around each line of a labels file is removed."""

    def recognises_folder(self, folder: ModelFolder) -> bool:
        """Tell whether a folder or a hub repository holds a model for this task."""
        return False

    def recognises_file(self, path: Path) -> bool:
        """Tell whether a model file is one for this task. This is asked on many loads, so it should be quick."""
        return False

    def graph_files(self, folder: ModelFolder) -> dict[str, str]:
        """Return the files of a recognised folder's graphs by role. With none, its one model file is used."""
        return {}

    def model_settings(self, folders: Mapping[str, ModelFolder], cache: Cache) -> ModelSettings:
        """Return what the model's own files say. `folders` has the folder of each role that came with one."""
        return settings_from_paddlex(folders.get(MAIN))

    def check_folders(self, folders: Mapping[str, ModelFolder]) -> None:
        """Raise a SettingError if the models of these roles do not go together."""

    def task_files(self, folder: ModelFolder) -> list[str]:
        """Return the files beyond the usual configs that decide the results, for `export` and `batch`."""
        return []

    def decoder_role(self, roles: Collection[str]) -> str | None:
        """Return the role of the graph that holds a KV cache, if the task has one.

        Such a graph cannot be cut into parts or calibrated, and its `precision` is that of its weights.
        """
        return None

    def check_roles(self, task: str, roles: Collection[str]) -> None:
        """Raise a SettingError unless a deployment's graphs are those that the task needs."""
        check_roles(task, roles, self.roles, self.optional_roles)


def check_roles(task: str, roles: Collection[str], required: Sequence[str], optional: Sequence[str]) -> None:
    """Raise a SettingError for a graph that is neither required nor optional, or for a missing one."""
    known = [*required, *optional]
    for role in roles:
        if not any(role in parts_of(known_role, roles) for known_role in known):
            raise SettingError(("graphs", role), f"the {task} task has no such graph. {suggest(role, known)}")

    missing = [role for role in required if not parts_of(role, roles)]
    if missing:
        raise SettingError(("graphs",), f"the {task} task needs the graphs {', '.join(missing)}")


def settings_from_paddlex(folder: ModelFolder | None) -> ModelSettings:
    """Return the labels and options in a PaddleX folder. Any other folder gives none."""
    file = paddlex.read_inference_config(folder)
    return ModelSettings(**file.defaults()) if file else ModelSettings()
