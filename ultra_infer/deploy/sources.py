"""What a `model` value refers to: its graphs, and the folder with its other files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.base.settings import SettingError
from ultra_infer.contract import registry
from ultra_infer.ir.model_file import check_model_file
from ultra_infer.models import conversion, exporter
from ultra_infer.sources import paddlex, ultralytics
from ultra_infer.sources.folder import PIPELINE_FILE, ModelFolder
from ultra_infer.sources.hub import HubFolder, is_hub_id
from ultra_infer.tasks.task import MAIN

_USUAL_NAMES = (
    "model.onnx",
    "onnx/model.onnx",
    "decoder_model_merged.onnx",
    "onnx/decoder_model_merged.onnx",
    "inference.onnx",
    "openvino_model.xml",
)
_TASK_BY_HEAD = {
    "ForImageClassification": "classify",
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "ForObjectDetection": "detect",
    "ForSemanticSegmentation": "segment",
}
_NOT_ENCODERS = ("HeadModel", "CLIPModel", "SiglipModel", "DecoderModel")
_PIPELINE = {
    "text_encoder": "text_encoder/model.onnx",
    "denoiser": "unet/model.onnx",
    "decoder": "vae_decoder/model.onnx",
}
_OTHER_FILES = (".pt", ".pth", ".pdmodel", ".safetensors", ".gguf", ".tflite", ".om", ".engine", ".trt")


@dataclass(frozen=True)
class Source:
    """What a model turns out to be."""

    graphs: dict[str, Path]
    """By role."""
    folder: ModelFolder | None = None
    task: str | None = None
    """The task, where the model says."""
    weights_only: bool = False
    """Whether `precision` has chosen how its weights are stored."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What a model folder's own deployment file states."""
    built: bool = False


def local_path(model: str, base: Path) -> Path | None:
    """None for a hub id. What exists on the disk comes first."""
    path = (base / Path(model).expanduser()).absolute()
    on_hub = not path.exists() and is_hub_id(model) and path.suffix.lower() not in (*registry.formats(), *_OTHER_FILES)
    return None if on_hub else path


def locate(model: str, base: Path, revision: str | None, cache: Cache, refresh: bool = False) -> Path | ModelFolder:
    """A model file, or a folder here or on the hub."""
    if (path := local_path(model, base)) is None:
        return HubFolder(model, revision, cache, refresh)
    if not path.exists():
        raise ModelError(f"{path} does not exist. A model is a file, a folder, or a hub id such as OWNER/NAME.")
    if revision:
        raise SettingError(("revision",), f"only a hub model has revisions, and {path} is on this disk")
    return ModelFolder(path) if path.is_dir() else path


def resolve(located: Path | ModelFolder, precision: str | None, cache: Cache) -> Source:
    """Downloads, converts and exports what is not cached."""
    if isinstance(located, Path):
        check_model_file(located)
        return Source({MAIN: located}, task="detect" if ultralytics.is_detector(located) else None)
    if conversion.is_buildable(located):
        architecture = conversion.architecture_of(located)
        graphs = conversion.convert(located, precision, cache)
        return Source(graphs, located, architecture.task, bool(architecture.weight_precisions), built=True)
    task = _task_of(located)
    has_graph = any(Path(name).suffix.lower() in registry.formats() for name in located.files)
    if not has_graph and task not in (None, "generate") and exporter.weights_of(located):
        located = exporter.export(located, str(task), cache)
    if task == "diffuse" and _PIPELINE["denoiser"] in located:
        return Source({role: located.graph_path(n) for role, n in _PIPELINE.items() if n in located}, located, task)
    path = located.graph_path(_model_file(located))
    return Source({MAIN: path}, located, task or resolve(path, precision, cache).task)


def _task_of(folder: ModelFolder) -> str | None:
    if paddlex.FILE in folder:
        return paddlex.ModelFile(folder.path(paddlex.FILE)).task
    if PIPELINE_FILE in folder:
        return "diffuse"
    name = str(conversion.architecture_name(folder))
    has_words = "tokenizer.json" in folder or "vocab.txt" in folder
    if "modules.json" in folder or (has_words and name.endswith("Model") and not name.endswith(_NOT_ENCODERS)):
        return "embed"
    return next((task for head, task in _TASK_BY_HEAD.items() if name.endswith(head)), None)


def _model_file(folder: ModelFolder) -> str:
    found = [name for name in _USUAL_NAMES if name in folder][:1]
    found = found or [name for name in folder.files if Path(name).suffix.lower() in registry.formats()]
    if len(found) == 1:
        return found[0]
    if found:
        raise ModelError(f"{folder.name} has several models ({', '.join(found[:8])}). Name one of the files.")
    if any(name.endswith((".pdmodel", ".pdiparams")) for name in folder.files):
        raise UnsupportedError(f"{folder.name} holds a Paddle model. Convert it with paddle2onnx.")
    if "config.json" in folder:
        raise conversion.why_not_buildable(folder)
    raise ModelError(f"{folder.name} has no model: no ONNX file, and no config.json with model.safetensors")
