"""Deployments inside a deployment: those under `uses`, and the deploy.yaml of a folder that `model` names."""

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

INHERITED_KEYS = ("backend", "device", "precision", "threads", "backend_options", "defects", "residency", "prefetch")
"""A pipeline's settings that each used deployment gets, unless it has its own."""

_MODEL_KEYS = ("model", "graphs", "uses")


def describe_use(pipeline: Description, name: str) -> Description:
    """Describe one of the deployments under a pipeline's `uses`."""
    origin = pipeline.origin
    in_file = _use_in(origin.file_values, name)
    override = _use_in(origin.overrides, name)
    defaults = _settings_given(pipeline, *INHERITED_KEYS, "trust_code")

    # An override that is a mapping changes the file's deployment, unless it names a model in a source's place.
    changes = dict(override) if isinstance(override, Mapping) else {}
    if isinstance(in_file, str) and changes.keys() & _MODEL_KEYS:
        in_file = None
    changes |= _settings_given(pipeline, "rebuild")  # --no-rebuild is a promise about the whole start.

    if isinstance(pipeline.settings.uses[name], str):
        source = pipeline.settings.uses[name]
        is_from_file = override is None
    elif isinstance(in_file, str):
        source = in_file
        is_from_file = True
    else:
        document = origin.document if in_file is not None else None
        section = (*origin.section, "uses", name)
        return describe_origin(replace(origin, document=document, overrides=changes, section=section), defaults)

    base = origin.file.parent if origin.file and is_from_file else origin.directory
    use_origin = Origin(
        overrides=changes,
        directory=origin.directory,
        trusts_document=origin.trusts_document if is_from_file else origin.trusts_overrides,
        trusts_overrides=origin.trusts_overrides,
    )
    with origin.blaming("uses", name):
        return describe_source(local_path(source, base) or source, use_origin, defaults)


@contextmanager
def blaming_use(pipeline: Description, name: str, use: Description) -> Iterator[None]:
    """Add the pipeline's line to an error of a used deployment. One that is written in place has its own line."""
    if use.origin.section:
        yield
        return
    with pipeline.origin.blaming("uses", name):
        yield


def has_deployment_file(folder: ModelFolder, description: Description) -> bool:
    """Tell whether a folder has a deploy.yaml other than the one that is being loaded."""
    return FOLDER_FILE in folder and folder.root != description.home


def describe_model_folder(folder: ModelFolder, outer: Description, task: TaskType | None) -> Description:
    """Describe the deploy.yaml of a folder that serves `outer` as a model. `task` is the one that `outer` names.

    What the outer deployment replaces is left out, so that code which would never run needs no trust.
    """
    overrides: dict[str, Any] = {"rebuild": outer.settings.rebuild}
    if outer.settings.preprocess is not None:
        overrides["preprocess"] = None
    if task and names_code(_peek(folder).settings.task):
        overrides["task"] = task.cls
    return _describe_folder(folder, Origin(overrides=overrides), outer)


def stands_for_the_deployment(folder: ModelFolder, outer: Description) -> bool:
    """Tell whether a folder's deploy.yaml is the whole deployment, and not only its model.

    It is if the source itself is a hub repository, or if it describes a pipeline, which has no graphs to lend.
    """
    is_the_source = outer.origin.document is None and not outer.origin.section and "model" not in outer.origin.overrides
    return is_the_source or bool(_peek(folder).settings.uses)


def describe_in_place_of(folder: ModelFolder, outer: Description) -> Description:
    """Describe a folder's deploy.yaml, with the keys of `outer` as overrides."""
    overrides = {key: value for key, value in outer.values.items() if key not in ("model", "revision")}
    is_trusted = outer.origin.trusts_overrides and (outer.origin.document is None or outer.origin.trusts_document)
    origin = Origin(
        overrides={"name": outer.name} | overrides,
        directory=outer.origin.base("model"),
        trusts_overrides=is_trusted,
    )
    return _describe_folder(folder, origin, outer)


def _describe_folder(folder: ModelFolder, origin: Origin, outer: Description) -> Description:
    defaults = _settings_given(outer, "trust_code")
    # Of a hub repository, only deploy.yaml is downloaded until it is known that it may be used.
    check_trust(describe_source(folder.path(FOLDER_FILE).parent, origin, defaults))
    return describe_source(folder.on_disk(), origin, defaults)


def _peek(folder: ModelFolder) -> Description:
    return describe_source(folder.path(FOLDER_FILE).parent, Origin())


def _settings_given(description: Description, *keys: str) -> dict[str, Any]:
    settings = description.settings
    return {key: getattr(settings, key) for key in keys if key in settings.model_fields_set}


def _use_in(values: Mapping[str, Any], name: str) -> Any:
    uses = values.get("uses")
    return uses.get(name) if isinstance(uses, Mapping) else None
