"""Finding what a `model` value refers to: a file, a folder on the disk, or a repository on the hub."""

import os
import re
from pathlib import Path

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError, suggest
from ultra_infer.base.settings import SettingError
from ultra_infer.contract import registry
from ultra_infer.sources import diffusers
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
_SHORT_HUB_ID = re.compile(r"[A-Za-z0-9][\w-]{0,95}", re.ASCII)
"""The hub's oldest models, such as gpt2, also answer to a name with no owner."""
_WEIGHTS_SUFFIXES = (".safetensors", ".safetensors.index.json", "pytorch_model.bin")


def local_path(model: str, base: Path) -> Path | None:
    """Return the absolute path that `model` names, or None if it is on the hub. What exists on the disk wins.

    `models/best.onnx` has the form of a hub id too. It counts as a path, since it ends like a file's name.
    """
    path = (base / Path(model).expanduser()).absolute()
    if os.path.exists(path):  # noqa: PTH110 (pathlib raises for a text that is too long to be a name.)
        return path
    repository, file = _split_hub_source(model)
    if file:
        is_under_a_local_folder = (base / repository.partition("/")[0]).is_dir()
        is_on_hub = is_hub_id(repository) and path.suffix.lower() in registry.formats() and not is_under_a_local_folder
    else:
        is_file_name = path.suffix.lower() in (*registry.formats(), *_UNREADABLE_SUFFIXES, *YAML_SUFFIXES)
        is_on_hub = (is_hub_id(model) and not is_file_name) or _SHORT_HUB_ID.fullmatch(model) is not None
    return None if is_on_hub else path


def locate(
    model: str, base: Path, revision: str | None, cache: Cache, refresh: bool = False, with_configs: bool = True
) -> Path | ModelFolder:
    """Return a model file's path, or a folder. With `refresh`, a hub model's revision is looked up again.

    With `with_configs`, one file of a hub repository comes as a folder that has the repository's configs too.
    """
    path = local_path(model, base)
    if path is None:
        repository, file = _split_hub_source(model)
        folder = HubFolder(repository, revision, cache, refresh)
        return _one_model_of(folder, file, with_configs) if file else folder
    if not os.path.exists(path):  # noqa: PTH110
        raise ModelError(f"{path!s:.500} does not exist. A model is a file, a folder, or a hub id such as OWNER/NAME.")
    if revision:
        raise SettingError(("revision",), f"only a hub model has revisions, and {path} is on this disk")
    if path.is_dir():
        return ModelFolder(path)
    if path.suffix.lower() in YAML_SUFFIXES:
        raise ModelError(f"{path} is a deployment file, not a model. Under `uses`, name it as `NAME: {path.name}`.")
    return path


def _split_hub_source(model: str) -> tuple[str, str]:
    """Return the repository and the file of OWNER/NAME/FILE. The file is empty if there is none."""
    parts = model.split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def _one_model_of(folder: HubFolder, file: str, with_configs: bool) -> Path | ModelFolder:
    """Return a repository as if that file were its only model. A part of a pipeline has no use for the configs."""
    models = [name for name in folder.files if Path(name).suffix.lower() in registry.formats()]
    if file not in models:
        raise ModelError(f"{folder.name} has no model file {file!r}. {suggest(file, models)}")
    if not with_configs or diffusers.INDEX_FILE in folder:
        return folder.graph_path(file)
    others = {*models, "deploy.yaml"} - {file}
    folder.files = [name for name in folder.files if name not in others and not name.endswith(_WEIGHTS_SUFFIXES)]
    return folder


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
