"""Deployments inside a deployment: those under `uses`, and the deploy.yaml of a folder that `model` names."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ultra_infer.base.importing import names_code
from ultra_infer.deploy.code import check_trust
from ultra_infer.deploy.description import FOLDER_FILE, Description, Origin, describe_origin, describe_source
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.locating import local_path
from ultra_infer.tasks.registry import TaskType

INHERITED_KEYS = (
    "backend",
    "device",
    "precision",
    "weight_layout",
    "threads",
    "backend_options",
    "defects",
    "verify",
    "fallback",
    "residency",
    "prefetch",
)
"""A pipeline's settings that each used deployment gets, unless it has its own."""

_MODEL_KEYS = ("model", "graphs", "uses")


def describe_use(pipeline: Description, name: str) -> Description:
    """Describe one of the deployments under a pipeline's `uses`.

    The file's entry and the override may each be a source, a mapping of keys, or absent. An override that is a
    source replaces the entry. One that is a mapping changes it, unless it names a model in place of a source.
    """
    origin = pipeline.origin
    file_entry = _use_in(origin.file_values, name)
    override = _use_in(origin.overrides, name)

    changes = dict(override) if isinstance(override, Mapping) else {}
    names_a_model = bool(changes.keys() & _MODEL_KEYS)
    changes |= _settings_given(pipeline, "rebuild")  # --no-rebuild wins over a used deployment's own setting.

    if isinstance(override, str | os.PathLike):
        return _describe_use_by_source(pipeline, name, os.fspath(override), changes, is_in_file=False)
    if isinstance(file_entry, str) and not names_a_model:
        return _describe_use_by_source(pipeline, name, file_entry, changes, is_in_file=True)
    return _describe_inline_use(pipeline, name, changes, is_in_file=isinstance(file_entry, Mapping))


def _describe_use_by_source(
    pipeline: Description, name: str, source: str, changes: Mapping[str, Any], is_in_file: bool
) -> Description:
    """Describe `NAME: SOURCE`. A YAML file that it names is trusted as far as whoever named it."""
    origin = pipeline.origin
    override_base = origin.base_folder("uses", name) if origin.outer else origin.directory
    base = origin.file.parent if origin.file and is_in_file else override_base
    use_origin = Origin(
        overrides=changes,
        directory=override_base,
        trusts_document=origin.trusts_document if is_in_file else origin.trusts_overrides,
        trusts_overrides=origin.trusts_overrides,
    )
    with origin.locating_errors("uses", name):
        return describe_source(local_path(source, base) or source, use_origin, _inherited_settings(pipeline))


def _describe_inline_use(pipeline: Description, name: str, changes: Mapping[str, Any], is_in_file: bool) -> Description:
    """Describe `NAME: {keys}`, which is a section of the pipeline's own file, or of its overrides."""
    origin = replace(
        pipeline.origin,
        document=pipeline.origin.document if is_in_file else None,
        overrides=changes,
        section=(*pipeline.origin.section, "uses", name),
    )
    return describe_origin(origin, _inherited_settings(pipeline))


def _inherited_settings(pipeline: Description) -> dict[str, Any]:
    return _settings_given(pipeline, *INHERITED_KEYS, "trust_code")


@contextmanager
def locating_errors_of_use(pipeline: Description, name: str, use: Description) -> Iterator[None]:
    """Add the pipeline's line to an error of a used deployment. One that is written in place has its own line."""
    if use.origin.section:
        yield
        return
    with pipeline.origin.locating_errors("uses", name):
        yield


def has_deployment_file(folder: ModelFolder, description: Description) -> bool:
    """Tell whether a folder has a deploy.yaml other than the one that is being loaded."""
    return FOLDER_FILE in folder and folder.root != description.model_folder


def describe_model_folder(folder: ModelFolder, outer: Description, task: TaskType | None) -> Description:
    """Describe the deploy.yaml of a folder that serves `outer` as a model. `task` is the one that `outer` names.

    What the outer deployment replaces is left out, so that code which would never run needs no trust.
    """
    overrides: dict[str, Any] = {"rebuild": outer.settings.rebuild}
    if outer.settings.preprocess is not None:
        overrides["preprocess"] = None
    if task and names_code(_read_folder_deployment(folder).settings.task):
        overrides["task"] = task.cls  # The folder's own task is then never imported.
    return _describe_folder(folder, Origin(overrides=overrides), outer)


def defines_whole_deployment(folder: ModelFolder, outer: Description) -> bool:
    """Tell whether a folder's deploy.yaml is the whole deployment, and not only its model.

    It is if the user gave the hub repository itself to `load`, or if it describes a pipeline, which has no graphs.
    """
    # A hub id that is given straight to `load` has no file, no section, and no override for `model`.
    is_the_source = outer.origin.document is None and not outer.origin.section and "model" not in outer.origin.overrides
    return is_the_source or bool(_read_folder_deployment(folder).settings.uses)


def describe_in_place_of(folder: ModelFolder, outer: Description) -> Description:
    """Describe a folder's deploy.yaml, with the keys of `outer` as overrides."""
    overrides = {key: value for key, value in outer.values.items() if key not in ("model", "revision")}
    is_trusted = outer.origin.trusts_overrides and (outer.origin.document is None or outer.origin.trusts_document)
    origin = Origin(
        overrides={"name": outer.name} | overrides,
        directory=outer.origin.directory,
        outer=outer.origin,
        trusts_overrides=is_trusted,
    )
    return _describe_folder(folder, origin, outer)


def _describe_folder(folder: ModelFolder, origin: Origin, outer: Description) -> Description:
    defaults = _settings_given(outer, "trust_code")
    # Download only deploy.yaml, check that it may be used, and only then download the rest.
    check_trust(describe_source(folder.path(FOLDER_FILE).parent, origin, defaults))
    return describe_source(folder.on_disk(), origin, defaults)


def _read_folder_deployment(folder: ModelFolder) -> Description:
    return describe_source(folder.path(FOLDER_FILE).parent, Origin())


def _settings_given(description: Description, *keys: str) -> dict[str, Any]:
    settings = description.settings
    return {key: getattr(settings, key) for key in keys if key in settings.model_fields_set}


def _use_in(values: Mapping[str, Any], name: str) -> Any:
    uses = values.get("uses")
    return uses.get(name) if isinstance(uses, Mapping) else None
