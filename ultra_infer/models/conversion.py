"""Converting a safetensors checkpoint to ONNX through the cache, and asking its family about its defaults."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ultra_infer import nn
from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import UnsupportedError
from ultra_infer.models.families import InstalledFamily, installed_families
from ultra_infer.nn.weights import open_weights, weight_files
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import CONFIG_FILE, architecture_in, architecture_name

logger = logging.getLogger(__name__)

_CPU_LAYOUT_VERSION = 2
"""Raise it when graphs for a CPU are written differently, so that the cached ones are made again."""
_FALLBACK_CONTEXT = 2048
"""The context length where neither config.json nor an installed family states one."""
_OPTIMUM_TASK_BY_ENDING = {
    "ForAudioClassification": "audio-classification",
    "ForCausalLM": "text-generation",
    "ForCTC": "automatic-speech-recognition",
    "ForMaskedLM": "fill-mask",
    "ForQuestionAnswering": "question-answering",
    "ForTokenClassification": "token-classification",
}
"""Optimum finds a checkpoint's task by itself only on the hub."""


def has_family(folder: ModelFolder) -> bool:
    """Return whether the folder has safetensors weights of an architecture that an installed family knows."""
    return architecture_name(folder) in installed_families().architectures() and bool(weight_files(folder))


def is_buildable(folder: ModelFolder, architecture: nn.Architecture | None = None) -> bool:
    """Return whether a family builds the folder's checkpoint: as usual, or as one of its `alternatives`."""
    return has_family(folder) and (architecture or architecture_of(folder)).fits(_config_of(folder))


def why_not_buildable(folder: ModelFolder) -> UnsupportedError:
    """Return the error for a folder that has a config.json, no ONNX file, and nothing that a family builds."""
    name = architecture_name(folder)
    index = installed_families()
    if has_family(folder):
        return UnsupportedError(
            f"the {CONFIG_FILE} of {folder.name} describes a variant of {name} that is not implemented, "
            f"and it has no ONNX file. {_how_to_export(folder)}"
        )
    if name in index.architectures():
        return UnsupportedError(f"{folder.name} has no model.safetensors. Other weight formats are not read.")
    installed_families.cache_clear()  # The user may install a family, and try again in this process.
    reason = (
        f"{folder.name} is a {name or 'model that names no architecture'}, which has no builder, and it has no ONNX "
        f"file. {_how_to_export(folder)}\nThe installed families build: {', '.join(index.architectures())}."
    )
    return UnsupportedError("\n".join([reason, *index.failures]))


def _how_to_export(folder: ModelFolder) -> str:
    """Return the commands with which Optimum writes a checkpoint as ONNX. It needs older libraries than ours."""
    name = architecture_name(folder) or ""
    task = next((task for ending, task in _OPTIMUM_TASK_BY_ENDING.items() if name.endswith(ending)), "auto")
    return (
        "Export it to ONNX, and load the folder `exported` as a bare model or with a task of your own. "
        "For the architectures that Optimum knows, run:\n"
        "  python -m venv optimum && optimum/bin/pip install 'optimum-onnx[onnxruntime]'\n"
        f"  optimum/bin/optimum-cli export onnx --model {shlex.quote(folder.name)} --task {task} exported"
    )


def architecture_of(folder: ModelFolder) -> nn.Architecture:
    """Return the architecture of a folder for which `has_family` is true."""
    return _builder_of(folder).family.architectures[str(architecture_name(folder))]


def convert(
    folder: ModelFolder,
    precision: str | None,
    cache: Cache,
    alternative: nn.Architecture | None = None,
    cpu_roles: Sequence[str] = (),
) -> dict[str, Path]:
    """Return the graphs of a buildable checkpoint by their roles. They are built on first use, and then cached.

    The graphs in `cpu_roles` get quantised weights that are laid out for a CPU, whatever the others' `precision` is.
    """
    architecture = alternative or architecture_of(folder)
    weight_precision = _weight_precision(folder, architecture, precision)

    def build(output: Path) -> None:
        language_models = _language_models(_config_of(folder))
        with open_weights(folder) as weights:
            architecture.build(nn.Checkpoint(folder, weights, output, weight_precision, language_models, cpu_roles))

    digests = [folder.digest(file) for file in (CONFIG_FILE, *weight_files(folder))]
    key = [architecture_name(folder), architecture.version, weight_precision, digests, *_plugin_fingerprints(folder)]
    if architecture.build is not architecture_of(folder).build:
        key.append(architecture.task)
    if cpu_roles:
        key += [_CPU_LAYOUT_VERSION, *cpu_roles]
    label = f"{folder.name} ({weight_precision})" if weight_precision else folder.name
    entry = cache.folder("models", key, build, label)
    return {path.stem: path for path in sorted(entry.glob("*.onnx"))}


def default_context(config: Mapping[str, Any]) -> int:
    """Return the context length of a language model whose config.json states none."""
    text_config = config.get("text_config") or config
    family = _family_of_model_type(config, text_config.get("model_type"))
    if family is None or family.default_context is None:
        return _FALLBACK_CONTEXT
    return family.default_context


def default_image_processor(config: Mapping[str, Any]) -> str | None:
    """Return the image processor that a family uses where its files name none, if it has one of another name."""
    family = _family_of_model_type(config, config.get("model_type"))
    return family.image_processor if family else None


def tiling_of(folder: ModelFolder) -> type[nn.Tiling]:
    """Return how the folder's family puts a picture into a prompt. The folder may hold ONNX files and no weights."""
    config = _config_of(folder)
    builder = installed_families().builder_of(architecture_in(config))
    family = builder.family if builder else _family_of_model_type(config, config.get("model_type"))
    if family is None or family.tiling is None:
        raise UnsupportedError(
            f"{folder.name} has a vision graph, and its {CONFIG_FILE} names no installed model family "
            "that knows how to cut a picture into tiles"
        )
    return family.tiling


def _config_of(folder: ModelFolder) -> Mapping[str, Any]:
    return folder.first_json(CONFIG_FILE)


def _builder_of(folder: ModelFolder) -> InstalledFamily:
    builder = installed_families().builder_of(architecture_name(folder))
    if builder is None:
        raise why_not_buildable(folder)
    return builder


def _family_of_model_type(config: Mapping[str, Any], model_type: object) -> nn.Family | None:
    installed = installed_families().by_model_type(config).get(str(model_type))
    return installed.family if installed else None


def _weight_precision(folder: ModelFolder, architecture: nn.Architecture, precision: str | None) -> str | None:
    """Return the precision in which the weights are stored, or None if the precision is left to the backend."""
    if precision is None and architecture.weight_precisions:
        default = architecture.weight_precisions[0]
        logger.info("%s gets %s weights; set `precision` for another", folder.name, default)
        return default
    return precision if precision in architecture.weight_precisions else None


def _language_models(config: Mapping[str, Any]) -> dict[str, type[nn.LanguageModel]]:
    """Return the decoders that the build of this config may use, by `model_type`."""
    return {
        model_type: installed.family.language_model
        for model_type, installed in installed_families().by_model_type(config).items()
        if installed.family.language_model
    }


def _plugin_fingerprints(folder: ModelFolder) -> list[str]:
    """Return the fingerprints of the families that may write a part of the graphs, such as the text model."""
    config = _config_of(folder)
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    model_types = [str(section.get("model_type")).lower() for section in sections]
    by_model_type = installed_families().by_model_type(config)
    involved = [_builder_of(folder), *(by_model_type[name] for name in model_types if name in by_model_type)]
    return [part for installed in involved for part in installed.fingerprint()]
