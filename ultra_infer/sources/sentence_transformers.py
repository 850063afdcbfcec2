"""How a sentence-transformers repository pools and cuts a text, as the embed task's options."""

import json
import logging
from typing import Any

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.hub import HubFolder, is_hub_id

logger = logging.getLogger(__name__)

_MODES = {"cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean", "max": "max", "max_tokens": "max"}
_MODES |= {"lasttoken": "last"}


def is_model(folder: ModelFolder) -> bool:
    return "modules.json" in folder


def embed_options(folder: ModelFolder, cache: Cache) -> dict[str, Any]:
    """An ONNX copy on the hub often lacks those files. They then come from the repository that it was made from."""
    config, words = (folder.json(name) if name in folder else {} for name in ("config.json", "tokenizer_config.json"))
    limits = (config.get("max_position_embeddings"), words.get("model_max_length"))
    found = {"max_length": min((limit for limit in limits if limit and limit <= 2**20), default=512)}
    if "modules.json" in folder:
        return found | _stated(folder)
    origin = str(config.get("_name_or_path"))
    if not isinstance(folder, HubFolder) or not is_hub_id(origin):
        return found
    if (stated := cache.read("pooling", origin)) is None:
        try:
            stated = _stated(HubFolder(origin, None, cache))
        except ModelError as error:
            logger.warning("%s does not say how it pools, so check `options.pooling`: %s", folder.name, error)
            stated = {}
        cache.write("pooling", origin, stated, origin)
    return found | dict(stated)


def _stated(folder: ModelFolder) -> dict[str, Any]:
    try:
        listed = json.loads(folder.path("modules.json").read_bytes())
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
        pooling = folder.json(f"{modules['Pooling']}/config.json")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"modules.json of {folder.name} must list a Pooling module: {error!r}") from error
    modes = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    mode = str(pooling.get("pooling_mode") or "+".join(modes))
    if others := sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}) or [mode] * (mode not in _MODES):
        raise UnsupportedError(f"{folder.name} pools with {', '.join(others)}, which is not implemented")
    found: dict[str, Any] = {"pooling": _MODES[mode], "normalize": "Normalize" in modules}
    if (name := "sentence_bert_config.json") in folder and (most := folder.json(name).get("max_seq_length")):
        found["max_length"] = most
    return found
