"""The architectures that are built from safetensors, and converting one through the cache."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import UnsupportedError
from ultra_infer.models import decoder, detr, idefics3, resnet, vit
from ultra_infer.models.architecture import Architecture
from ultra_infer.models.checkpoint import weight_files
from ultra_infer.sources.folder import ModelFolder

logger = logging.getLogger(__name__)


ARCHITECTURES: dict[str, Architecture] = {
    name: architecture
    for module in (resnet, vit, detr, decoder, idefics3)
    for name, architecture in module.ARCHITECTURES.items()
}


def architecture_name(folder: ModelFolder) -> str | None:
    names = folder.json("config.json").get("architectures") if "config.json" in folder else None
    return str(names[0]) if isinstance(names, list) and names else None


def is_buildable(folder: ModelFolder) -> bool:
    known = ARCHITECTURES.get(str(architecture_name(folder)))
    return bool(known and known.fits(folder) and weight_files(folder))


def why_not_buildable(folder: ModelFolder) -> UnsupportedError:
    if (name := architecture_name(folder)) in ARCHITECTURES:
        return UnsupportedError(f"{folder.name} has no model.safetensors. Other weight formats are not read.")
    return UnsupportedError(
        f"{folder.name} is a {name or 'model that names no architecture'}, which has no builder, and it has "
        f"no ONNX file. Export it to ONNX. The built-in architectures are: {', '.join(ARCHITECTURES)}."
    )


def convert(folder: ModelFolder, precision: str | None, cache: Cache) -> dict[str, Path]:
    """The checkpoint's graphs by role, built on first use."""
    name = str(architecture_name(folder))
    architecture = ARCHITECTURES[name]
    stored = precision if precision in architecture.weight_precisions else None
    if precision is None and architecture.weight_precisions:
        stored = architecture.weight_precisions[0]
        logger.info("%s gets %s weights; set `precision` for another", folder.name, stored)
    content = [folder.digest(file) for file in ("config.json", *weight_files(folder))]
    built = cache.folder(
        "models",
        [name, architecture.version, stored, content],
        lambda output: architecture.build(folder, output, stored),
        f"{folder.name} ({stored})" if stored else folder.name,
    )
    return {path.stem: path for path in sorted(built.glob("*.onnx"))}


def architecture_of(folder: ModelFolder) -> Architecture:
    """Return the architecture of a folder for which `is_buildable` is true."""
    return ARCHITECTURES[str(architecture_name(folder))]


def default_context(config: Mapping[str, Any]) -> int:
    """Return the context length of a language model whose config.json states none."""
    text = config.get("text_config") or config
    return decoder.DEFAULT_CONTEXTS.get(text.get("model_type", ""), 2048)


def default_image_processor(config: Mapping[str, Any]) -> str | None:
    """Return the image processor that a family uses where its files name none, if it has one of another name."""
    return {"resnet": "ConvNext"}.get(config.get("model_type", ""))
