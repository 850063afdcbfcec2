"""Reading how a sentence-transformers model truncates, pools and normalises a text, as the embed task's options."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.hub import HubFolder, is_hub_id
from ultra_infer.sources.huggingface import CONFIG_FILE

logger = logging.getLogger(__name__)

_MODULES_FILE = "modules.json"
"""This file lists the modules that a text passes through, each with the subfolder that has its config."""
_IMPLEMENTED_MODULES = {"Transformer", "Pooling", "Normalize"}

_POOLING_BY_MODE = {
    "cls": "cls",
    "cls_token": "cls",
    "mean": "mean",
    "mean_tokens": "mean",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
}
"""Our `pooling` option for each name that sentence-transformers has for a pooling mode."""
_MODE_SWITCH_PREFIX = "pooling_mode_"

_USUAL_MAX_LENGTH = 512
_LONGEST_REAL_LIMIT = 2**20
"""A tokenizer that has no limit saves a huge number as its `model_max_length`."""


def is_model(folder: ModelFolder) -> bool:
    """Tell whether sentence-transformers saved this folder."""
    return _MODULES_FILE in folder


def embed_options(folder: ModelFolder, cache: Cache) -> dict[str, Any]:
    """Return `max_length` for any text encoder, and also `pooling` and `normalize` if the model states them."""
    options = {"max_length": _token_limit(folder)}
    if is_model(folder):
        return options | _read_module_options(folder)
    return options | _options_of_original_model(folder, cache)


def _token_limit(folder: ModelFolder) -> int:
    """Return the most tokens that both the model and its tokenizer take."""
    model_limit = folder.first_json(CONFIG_FILE).get("max_position_embeddings")
    tokenizer_limit = folder.first_json("tokenizer_config.json").get("model_max_length")
    limits: list[int] = [limit for limit in (model_limit, tokenizer_limit) if limit and limit <= _LONGEST_REAL_LIMIT]
    return min(limits, default=_USUAL_MAX_LENGTH)


def _options_of_original_model(folder: ModelFolder, cache: Cache) -> dict[str, Any]:
    """Return the options of the repository that a hub model was exported from, if its config.json names one.

    An ONNX copy on the hub often lacks the files of sentence-transformers, while its original has them.
    """
    original = str(folder.first_json(CONFIG_FILE).get("_name_or_path"))
    if not isinstance(folder, HubFolder) or not is_hub_id(original):
        return {}

    options = cache.read("pooling", original)
    if options is None:
        try:
            options = _read_module_options(HubFolder(original, None, cache))
        except ModelError as error:
            logger.warning("%s does not say how it pools, so check `options.pooling`: %s", folder.name, error)
            options = {}
        cache.write("pooling", original, options, original)
    return dict(options)


def _read_module_options(folder: ModelFolder) -> dict[str, Any]:
    """Return the options that stand for a model's modules. Raise `UnsupportedError` if one has no equivalent."""
    try:
        subfolder_by_module = _read_modules(folder)
        pooling_config = folder.json(f"{subfolder_by_module['Pooling']}/config.json")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"{_MODULES_FILE} of {folder.name} must list a Pooling module: {error!r}") from error

    mode = _pooling_mode(pooling_config)
    unsupported = sorted(subfolder_by_module.keys() - _IMPLEMENTED_MODULES)
    if not unsupported and mode not in _POOLING_BY_MODE:
        unsupported = [mode]
    if unsupported:
        raise UnsupportedError(f"{folder.name} pools with {', '.join(unsupported)}, which is not implemented")

    options = {"pooling": _POOLING_BY_MODE[mode], "normalize": "Normalize" in subfolder_by_module}
    max_length = folder.first_json("sentence_bert_config.json").get("max_seq_length")
    if max_length:
        options["max_length"] = max_length
    return options


def _read_modules(folder: ModelFolder) -> dict[str, str]:
    """Return each module's subfolder by the name of its class, such as Pooling."""
    subfolder_by_module = {}
    for module in json.loads(folder.path(_MODULES_FILE).read_bytes()):
        class_name = module["type"].rpartition(".")[2]
        subfolder_by_module[class_name] = module["path"]
    return subfolder_by_module


def _pooling_mode(config: Mapping[str, Any]) -> str:
    """Return the mode in a Pooling module's config. If several are switched on, their names are joined with `+`.

    A config either names its mode, or has a switch for each mode, such as `pooling_mode_mean_tokens`.
    """
    if config.get("pooling_mode"):
        return str(config["pooling_mode"])
    switches = [key for key, is_on in config.items() if key.startswith(_MODE_SWITCH_PREFIX) and is_on]
    return "+".join(key.removeprefix(_MODE_SWITCH_PREFIX) for key in switches)
