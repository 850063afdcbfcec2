"""The middle stages of loading: from a description to a deployment whose files are all there."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ultra_infer import nn
from ultra_infer.base.cache import Cache
from ultra_infer.base.cache_pins import CachePins
from ultra_infer.base.errors import ConfigError
from ultra_infer.base.settings import SettingError
from ultra_infer.contract.option import usual_device
from ultra_infer.deploy import nesting
from ultra_infer.deploy.building import Model, WeightPrecisions, build_model
from ultra_infer.deploy.code import check_trust, import_steps, import_task
from ultra_infer.deploy.deployment import Deployment
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.graph_options import assign_roles, runtime_options
from ultra_infer.deploy.schema import ACCELERATOR_LAYOUT, DeploymentSettings, GraphSettings
from ultra_infer.deploy.task_settings import options_with_full_paths, read_labels, with_graph_options, with_text_options
from ultra_infer.runtime.signature import report_missing
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.locating import local_path, locate
from ultra_infer.tasks.conventions import MAIN, ModelSettings
from ultra_infer.tasks.registry import TaskType, find_task
from ultra_infer.tasks.tensor import task_for_bare_graphs

MAX_NESTING = 8
"""How deeply deployments may be nested."""
_LANGUAGE_MODEL_ROLES = (nn.DECODER, nn.VISION)
_TOP_LEVEL = ()
"""The section of the top-level `model`. That of a role's own `model` is ("graphs", ROLE)."""


@dataclass(frozen=True)
class _Context:
    """What the resolving of a deployment passes on to those inside it."""

    refresh: bool
    cache_pins: CachePins
    parents: tuple[object, ...] = ()

    def inside(self, description: Description) -> Self:
        """Return the context for the deployments nested in this one. One that is nested in itself is refused."""
        file = description.origin.file
        # A deployment without a file cannot be part of a cycle.
        identity = (file.resolve(), description.origin.section) if file else object()
        if identity in self.parents:
            raise ConfigError(f"{file} uses itself")
        if len(self.parents) >= MAX_NESTING:
            raise ConfigError(f"deployments are nested deeper than the limit of {MAX_NESTING}")
        return replace(self, parents=(*self.parents, identity))


def resolve(description: Description, refresh: bool = False) -> Deployment:
    """Import, download and build all that a deployment needs. With `refresh`, hub revisions are looked up again."""
    context = _Context(refresh, CachePins())
    with context.cache_pins.collecting():
        return _resolve(description, context)


def _resolve(description: Description, context: _Context) -> Deployment:
    context = context.inside(description)
    cache = Cache(rebuild=description.settings.rebuild)

    # Check all that is quick to check, before anything is downloaded.
    check_trust(description)
    _report_several_missing_files(description)
    named_task = import_task(description)
    steps = import_steps(description)

    # Locate the models, and build their graphs.
    location = _locate(description, description.settings, _TOP_LEVEL, cache, context)
    replacement = _whole_deployment_at(location, description)
    if replacement:
        with description.origin.locating_errors("model"):
            return _resolve(replacement, context)
    main_model = _build(description, location, named_task, _TOP_LEVEL, cache, context)
    if known_task := named_task or main_model.task:
        description = with_graph_options(description, known_task)
    models_by_role = _build_roles(description, named_task, cache, context)
    files = assign_roles(description, main_model, models_by_role)

    # Settle the task, and read the settings that depend on it.
    task = named_task or main_model.task or _task_for(description, files)
    description = with_text_options(description, task)
    folders = _folders(description, task, files, main_model, models_by_role)
    model_settings = main_model.settings or task.cls.conventions.model_settings(folders, cache)
    with description.origin.locating_errors():
        task.cls.conventions.check_folders(folders)
        labels = read_labels(description, task.cls.conventions.strips_labels)

    return Deployment(
        description=description,
        task=task,
        graphs=runtime_options(description.settings, files, main_model, folders),
        uses=_resolve_uses(description, context),
        folder=folders.get(MAIN),
        rebuildable_roles=tuple(role for role in main_model.rebuildable_roles if role not in models_by_role),
        labels=model_settings.labels if labels is None else labels,
        preprocess=main_model.preprocess if steps is None else steps,
        options=options_with_full_paths(description, task, model_settings.options),
        model_options=model_settings.options,
        cache_pins=context.cache_pins,
    )


def _report_several_missing_files(description: Description) -> None:
    """Report several missing files together. One alone is reported where it is used, with its line."""
    settings = description.settings
    models: dict[tuple[str, ...], str | None] = {("model",): settings.model}
    for role, graph in settings.graphs.items():
        models["graphs", role, "model"] = graph.model

    paths = [local_path(model, description.origin.base_folder(*key)) for key, model in models.items() if model]
    paths += [description.path(key) for key in ("labels", "host_tensors") if isinstance(getattr(settings, key), str)]
    missing = dict.fromkeys(path for path in paths if path and not path.exists())
    if len(missing) > 1:
        report_missing(missing)


def _locate(
    description: Description, settings: GraphSettings, section: tuple[str, ...], cache: Cache, context: _Context
) -> Path | ModelFolder | None:
    """Find the `model` of the top level, or of the role that `section` leads to."""
    if settings.model is None:
        return None
    key = (*section, "model")
    with description.origin.locating_errors(*key):
        base = description.origin.base_folder(*key)
        return locate(settings.model, base, settings.revision, cache, context.refresh, with_configs=not section)


def _whole_deployment_at(location: Path | ModelFolder | None, description: Description) -> Description | None:
    """Return the deployment that replaces this one, if `model` is a folder whose deploy.yaml defines a whole one.

    An exported pipeline is such a folder. Any other deploy.yaml supplies only the model, and `_build` reads it.
    """
    if not isinstance(location, ModelFolder) or not nesting.has_deployment_file(location, description):
        return None
    with description.origin.locating_errors("model"):
        if not nesting.defines_whole_deployment(location, description):
            return None
        return nesting.describe_in_place_of(location, description)


def _build(
    description: Description,
    location: Path | ModelFolder | None,
    named_task: TaskType | None,
    section: tuple[str, ...],
    cache: Cache,
    context: _Context,
) -> Model:
    """Build the `model` of the top level, or of the role that `section` leads to."""
    if location is None:
        return Model({})  # There is no top-level `model`.
    with description.origin.locating_errors(*section, "model"):
        if isinstance(location, ModelFolder) and nesting.has_deployment_file(location, description):
            inner = nesting.describe_model_folder(location, description, named_task)
            return _as_model(_resolve(inner, context))
        return build_model(location, named_task, _weight_precisions(description, section), cache)


def _build_roles(
    description: Description, named_task: TaskType | None, cache: Cache, context: _Context
) -> dict[str, Model]:
    """Build each of `graphs` that has a `model` of its own."""
    models = {}
    for role, settings in description.settings.graphs.items():
        location = _locate(description, settings, ("graphs", role), cache, context)
        if location is not None:
            models[role] = _build(description, location, named_task, ("graphs", role), cache, context)
    return models


def _weight_precisions(description: Description, section: tuple[str, ...]) -> WeightPrecisions:
    """Return the precisions to build a checkpoint in: the top-level model, or that of the role in `section`."""
    settings = description.settings
    if section:
        graph = settings.graphs[section[-1]]
        accelerated = list(_LANGUAGE_MODEL_ROLES) if _is_for_an_accelerator(settings, graph) else []
        return WeightPrecisions(graph.precision or settings.precision, {}, accelerated)
    by_role = {role: graph.precision for role, graph in settings.graphs.items() if graph.precision}
    accelerated = [
        role for role in _LANGUAGE_MODEL_ROLES if _is_for_an_accelerator(settings, settings.graphs.get(role, settings))
    ]
    return WeightPrecisions(settings.precision, by_role, accelerated)


def _is_for_an_accelerator(settings: DeploymentSettings, graph: GraphSettings) -> bool:
    """Return whether a graph's weights are laid out for a GPU or an NPU."""
    if settings.weight_layout:
        return settings.weight_layout == ACCELERATOR_LAYOUT
    device = graph.device or settings.device or usual_device(graph.backend or settings.backend)
    return not device.startswith("cpu")


def _as_model(inner: Deployment) -> Model:
    """Return the graphs, labels, options and steps of a folder's own deployment, as another deployment's model."""
    if not inner.graphs:
        raise ConfigError(f"{inner.description.name} is a pipeline, so it cannot be one graph. Name it under `uses`.")
    return Model(
        graph_files={role: Path(str(option.model)) for role, option in inner.graphs.items()},
        folder=inner.folder,
        task=inner.task,
        precision_is_of_weights=inner.decoder_role is not None,
        settings=ModelSettings(inner.labels, {**inner.model_options, **inner.options}),
        preprocess=inner.preprocess,
    )


def _task_for(description: Description, files: Mapping[str, Path]) -> TaskType:
    """Return the task of a deployment that names none, and whose model no task recognises."""
    if description.settings.uses:
        with description.origin.locating_errors():
            raise SettingError(("uses",), "only a pipeline uses other deployments. Name it as `task: file.py:Class`.")
    return find_task(task_for_bare_graphs(files), base=Path())


def _folders(
    description: Description,
    task: TaskType,
    files: Mapping[str, Path],
    main_model: Model,
    models_by_role: Mapping[str, Model],
) -> dict[str, ModelFolder]:
    """Return the folder of each role that has one. The `model` role's folder is also the deployment's."""
    folders = {role: model.folder for role, model in models_by_role.items() if model.folder}
    main_folder = main_model.folder or folders.get(MAIN) or _folder_beside(description, task, files)
    if main_folder:
        folders[MAIN] = main_folder
    return folders


def _folder_beside(description: Description, task: TaskType, files: Mapping[str, Path]) -> ModelFolder | None:
    """Find the configs of graphs that were named one by one: beside the deploy.yaml, or near the first graph."""
    if not files:
        return None
    if description.model_folder and not description.settings.model:
        return ModelFolder(description.model_folder)

    marker = task.cls.conventions.folder_marker
    if marker is None:
        return None
    first_graph = next(iter(files.values()))
    for parent in first_graph.parents[:2]:  # Optimum puts its graphs one folder below the configs.
        if (parent / marker).is_file():
            return ModelFolder(parent)
    return None


def _resolve_uses(description: Description, context: _Context) -> dict[str, Deployment]:
    # All are described first, so that a slip in the last is reported before the first is downloaded.
    descriptions = {name: nesting.describe_use(description, name) for name in description.settings.uses}
    uses = {}
    for name, use in descriptions.items():
        with nesting.locating_errors_of_use(description, name, use):
            uses[name] = _resolve(use, context)
    return uses
