"""From a model file or folder to its graph files: downloaded, built from a checkpoint, or exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError, UltraInferError, UnsupportedError
from ultra_infer.ir.model_file import check_model_file
from ultra_infer.media.custom_steps import CustomStep
from ultra_infer.media.steps import Step
from ultra_infer.models import conversion, exporter
from ultra_infer.sources import huggingface, paddlex
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.locating import model_files
from ultra_infer.tasks.conventions import MAIN, ModelSettings
from ultra_infer.tasks.registry import TaskType, find_task, recognise

_FILES_LISTED = 8


@dataclass(frozen=True)
class Model:
    """What a `model` value has turned out to be."""

    graph_files: Mapping[str, Path]
    """By role."""
    folder: ModelFolder | None = None
    task: TaskType | None = None
    """The task that it is for, if one recognises it."""
    is_built: bool = False
    """Whether a model family has built its graphs, and so could build them in another precision."""
    precision_is_of_weights: bool = False
    """Whether `precision` says how its weights are stored, and not how an engine computes."""
    settings: ModelSettings | None = None
    """The labels and options of its folder's deploy.yaml, if it has one."""
    preprocess: Sequence[Step | CustomStep] | None = None
    """The steps of that file."""


def build_model(location: Path | ModelFolder, named: TaskType | None, precision: str | None, cache: Cache) -> Model:
    """Return a model's graphs, making those that are not cached. `named` is the task that the deployment names."""
    if isinstance(location, Path):
        check_model_file(location)
        return Model({MAIN: location}, task=recognise(location, named))
    if conversion.is_buildable(location):
        return _build_from_checkpoint(location, precision, cache)

    task = recognise(location, named)
    folder = _export_if_needed(location, task, cache)

    files_by_role = task.cls.conventions.graph_files(folder) if task else {}
    if files_by_role:
        return Model({role: folder.graph_path(name) for role, name in files_by_role.items()}, folder, task)

    path = folder.graph_path(_only_model_file(folder))
    if task is None:
        check_model_file(path)
        task = recognise(path, named)
    return Model({MAIN: path}, folder, task)


def _build_from_checkpoint(folder: ModelFolder, precision: str | None, cache: Cache) -> Model:
    architecture = conversion.architecture_of(folder)
    task = find_task(architecture.task, Path())
    graph_files = conversion.convert(folder, precision, cache)
    has_weight_precisions = bool(architecture.weight_precisions)
    return Model(graph_files, folder, task, is_built=True, precision_is_of_weights=has_weight_precisions)


def _export_if_needed(folder: ModelFolder, task: TaskType | None, cache: Cache) -> ModelFolder:
    """Export a checkpoint with PyTorch, if the folder has no graph and its task knows how."""
    if task is None or model_files(folder) or not exporter.weights_of(folder):
        return folder
    recipe = task.cls.conventions.export_recipe
    return folder if recipe is None else exporter.export(folder, task.name, recipe, cache)


def _only_model_file(folder: ModelFolder) -> str:
    names = model_files(folder)
    if not names:
        raise _why_no_model(folder)
    if len(names) > 1:
        listed = ", ".join(names[:_FILES_LISTED])
        raise ModelError(f"{folder.name} has several models ({listed}). Name one of the files.")
    return names[0]


def _why_no_model(folder: ModelFolder) -> UltraInferError:
    if paddlex.has_paddle_weights(folder):
        return UnsupportedError(f"{folder.name} holds a Paddle model. Convert it with paddle2onnx.")
    if huggingface.CONFIG_FILE in folder:
        return conversion.why_not_buildable(folder)
    return ModelError(f"{folder.name} has no model: no ONNX file, and no config.json with model.safetensors")
