"""Reading what sentence-transformers saves beside a checkpoint: its modules, its prompts and its settings.

Every setting that the library applies is read here, or refused by its name.
"""

import fnmatch
import json
import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.hub import HubFolder, is_hub_id
from ultra_infer.sources.hub_errors import AbsentFromHubError
from ultra_infer.sources.huggingface import CONFIG_FILE, token_limit

logger = logging.getLogger(__name__)

MODULES_FILE = "modules.json"
"""This file lists the modules that a text passes through, each with the subfolder that has its config."""
MODEL_CONFIG_FILE = "config_sentence_transformers.json"

_TRANSFORMER_CONFIG_FILES = "sentence_*_config.json"
"""This is sentence_bert_config.json, which early versions named after the model's family."""
_LIBRARY_PREFIX = "sentence_transformers."
_MODULES_AFTER_POOLING = ("Dense", "Dropout", "LayerNorm", "Normalize")
_SENTENCE_EMBEDDING = "sentence_embedding"

_POOLING_BY_MODE = {
    "cls": "cls",
    "cls_token": "cls",
    "max": "max",
    "max_tokens": "max",
    "mean": "mean",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_length",
    "weightedmean": "weighted_mean",
    "weightedmean_tokens": "weighted_mean",
    "lasttoken": "last",
}
"""Our `pooling` option for each name that the library has for a mode, in the order in which it joins several."""

_UNIMPLEMENTED_SETTINGS = ("processing_kwargs", "query_length", "document_length", "query_expansion")
_ARGUMENT_SETTINGS = (
    *("model_args", "tokenizer_args", "config_args"),
    *("model_kwargs", "processor_kwargs", "config_kwargs"),
)
_HARMLESS_ARGUMENTS = ("trust_remote_code", "attn_implementation", "padding_side", "dtype", "torch_dtype")


@dataclass(frozen=True)
class SavedModule:
    """One entry of modules.json."""

    kind: str
    """The name of its class, such as Dense."""
    subfolder: str
    config: Mapping[str, Any]

    @property
    def weights_file(self) -> str:
        """The name of the file that has its weights, if it has any."""
        return f"{self.subfolder}/model.safetensors"


def is_model(folder: ModelFolder) -> bool:
    """Tell whether sentence-transformers saved this folder as an embedding model."""
    return MODULES_FILE in folder and not is_cross_encoder(folder)


def is_cross_encoder(folder: ModelFolder) -> bool:
    """Tell whether the folder says that it has a model which scores pairs of texts."""
    config = folder.first_json(CONFIG_FILE)
    is_marked = "sbert_ce_default_activation_function" in config or "sentence_transformers" in config
    saved_type = folder.first_json(MODEL_CONFIG_FILE).get("model_type")
    return saved_type == "CrossEncoder" or (is_marked and MODULES_FILE not in folder)


def embed_options(folder: ModelFolder, cache: Cache) -> dict[str, Any]:
    """Return `max_length` for any text encoder, and also the other options of `embed` that the model states."""
    options = {"max_length": token_limit(folder)}
    if is_model(folder):
        return options | _read_embed_options(folder)
    return options | _options_of_original_model(folder, cache)


def rerank_options(folder: ModelFolder) -> dict[str, Any]:
    """Return the options of `rerank` that a cross-encoder states."""
    if is_cross_encoder(folder) and MODULES_FILE in folder:
        others = [module.kind for module in _read_modules(folder)[1:]]
        if others:
            raise UnsupportedError(f"{folder.name} scores with {', '.join(others)}, which is not implemented")
    options = {"max_length": token_limit(folder)} | _transformer_options(folder)

    model_config = folder.first_json(MODEL_CONFIG_FILE)
    if model_config.get("default_prompt_name"):
        options["prefix"] = _prompts(model_config).get(model_config["default_prompt_name"], "")
    config = folder.first_json(CONFIG_FILE)
    activation = (
        model_config.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if activation:
        name = activation.rpartition(".")[2]
        if name not in ("Identity", "Sigmoid"):
            raise UnsupportedError(f"{folder.name} has the activation_fn {activation}, which is not implemented")
        options["activation"] = "none" if name == "Identity" else "sigmoid"
    return options


def modules_after_pooling(folder: ModelFolder) -> list[SavedModule]:
    """Return the modules that change the pooled vector, in order. A last Normalize is the option `normalize`."""
    if not is_model(folder):
        return []
    _, modules = _pooling_and_later_modules(folder)
    return modules[:-1] if modules and modules[-1].kind == "Normalize" else modules


def saved_truncation(folder: ModelFolder) -> int | None:
    """Return the number of dimensions to which the library cuts this model's vectors, if it does."""
    dimensions: int | None = folder.first_json(MODEL_CONFIG_FILE).get("truncate_dim")
    return dimensions


def _options_of_original_model(folder: ModelFolder, cache: Cache) -> dict[str, Any]:
    """Return the options of the repository that a hub model was exported from, if its config.json names one.

    An ONNX copy on the hub often lacks the files of sentence-transformers, while its original has them.
    """
    original = str(folder.first_json(CONFIG_FILE).get("_name_or_path"))
    is_onnx_copy = isinstance(folder, HubFolder) and any(name.endswith(".onnx") for name in folder.files)
    if not is_onnx_copy or not is_hub_id(original):
        return {}

    options = cache.read("original-options", original)
    if options is not None:
        return dict(options)
    try:
        original_folder = HubFolder(original, None, cache)
        options = _read_embed_options(original_folder)
        if modules_after_pooling(original_folder):
            raise UnsupportedError(f"{folder.name} lacks the layers that follow the pooling. Load {original}.")
    except ModelError as error:
        message = f"{folder.name} does not say how it pools, so check `options.pooling`: {error}"
        if isinstance(error, AbsentFromHubError):
            logger.warning("%s", message)
            cache.write("original-options", original, {}, original)
        else:  # The next load asks again, and may then give other vectors. A program with no log must hear of that too.
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}
    if original_folder.is_fully_listed:
        cache.write("original-options", original, options, original)
    return options


def _read_embed_options(folder: ModelFolder) -> dict[str, Any]:
    """Return the options that stand for a model's modules and prompts. Those with their defaults are left out."""
    pooling, later_modules = _pooling_and_later_modules(folder)
    options = _transformer_options(folder) | {
        "pooling": _pooling_option(folder, pooling.config),
        "normalize": bool(later_modules) and later_modules[-1].kind == "Normalize",
    }
    if not pooling.config.get("include_prompt", True):
        options["pool_prompt"] = False

    model_config = folder.first_json(MODEL_CONFIG_FILE)
    if model_config.get("prompts"):
        options["prompts"] = _prompts(model_config)
    if model_config.get("default_prompt_name"):
        options["prompt_name"] = model_config["default_prompt_name"]
    return options


def _prompts(model_config: Mapping[str, Any]) -> dict[str, str]:
    return {name: text or "" for name, text in (model_config.get("prompts") or {}).items()}


def _transformer_options(folder: ModelFolder) -> dict[str, Any]:
    """Return the options that the first module's config sets."""
    config = folder.first_json(*fnmatch.filter(folder.files, _TRANSFORMER_CONFIG_FILES))
    unimplemented = [name for name in _UNIMPLEMENTED_SETTINGS if config.get(name)]
    for name in _ARGUMENT_SETTINGS:
        unimplemented += [f"{name}.{key}" for key in config.get(name) or () if key not in _HARMLESS_ARGUMENTS]
    modalities = config.get("modality_config") or {}
    if "message" in modalities:  # The library then puts each text through the chat template.
        unimplemented.append("modality_config.message")
    if modalities.get("text", {}).get("method_output_name") not in (None, "last_hidden_state", "logits"):
        unimplemented.append("modality_config.text.method_output_name")
    if unimplemented:
        raise UnsupportedError(f"{folder.name} sets {', '.join(unimplemented)}, which is not implemented")

    options = {"max_length": config.get("max_seq_length"), "lower_case": config.get("do_lower_case")}
    return {name: value for name, value in options.items() if value}


def _pooling_and_later_modules(folder: ModelFolder) -> tuple[SavedModule, list[SavedModule]]:
    """Return the Pooling module and those after it. Raise `UnsupportedError` unless we have all of the modules."""
    modules = [module for module in _read_modules(folder) if module.kind != "Dropout"]
    kinds = [module.kind for module in modules]
    unimplemented = sorted(set(kinds) - {"Transformer", "Pooling", *_MODULES_AFTER_POOLING})
    if unimplemented:
        raise UnsupportedError(f"{folder.name} pools with {', '.join(unimplemented)}, which is not implemented")
    if "Pooling" not in kinds:
        raise ModelError(f"{MODULES_FILE} of {folder.name} must list a Pooling module")

    position = kinds.index("Pooling")
    later_modules = modules[position + 1 :]
    if set(kinds[:position]) - {"Transformer"} or not set(kinds[position + 1 :]) <= set(_MODULES_AFTER_POOLING):
        raise UnsupportedError(f"{folder.name} has the modules {', '.join(kinds)}, in an order that is not implemented")
    for module in later_modules:
        for key in ("module_input_name", "module_output_name"):
            if module.config.get(key) not in (None, _SENTENCE_EMBEDDING):
                raise UnsupportedError(f"{folder.name} sets {key} of {module.kind}, which is not implemented")
    if not modules[position].config:
        raise ModelError(f"{folder.name} has no {modules[position].subfolder}/config.json")
    return modules[position], later_modules


def _read_modules(folder: ModelFolder) -> list[SavedModule]:
    """Return the entries of modules.json. A module that is the model's own code keeps its whole name."""
    modules = []
    try:
        for entry in json.loads(folder.path(MODULES_FILE).read_bytes()):
            kind = entry["type"].rpartition(".")[2] if entry["type"].startswith(_LIBRARY_PREFIX) else entry["type"]
            modules.append(SavedModule(kind, entry["path"], folder.first_json(f"{entry['path']}/config.json")))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"{MODULES_FILE} of {folder.name} must list a Pooling module: {error!r}") from error
    return modules


def _pooling_option(folder: ModelFolder, config: Mapping[str, Any]) -> str | list[str]:
    """Return the one or more modes of a Pooling module.

    A config either names its modes, or has a switch for each mode, such as `pooling_mode_mean_tokens`.
    """
    named = config.get("pooling_mode")
    if named:
        modes = [named] if isinstance(named, str) else named
    else:
        modes = [mode for mode in _POOLING_BY_MODE if config.get(f"pooling_mode_{mode}")] or ["mean"]
    for mode in modes:
        if mode not in _POOLING_BY_MODE:
            raise UnsupportedError(f"{folder.name} pools with {mode}, which is not implemented")
    poolings = [_POOLING_BY_MODE[mode] for mode in modes]
    return poolings[0] if len(poolings) == 1 else poolings
