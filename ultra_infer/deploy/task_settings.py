"""The settings whose meaning depends on the task: its labels, and its options that hold text or paths."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ultra_infer.base.schema_paths import map_paths
from ultra_infer.base.settings import KeyPath, SettingError
from ultra_infer.base.yaml_file import Document
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.schema import RoleSettings
from ultra_infer.sources.locating import local_path
from ultra_infer.tasks.options import text_fields
from ultra_infer.tasks.registry import TaskType

MAX_LABEL_BYTES = 2**24


def read_labels(description: Description, strip: bool) -> list[str] | None:
    """Return the labels that a deployment lists, or those in the file that it names. Empty lines are not labels."""
    if not isinstance(description.settings.labels, str):
        return description.settings.labels

    path = description.path("labels")
    try:
        if path.stat().st_size > MAX_LABEL_BYTES:
            raise SettingError(("labels",), f"{path} is larger than the limit of {MAX_LABEL_BYTES:,} bytes")
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise SettingError(("labels",), f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SettingError(("labels",), f"{path} is not UTF-8 text. Save it as UTF-8.") from error

    if strip:
        lines = [line.strip() for line in lines]
    return [line for line in lines if line]


def with_text_options(description: Description, task: TaskType) -> Description:
    """Restore the file's own spelling of each option that holds text, so that `stop: 007` is not the number 7."""
    origin = description.origin
    options = dict(description.settings.options)
    for name in text_fields(task.cls.Options):
        if origin.document and options.get(name) is not None and origin.is_in_file(("options", name)):
            options[name] = _as_spelt(options[name], (*origin.section, "options", name), origin.document)
    if options == description.settings.options:
        return description
    return description.with_settings(options=options)


def with_graph_options(description: Description, task: TaskType) -> Description:
    """Move each option that names the model of a further graph to `graphs`, where it gets that graph's settings."""
    for role in task.cls.conventions.graph_options:
        options = dict(description.settings.options)
        source = options.pop(role, None)
        if source is None:
            continue
        graph = description.settings.graphs.get(role, RoleSettings())
        with description.origin.locating_errors():
            if not isinstance(source, str | os.PathLike) or not os.fspath(source):
                raise SettingError(("options", role), f"give a hub id, a folder or a model file; got {source!r:.60}")
            if graph.model is not None:
                raise SettingError(("options", role), f"graphs.{role}.model names this model too. Remove one of them.")

        path = local_path(os.fspath(source), description.origin.base_folder("options", role))
        with_model = graph.model_copy(update={"model": str(path or source)})
        graphs = description.settings.graphs | {role: with_model}
        description = description.with_settings(options=options, graphs=graphs)
    return description


def options_with_full_paths(description: Description, task: TaskType, model_options: Collection[str]) -> dict[str, Any]:
    """Return a deployment's options, with those that name a file made independent of the working folder."""

    def full_path(key: str, path: Path) -> str:
        return str(description.origin.base_folder("options", key) / path.expanduser())

    options = description.settings.options
    full = map_paths(task.cls.Options, options, full_path)
    # A default must not hide what the model's own deploy.yaml gives.
    return {key: value for key, value in full.items() if key in options or key not in model_options}


def _as_spelt(value: Any, key: KeyPath, document: Document) -> Any:
    if isinstance(value, list):
        return [_as_spelt(item, (*key, index), document) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {name: _as_spelt(item, (*key, name), document) for name, item in value.items()}
    return document.spellings.get(key, value)
