"""Finding what a `model` value refers to: a file, a folder on the disk, or a repository on the hub."""

from pathlib import Path

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError
from ultra_infer.base.settings import SettingError
from ultra_infer.contract import registry
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.hub import HubFolder, is_hub_id

YAML_SUFFIXES = (".yaml", ".yml")

_USUAL_MODEL_FILES = (
    "model.onnx",
    "onnx/model.onnx",
    "decoder_model_merged.onnx",
    "onnx/decoder_model_merged.onnx",
    "inference.onnx",
    "openvino_model.xml",
)
"""What exporters call a folder's main model, in the order that we prefer them."""
_ENCODER_STEMS = ("encoder_model", "_encoder", "embed_tokens")
"""How the names end that exporters give to the graphs which feed a decoder."""

_UNREADABLE_SUFFIXES = (".pt", ".pth", ".pdmodel", ".safetensors", ".gguf", ".tflite", ".om", ".engine", ".trt")


def local_path(model: str, base: Path) -> Path | None:
    """Return the absolute path that `model` names, or None if it is a hub id.

    `models/best.onnx` has the form of a hub id too. It counts as a path if it exists, or ends like a file's name.
    """
    path = (base / Path(model).expanduser()).absolute()
    if path.exists() or not is_hub_id(model):
        return path
    file_suffixes = (*registry.formats(), *_UNREADABLE_SUFFIXES, *YAML_SUFFIXES)
    return path if path.suffix.lower() in file_suffixes else None


def locate(model: str, base: Path, revision: str | None, cache: Cache, refresh: bool = False) -> Path | ModelFolder:
    """Return a model file's path, or a folder. With `refresh`, a hub model's revision is looked up again."""
    path = local_path(model, base)
    if path is None:
        return HubFolder(model, revision, cache, refresh)
    if not path.exists():
        raise ModelError(f"{path} does not exist. A model is a file, a folder, or a hub id such as OWNER/NAME.")
    if revision:
        raise SettingError(("revision",), f"only a hub model has revisions, and {path} is on this disk")
    if path.is_dir():
        return ModelFolder(path)
    if path.suffix.lower() in YAML_SUFFIXES:
        raise ModelError(f"{path} is a deployment file, not a model. Under `uses`, name it as `NAME: {path.name}`.")
    return path


def model_files(folder: ModelFolder) -> list[str]:
    """Return the files in a folder that some backend reads. If a whole model has a usual name, return only that."""
    formats = registry.formats()
    names = [name for name in folder.files if Path(name).suffix.lower() in formats]
    has_encoder = any(Path(name).stem.endswith(_ENCODER_STEMS) for name in names)
    for name in _USUAL_MODEL_FILES:
        is_half_a_model = has_encoder and Path(name).stem.startswith("decoder")
        if name in folder and not is_half_a_model:
            return [name]
    return names
