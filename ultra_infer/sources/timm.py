"""Reading the config.json of a timm checkpoint: its preprocessing and its class names."""

import math
from collections.abc import Mapping
from importlib import resources
from typing import Any, Literal

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from ultra_infer.base.errors import UnsupportedError

ARCHITECTURE_PREFIX = "timm/"
"""timm's checkpoints name no class of transformers. A family lists one as `timm/resnet18`."""

_IMAGENET_CLASSES = 1000
_IMAGENET_NAMES_FILE = "imagenet_classes.txt"
"""The WordNet names of the classes of ImageNet-1k (Russakovsky et al., 2015), in their usual order."""


class _PretrainedConfig(pydantic.BaseModel):
    """The keys of `pretrained_cfg` that decide how a picture is prepared, with timm's defaults."""

    input_size: tuple[Literal[1, 3], PositiveInt, PositiveInt] = (3, 224, 224)
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = "bicubic"
    crop_pct: float = Field(0.875, ge=0.1, le=1)
    crop_mode: Literal["center", "squash"] = "center"
    mean: list[float] = Field([0.485, 0.456, 0.406], min_length=1, max_length=3)
    std: list[PositiveFloat] = Field([0.229, 0.224, 0.225], min_length=1, max_length=3)


def is_checkpoint(config: Mapping[str, Any]) -> bool:
    """Tell whether timm wrote a config.json."""
    return isinstance(config.get("architecture"), str) and isinstance(config.get("pretrained_cfg"), Mapping)


def input_size(config: Mapping[str, Any]) -> tuple[int, int, int]:
    """Return the channels, the height and the width of the pictures that the model was trained on."""
    return _pretrained_config(config).input_size


def read_steps(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the steps that do what timm's `create_transform` does with the checkpoint's `pretrained_cfg`."""
    settings = _pretrained_config(config)
    channels, height, width = settings.input_size
    uncropped = [math.floor(side / settings.crop_pct) for side in (height, width)]
    if settings.crop_mode == "center" and height != width:
        raise UnsupportedError("timm's centre crop is read only for a square input. List the steps under `preprocess`.")
    size = {"size": uncropped} if settings.crop_mode == "squash" else {"shorter_side": uncropped[0]}
    return [
        {"resize": {**size, "interpolation": settings.interpolation}},
        {"center_crop": {"size": (height, width), "rounding": "to_even"}},
        {"normalize": {"mean": (settings.mean * 3)[:3], "std": (settings.std * 3)[:3]}},
        {"layout": {"channels": "grey" if channels == 1 else "rgb"}},
    ]


def labels_of(config: Mapping[str, Any]) -> list[str] | None:
    """Return the class names. As in timm, a model of 1,000 classes that names none has ImageNet's."""
    names = config.get("label_names") or config["pretrained_cfg"].get("label_names")
    if isinstance(names, Mapping):  # Some classes may have no name.
        return [str(names.get(str(index), index)) for index in range(config.get("num_classes", len(names)))]
    if isinstance(names, list):
        return [str(name) for name in names]
    if config.get("num_classes") == _IMAGENET_CLASSES:
        return resources.files(__package__).joinpath(_IMAGENET_NAMES_FILE).read_text("utf-8").splitlines()
    return None


def _pretrained_config(config: Mapping[str, Any]) -> _PretrainedConfig:
    stated = {key: value for key, value in config["pretrained_cfg"].items() if value is not None}
    if channels := (config.get("model_args") or {}).get("in_chans"):
        stated["input_size"] = [channels, *stated.get("input_size", (3, 224, 224))[1:]]
    try:
        return _PretrainedConfig.model_validate(stated)
    except pydantic.ValidationError as error:
        key = error.errors()[0]["loc"][0]
        raise UnsupportedError(
            f"pretrained_cfg has a setting that is not implemented: {key} = {stated[key]!r:.80}. "
            "List the steps under `preprocess`."
        ) from None
