"""A Hugging Face preprocessor_config.json, read as preprocessing steps."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.base.settings import StrictModel
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import parse_config

FILE = "preprocessor_config.json"

Side = Annotated[int, Field(ge=1, le=8192)]
Step = dict[str, Any]
"""One item of a deployment's `preprocess`."""

_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CLIP = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_SHORTER = {"size": 256, "resample": 2, "do_center_crop": True, "crop_size": 224, "default_to_square": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ConvNext": {"size": 384, "resample": 3, "crop_pct": 0.875},
    "ViT": {"size": 224, "resample": 2},
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "Beit": {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "Bit": _SHORTER | {"size": {"shortest_edge": 224}, "resample": 3} | _CLIP,
    "CLIP": _SHORTER | {"size": {"shortest_edge": 224}, "resample": 3} | _CLIP,
    "MobileNetV1": _SHORTER,
    "MobileNetV2": _SHORTER,
    "Segformer": {"size": 512, "resample": 2} | _IMAGENET,
    "Detr": {"size": 800, "max_size": 1333, "resample": 2} | _IMAGENET,
}
"""What each family of processors does where its file is silent."""
_NAMING = ("image_processor_type", "feature_extractor_type")
_WARP_FROM = 384


class _Size(StrictModel):
    height: Side | None = None
    width: Side | None = None
    shortest_edge: Side | None = None
    longest_edge: Side | None = None


class _Config(StrictModel):
    do_resize: bool = True
    size: Side | _Size
    resample: Literal[0, 1, 2, 3, 4, 5]
    crop_pct: float | None = None
    do_center_crop: bool = False
    crop_size: Side | _Size | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: float | tuple[float, float, float] = 0.5
    max_size: Side | None = None
    do_pad: bool = False
    """Without a pad_size it pads only to the largest of a batch, and ours hold pictures of one size."""
    data_format: Literal["channels_first"] = "channels_first"
    # Every picture is made RGB, and these two say only how `size` was spelt and what else was saved.
    do_convert_rgb: bool = True
    default_to_square: bool = True
    processor_class: str = ""
    # These concern the annotations used in training.
    format: str = ""
    do_convert_annotations: bool = True
    do_reduce_labels: bool = False
    reduce_labels: bool = False


def read_steps(folder: ModelFolder, usual_processor: str | None) -> list[Step]:
    """Return the steps. `usual_processor` is that of the model's family, for a file that names none."""
    source = f"{FILE} of {folder.name}"
    values = {key: value for key, value in folder.json(FILE).items() if value is not None}
    family = _family(folder, values, source, usual_processor)
    config = parse_config(_Config, _DEFAULTS[family] | {k: values[k] for k in values if k not in _NAMING}, source)
    steps = _resize(config, family, source) if config.do_resize else []
    if config.do_center_crop:
        steps.append({"center_crop": {"size": _exact(config.crop_size, source)}})
    mean, std = (config.image_mean, config.image_std) if config.do_normalize else (0.0, 1.0)
    scale = config.rescale_factor if config.do_rescale else 1
    return [*steps, {"normalize": {"scale": scale, "mean": _per_channel(mean), "std": _per_channel(std)}}]


def _family(folder: ModelFolder, values: dict[str, Any], source: str, usual_processor: str | None) -> str:
    name = next((str(values[key]) for key in _NAMING if key in values), None)
    if name is None and "config.json" in folder:
        by_lower_case = {processor.lower(): processor for processor in _DEFAULTS}
        family = usual_processor or by_lower_case.get(folder.json("config.json").get("model_type", ""))
    else:
        family = str(name).partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    if family not in _DEFAULTS:
        raise UnsupportedError(
            f"{source} is for {name or 'an unnamed processor'}, and only {', '.join(_DEFAULTS)} processors "
            "are read. Write the steps under `preprocess` in a deployment file."
        )
    return family


def _resize(config: _Config, family: str, source: str) -> list[Step]:
    how = _PILLOW_FILTERS[config.resample]
    shorter = config.size.shortest_edge if isinstance(config.size, _Size) else None
    if "crop_pct" not in _DEFAULTS[family]:
        longer = config.size.longest_edge if isinstance(config.size, _Size) else config.max_size
        if isinstance(config.size, int) and (longer or not config.default_to_square):
            shorter = config.size
        size = None if shorter else _exact(config.size, source)
        return [
            {"resize": {"size": size, "shorter_side": shorter, "longer_side": shorter and longer, "interpolation": how}}
        ]
    side = config.size if isinstance(config.size, int) else shorter
    if side is None or not config.crop_pct or not 0.1 <= config.crop_pct <= 1:
        raise UnsupportedError(f"{source} needs a size with shortest_edge, and a crop_pct from 0.1 to 1")
    if side >= _WARP_FROM:
        return [{"resize": {"size": (side, side), "interpolation": how}}]
    return [
        {"resize": {"shorter_side": int(side / config.crop_pct), "interpolation": how}},
        {"center_crop": {"size": (side, side)}},
    ]


def _exact(size: int | _Size | None, source: str) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if size is None or size.height is None or size.width is None:
        raise UnsupportedError(f"{source} needs a size with a height and a width, got {size}")
    return size.height, size.width


def _per_channel(value: float | tuple[float, float, float]) -> tuple[float, float, float]:
    return value if isinstance(value, tuple) else (value, value, value)
