"""From a model file or folder to its graph files: downloaded, built from a checkpoint, or exported."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ultra_infer import nn
from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError, UltraInferError, UnsupportedError
from ultra_infer.ir.model_file import check_model_file
from ultra_infer.media.custom_steps import CustomStep
from ultra_infer.media.steps import Step
from ultra_infer.models import conversion, exporter
from ultra_infer.models.families import installed_families
from ultra_infer.models.recipes import ImageModel
from ultra_infer.sources import huggingface, image_processor, paddlex
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.locating import model_files
from ultra_infer.tasks.conventions import MAIN, ModelSettings
from ultra_infer.tasks.registry import TaskType, find_task, recognise

_FILES_LISTED = 8
_ANY_VISION_MODEL = ImageModel("", (), dynamic_size="never")


@dataclass(frozen=True)
class Model:
    """What a `model` value has turned out to be."""

    graph_files: Mapping[str, Path]
    """By role."""
    folder: ModelFolder | None = None
    task: TaskType | None = None
    """The task that it is for, if one recognises it."""
    rebuildable_roles: tuple[str, ...] = ()
    """The graphs that a model family has built, and could build again with weights of another precision."""
    precision_is_of_weights: bool = False
    """Whether `precision` says how its weights are stored, and not how an engine computes."""
    settings: ModelSettings | None = None
    """The labels and options of its folder's deploy.yaml, if it has one."""
    preprocess: Sequence[Step | CustomStep] | None = None
    """The steps of that file."""


@dataclass(frozen=True)
class WeightPrecisions:
    """The precisions that a deployment asks for. None leaves one to the model's family."""

    usual: str | None
    by_role: Mapping[str, str]
    roles_on_accelerators: Collection[str] = ()
    """The graphs of a language model whose weights are not to be laid out for a CPU."""

    def of(self, role: str) -> str | None:
        """Return the precision of one graph."""
        return self.by_role.get(role, self.usual)


def build_model(
    location: Path | ModelFolder, named: TaskType | None, precisions: WeightPrecisions, cache: Cache
) -> Model:
    """Return a model's graphs, making those that are not cached. `named` is the task that the deployment names."""
    if isinstance(location, Path):
        check_model_file(location)
        return Model({MAIN: location}, task=recognise(location, named))
    architecture = _architecture_to_build(location, named)
    if architecture is not None:
        return _build_from_checkpoint(location, architecture, precisions, cache)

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


def _architecture_to_build(folder: ModelFolder, named: TaskType | None) -> nn.Architecture | None:
    """Return how a model family builds the folder's checkpoint, or None if its graphs must come from elsewhere."""
    if not conversion.has_family(folder):
        return None
    usual = conversion.architecture_of(folder)
    is_named = [named is not None and issubclass(named.cls, _task_of(choice).cls) for choice in _choices(usual)]
    if any(is_named):
        architecture = _choices(usual)[is_named.index(True)]
    else:
        architecture = next((choice for choice in usual.alternatives if _task_of(choice).recognises(folder)), usual)

    if architecture.yields_to_onnx and model_files(folder):
        is_for_its_task = any(is_named) if named else _task_of(architecture).recognises(folder)
        if not is_for_its_task:
            return None
    return architecture if conversion.is_buildable(folder, architecture) else None


def _choices(architecture: nn.Architecture) -> tuple[nn.Architecture, ...]:
    return (architecture, *architecture.alternatives)


def _task_of(architecture: nn.Architecture) -> TaskType:
    return find_task(architecture.task, Path())


def _build_from_checkpoint(
    folder: ModelFolder, architecture: nn.Architecture, precisions: WeightPrecisions, cache: Cache
) -> Model:
    """Build the graphs in the main graph's precision. An encoder that has another is taken from a second build."""
    precision = precisions.by_role.get(nn.DECODER) or precisions.of(MAIN)
    cpu_roles = [role for role in architecture.cpu_roles if _has_cpu_layout(role, architecture, precisions)]
    graph_files = conversion.convert(folder, precision, cache, architecture, cpu_roles)
    if nn.ENCODER in graph_files and precisions.of(nn.ENCODER) != precision:
        graph_files[nn.ENCODER] = conversion.convert(folder, precisions.of(nn.ENCODER), cache, architecture)[nn.ENCODER]

    stored = architecture.weight_precisions
    rebuildable = {MAIN, nn.ENCODER, nn.DECODER, *architecture.cpu_roles} if stored else set()
    return Model(
        graph_files,
        folder,
        _task_of(architecture),
        rebuildable_roles=tuple(role for role in graph_files if role in rebuildable),
        precision_is_of_weights=bool(stored) and (nn.DECODER in graph_files or precision in (None, *stored)),
    )


def _has_cpu_layout(role: str, architecture: nn.Architecture, precisions: WeightPrecisions) -> bool:
    """Return whether a graph that can have quantised weights in the layout for a CPU gets them."""
    if role in precisions.roles_on_accelerators:
        return False
    stored = architecture.weight_precisions
    precision = precisions.by_role.get(role) or precisions.of(MAIN) or next(iter(stored), None)
    return precision in ("int8", "int4") and precision in stored


def _export_if_needed(folder: ModelFolder, task: TaskType | None, cache: Cache) -> ModelFolder:
    """Export a checkpoint with PyTorch, if the folder has no graph and its task knows how.

    A vision model that no task knows, such as one for depth, is exported with all its outputs.
    """
    if model_files(folder) or not exporter.weights_of(folder):
        return folder
    if task is None:
        is_vision_model = huggingface.architecture_name(folder) and image_processor.takes_pictures(folder)
        return exporter.export(folder, "", _ANY_VISION_MODEL, cache) if is_vision_model else folder
    recipe = task.cls.conventions.export_recipe
    return folder if recipe is None else exporter.export(folder, task.name, recipe, cache)


def _only_model_file(folder: ModelFolder) -> str:
    names = model_files(folder)
    if not names:
        raise _why_no_model(folder)
    if len(names) > 1:
        listed = ", ".join(sorted(names, key=len)[:_FILES_LISTED])  # The longer names are those of quantised copies.
        raise ModelError(f"{folder.name} has several models ({listed}). {_how_to_choose(folder)}")
    return names[0]


def _how_to_choose(folder: ModelFolder) -> str:
    mend = f"Name one of the files, as in {folder.name}/FILE"
    if huggingface.architecture_name(folder) in installed_families().architectures():
        return f"{mend}, or load the checkpoint with model.safetensors that they were exported from."
    return f"{mend}."


def _why_no_model(folder: ModelFolder) -> UltraInferError:
    if paddlex.has_paddle_weights(folder):
        return UnsupportedError(f"{folder.name} holds a Paddle model. Convert it with paddle2onnx.")
    if huggingface.CONFIG_FILE in folder:
        return conversion.why_not_buildable(folder)
    return ModelError(f"{folder.name} has no model: no ONNX file, and no config.json with model.safetensors")
