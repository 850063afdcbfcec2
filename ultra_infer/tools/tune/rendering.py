"""Writing a candidate as a deployment file: the user's own settings, with the searched ones replaced."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ultra_infer.base.importing import Code
from ultra_infer.base.schema_paths import map_paths
from ultra_infer.deploy.deployment import Deployment
from ultra_infer.deploy.schema import VERSION, GraphSettings
from ultra_infer.deploy.writing import shapes_as_yaml, steps_as_yaml
from ultra_infer.sources.locating import local_path
from ultra_infer.tasks.pipeline import nested_role
from ultra_infer.tools.tune.candidates import Configuration, GraphConfig

SpellPath: TypeAlias = Callable[[Path], str]
"""Returns what the new file says for an absolute path."""

SEARCHED_KEYS = ("backend", "precision", "threads")
_WRITTEN_APART = {*SEARCHED_KEYS, "hpi_config", "shapes", "graphs", "uses", "task", "preprocess"}
_FAR_AWAY = "../../../"


def render(deployment: Deployment, candidate: Configuration, spell: SpellPath = str) -> dict[str, Any]:
    """Return the keys of a candidate's deployment file."""
    values = {"version": VERSION, **_render_deployment(deployment, candidate.graphs, spell)}
    if candidate.batch_size:
        values["batch_size"] = candidate.batch_size
    if candidate.switches:
        switches = {switch.option: is_on for switch, is_on in candidate.switches.items()}
        values["options"] = values.get("options", {}) | switches
    return values


def relative_to(folder: Path) -> SpellPath:
    """Return a speller for a file in `folder`. Paths that lie far from it stay absolute."""

    def spell(path: Path) -> str:
        try:
            relative = os.path.relpath(path.parent.resolve() / path.name, folder.resolve())
        except ValueError:  # It is on another drive.
            return str(path)
        text = Path(relative).as_posix()
        if text.startswith(_FAR_AWAY):
            return str(path)
        return f"./{text}" if text.startswith("~") else text

    return spell


def _render_deployment(deployment: Deployment, configs: Mapping[str, GraphConfig], spell: SpellPath) -> dict[str, Any]:
    """Render one deployment. Those that it uses are written in place, since their settings change too."""
    values = _users_settings(deployment, deployment.settings, (), spell) | _task_settings(deployment, spell)
    description = deployment.description
    if description.model_folder and deployment.graphs and not deployment.settings.model:
        values["model"] = spell(description.model_folder.absolute())  # The tokenizer and the configs lie there.

    graphs = {
        role: _users_settings(deployment, settings, ("graphs", role), spell)
        for role, settings in deployment.settings.graphs.items()
    }
    for role in deployment.graphs:
        config = configs[role]
        role_values = graphs.setdefault(role, {})
        if config.calibrated:
            role_values.pop("sha256", None)
            role_values.pop("revision", None)
            role_values["model"] = spell(config.calibrated)
        # One graph's settings go to the top level, where a flag such as --backend can still override them.
        target = role_values if len(deployment.graphs) > 1 else values
        target.update(_searched_settings(config))
    if any(graphs.values()):
        values["graphs"] = {role: role_values for role, role_values in graphs.items() if role_values}

    for name, use in deployment.uses.items():
        use_configs = {role: configs[nested_role(name, role)] for role in use.all_graphs()}
        values.setdefault("uses", {})[name] = _render_deployment(use, use_configs, spell)
    return values


def _users_settings(
    deployment: Deployment, settings: GraphSettings, section: tuple[str, ...], spell: SpellPath
) -> dict[str, Any]:
    """Return what the user has set at the top level or for one role, without what is searched."""
    values = settings.model_dump(mode="json", exclude_unset=True, exclude=_WRITTEN_APART)
    if settings.shapes:
        values["shapes"] = shapes_as_yaml(settings.shapes)
    if settings.model:
        path = local_path(settings.model, deployment.description.origin.base_folder(*section, "model"))
        values["model"] = spell(path) if path else settings.model
    return values


def _task_settings(deployment: Deployment, spell: SpellPath) -> dict[str, Any]:
    """Return the keys that name code or the task's own files."""

    def name_code(code: Code) -> str:
        return f"{spell(code.file)}:{code.name}" if code.file else code.name

    def name_path(key: str, path: Path) -> str:
        return spell(path)

    settings = deployment.settings
    values: dict[str, Any] = {}
    if settings.task:
        values["task"] = name_code(deployment.task.code)
    if settings.preprocess is not None:
        values["preprocess"] = steps_as_yaml(deployment.preprocess or (), name_code, name_path)
    for key in ("labels", "host_tensors"):
        if isinstance(getattr(settings, key), str):
            values[key] = spell(deployment.description.path(key))

    options = map_paths(deployment.task.cls.Options, deployment.options, name_path)
    if options:
        values["options"] = options
    return values


def _searched_settings(config: GraphConfig) -> dict[str, Any]:
    values = {key: getattr(config, key) for key in SEARCHED_KEYS}
    values["shapes"] = {name: list(shape) for name, shape in config.shapes.items()}
    return {key: value for key, value in values.items() if value}
