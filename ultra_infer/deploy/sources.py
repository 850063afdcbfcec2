"""What a `model` value refers to: its graphs, and the folder with its other files."""

from dataclasses import dataclass
from pathlib import Path

from ultra_infer.core import registry
from ultra_infer.core.cache import Cache
from ultra_infer.core.errors import ModelError, UnsupportedError
from ultra_infer.core.model_file import check_model_file
from ultra_infer.core.settings import SettingError
from ultra_infer.models import conversion
from ultra_infer.models.folder import ModelFolder
from ultra_infer.models.hub import HubFolder, is_hub_id
from ultra_infer.runtime.task import MAIN

_USUAL_NAMES = (
    "model.onnx",
    "onnx/model.onnx",
    "decoder_model_merged.onnx",
    "onnx/decoder_model_merged.onnx",
    "inference.onnx",
    "openvino_model.xml",
)
_TASK_BY_HEAD = {"ForImageClassification": "classify", "ForCausalLM": "generate", "LMHeadModel": "generate"}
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


def locate(model: str, base: Path, revision: str | None, cache: Cache, refresh: bool = False) -> Path | ModelFolder:
    """A model file, or a folder here or on the hub. What exists on the disk comes first."""
    path = (base / Path(model).expanduser()).absolute()
    if not path.exists() and is_hub_id(model) and path.suffix.lower() not in (*registry.formats(), *_OTHER_FILES):
        return HubFolder(model, revision, cache, refresh)
    if not path.exists():
        raise ModelError(f"{path} does not exist. A model is a file, a folder, or a hub id such as OWNER/NAME.")
    if revision:
        raise SettingError(("revision",), f"only a hub model has revisions, and {path} is on this disk")
    return ModelFolder(path) if path.is_dir() else path


def resolve(located: Path | ModelFolder, precision: str | None, cache: Cache) -> Source:
    """Downloads and converts what is not cached."""
    if isinstance(located, Path):
        check_model_file(located)
        return Source({MAIN: located})
    name = conversion.architecture_name(located)
    if conversion.is_buildable(located):
        architecture = conversion.ARCHITECTURES[str(name)]
        graphs = conversion.convert(located, precision, cache)
        return Source(graphs, located, architecture.task, bool(architecture.weight_precisions))
    said = next((task for head, task in _TASK_BY_HEAD.items() if str(name).endswith(head)), None)
    return Source({MAIN: located.graph_path(_model_file(located))}, located, said)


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
