"""Translating a Hugging Face preprocessor_config.json into the steps of a deployment's `preprocess`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.base.settings import StrictModel
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import CONFIG_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, parse_config

FILE = "preprocessor_config.json"

_Pixels = Annotated[int, Field(ge=1, le=8192)]
_Step = dict[str, Any]
"""One item of a deployment's `preprocess`, such as `{"center_crop": {"size": (224, 224)}}`."""

_PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""The interpolations, in the order of Pillow's numbers for them. `resample` is such a number."""
_BILINEAR = _PILLOW_FILTERS.index("bilinear")
_BICUBIC = _PILLOW_FILTERS.index("bicubic")

_IMAGENET_STATISTICS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CLIP_STATISTICS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_CROP_TO_224 = {"do_center_crop": True, "crop_size": 224}
_MOBILENET_DEFAULTS = {"size": 256, "default_to_square": False, "resample": _BILINEAR, **_CROP_TO_224}
_CLIP_DEFAULTS = {
    "size": {"shortest_edge": 224},
    "default_to_square": False,
    "resample": _BICUBIC,
    **_CROP_TO_224,
    **_CLIP_STATISTICS,
}
_DEFAULTS_BY_PROCESSOR: dict[str, dict[str, Any]] = {
    "ConvNext": {"size": 384, "resample": _BICUBIC, "crop_pct": 0.875},
    "ViT": {"size": 224, "resample": _BILINEAR},
    "DeiT": {"size": 256, "resample": _BICUBIC, **_CROP_TO_224},
    "Beit": {"size": 256, "resample": _BICUBIC, **_CROP_TO_224},
    "Bit": _CLIP_DEFAULTS,
    "CLIP": _CLIP_DEFAULTS,
    "MobileNetV1": _MOBILENET_DEFAULTS,
    "MobileNetV2": _MOBILENET_DEFAULTS,
    "Segformer": {"size": 512, "resample": _BILINEAR, **_IMAGENET_STATISTICS},
    "RTDetr": {"size": 640, "resample": _BILINEAR, "do_normalize": False, **_IMAGENET_STATISTICS},
    "Detr": {"size": 800, "max_size": 1333, "resample": _BILINEAR, **_IMAGENET_STATISTICS},
}
"""The processors that we know, each with the values that transformers uses for the keys that a file leaves out."""

_CLASS_NAME_KEYS = ("image_processor_type", "feature_extractor_type")
"""The key that names the processor's class, and its older spelling."""
_NO_CROP_FROM_SIDE = 384
"""From this size on, a processor with `crop_pct` stretches the image to a square and does not crop it."""


class _Size(StrictModel):
    """A size that is written as a mapping. It has either a height and a width, or limits on the edges."""

    height: _Pixels | None = None
    width: _Pixels | None = None
    shortest_edge: _Pixels | None = None
    longest_edge: _Pixels | None = None


class _ProcessorConfig(StrictModel):
    """The keys of preprocessor_config.json that we implement, or that cannot change the result."""

    do_resize: bool = True
    size: _Pixels | _Size
    resample: Literal[0, 1, 2, 3, 4, 5]
    crop_pct: float | None = None
    do_center_crop: bool = False
    crop_size: _Pixels | _Size | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: float | tuple[float, float, float] = 0.5
    max_size: _Pixels | None = None
    """The older spelling of `size.longest_edge`."""
    do_pad: bool = False
    """This has no effect. Without `pad_size` it pads to a batch's largest image, and our batches are of one size."""
    data_format: Literal["channels_first"] = "channels_first"
    do_convert_rgb: bool = True
    """This has no effect, because we convert every image to RGB."""
    default_to_square: bool = True
    """Whether a `size` that is one number means a square. Otherwise it means the shorter side."""
    processor_class: str = ""
    """This only says what else was saved with the image processor."""
    # The rest concern the annotations that are used in training.
    format: str = ""
    do_convert_annotations: bool = True
    do_reduce_labels: bool = False
    reduce_labels: bool = False


def takes_pictures(folder: ModelFolder) -> bool:
    """Tell whether a checkpoint has an image processor and no tokenizer. A speech model's processor has no `size`."""
    has_tokenizer = TOKENIZER_FILE in folder or TOKENIZER_CONFIG_FILE in folder
    return not has_tokenizer and "size" in folder.first_json(FILE)


def read_steps(folder: ModelFolder, usual_processor: str | None) -> list[_Step]:
    """Return the steps that do what a folder's image processor does.

    `usual_processor` is the processor of the model's family. It is used if the file names none.
    """
    source = f"{FILE} of {folder.name}"
    values = {key: value for key, value in folder.json(FILE).items() if value is not None}
    processor = _identify_processor(folder, values, usual_processor, source)
    defaults = _DEFAULTS_BY_PROCESSOR[processor]
    settings = {key: value for key, value in values.items() if key not in _CLASS_NAME_KEYS}
    config = parse_config(_ProcessorConfig, defaults | settings, source)

    steps = []
    if config.do_resize:
        if "crop_pct" in defaults:
            steps.extend(_resize_steps_with_crop_pct(config, source))
        else:
            steps.append(_resize_step(config, source))
    if config.do_center_crop:
        steps.append({"center_crop": {"size": _height_and_width(config.crop_size, source)}})
    steps.append(_normalize_step(config))
    return steps


def _identify_processor(folder: ModelFolder, values: dict[str, Any], usual_processor: str | None, source: str) -> str:
    """Return the processor's key in `_DEFAULTS_BY_PROCESSOR`. Raise `UnsupportedError` if it has none."""
    class_name = next((str(values[key]) for key in _CLASS_NAME_KEYS if key in values), None)
    processor = None
    if class_name is not None:
        # ViTImageProcessor, ViTImageProcessorFast and ViTFeatureExtractor are all ViT.
        processor = class_name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    elif CONFIG_FILE in folder:
        processor = usual_processor or _processor_named_after_model_type(folder)

    if processor not in _DEFAULTS_BY_PROCESSOR:
        raise UnsupportedError(
            f"{source} is for {class_name or 'an unnamed processor'}, and only {', '.join(_DEFAULTS_BY_PROCESSOR)} "
            "processors are read. Write the steps under `preprocess` in a deployment file."
        )
    return processor


def _processor_named_after_model_type(folder: ModelFolder) -> str | None:
    by_lower_case = {processor.lower(): processor for processor in _DEFAULTS_BY_PROCESSOR}
    model_type = folder.json(CONFIG_FILE).get("model_type", "")
    return by_lower_case.get(model_type)


def _resize_step(config: _ProcessorConfig, source: str) -> _Step:
    """Return the step that resizes by the shorter side if the config has one, and else to an exact size."""
    if isinstance(config.size, _Size):
        shorter_side = config.size.shortest_edge
        longer_side = config.size.longest_edge
    else:
        is_square = config.default_to_square and not config.max_size
        shorter_side = None if is_square else config.size
        longer_side = config.max_size

    exact_size = None
    if shorter_side is None:
        exact_size = _height_and_width(config.size, source)
        longer_side = None
    return {
        "resize": {
            "size": exact_size,
            "shorter_side": shorter_side,
            "longer_side": longer_side,
            "interpolation": _PILLOW_FILTERS[config.resample],
        }
    }


def _resize_steps_with_crop_pct(config: _ProcessorConfig, source: str) -> list[_Step]:
    """Return the steps of ConvNext's resize, whose result is a square that is `crop_pct` of the shorter side."""
    side = config.size if isinstance(config.size, int) else config.size.shortest_edge
    if side is None or config.crop_pct is None or not 0.1 <= config.crop_pct <= 1:
        raise UnsupportedError(f"{source} needs a size with shortest_edge, and a crop_pct from 0.1 to 1")

    interpolation = _PILLOW_FILTERS[config.resample]
    if side >= _NO_CROP_FROM_SIDE:
        return [{"resize": {"size": (side, side), "interpolation": interpolation}}]
    return [
        {"resize": {"shorter_side": int(side / config.crop_pct), "interpolation": interpolation}},
        {"center_crop": {"size": (side, side)}},
    ]


def _normalize_step(config: _ProcessorConfig) -> _Step:
    """Return the step that rescales and normalises. Whichever is switched off gets values that change nothing."""
    scale = config.rescale_factor if config.do_rescale else 1
    mean = config.image_mean if config.do_normalize else 0.0
    std = config.image_std if config.do_normalize else 1.0
    return {"normalize": {"scale": scale, "mean": _per_channel(mean), "std": _per_channel(std)}}


def _height_and_width(size: int | _Size | None, source: str) -> tuple[int, int]:
    """Return an exact size, where one number means a square. Raise `UnsupportedError` for any other kind of size."""
    if isinstance(size, int):
        return size, size
    if size is None or size.height is None or size.width is None:
        raise UnsupportedError(f"{source} needs a size with a height and a width, got {size}")
    return size.height, size.width


def _per_channel(value: float | tuple[float, float, float]) -> tuple[float, float, float]:
    return value if isinstance(value, tuple) else (value, value, value)
