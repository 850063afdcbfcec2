"""Translating PaddleX's image transforms into the steps of a deployment's `preprocess`.

Each transform has a function, which is called with the transform's settings as keyword arguments. So the parameters
have PaddleX's names and defaults, and a setting that we do not know raises a TypeError.

Classifiers and segmenters give a size as (width, height). Detectors give it as (height, width), as we do.
"""

from collections.abc import Callable
from typing import Any

Steps = list[dict[str, Any]]

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)

# Our names for OpenCV's interpolations, by OpenCV's numbers and by those of its names that differ from ours.
_INTERPOLATION_BY_NUMBER = ("nearest", "bilinear", "bicubic", "box", "lanczos")
_INTERPOLATION_BY_NAME = {"linear": "bilinear", "cubic": "bicubic", "area": "box", "lanczos4": "lanczos"}
_OPENCV_CUBIC = 2

_KEEP_SIZE = -1


def _classifier_resize(
    resize_short: Any = None, size: Any = None, backend: str = "cv2", interpolation: str = "linear"
) -> Steps:
    library = "pillow" if backend.lower() == "pil" else "opencv"
    if resize_short:
        return _resize_steps(interpolation, library, shorter_side=resize_short)
    return _resize_steps(interpolation, library, size=_height_first(size))


def _classifier_crop(size: Any = 224) -> Steps:
    return [{"center_crop": {"size": _height_first(size)}}]


def _classifier_normalize(
    mean: Any = _IMAGENET_MEAN, std: Any = _IMAGENET_STD, scale: Any = 1 / 255, order: Any = "", channel_num: int = 3
) -> Steps:
    """`order` and `channel_num` are accepted, and have no effect."""
    return _normalize_steps(mean, std, scale)


def _detector_resize(target_size: Any, keep_ratio: bool = False, interp: int | str = _OPENCV_CUBIC) -> Steps:
    return _resize_steps(interp, "opencv", size=_pair(target_size), keep_ratio=keep_ratio)


def _detector_normalize(
    norm_type: Any = None, mean: Any = _IMAGENET_MEAN, std: Any = _IMAGENET_STD, is_scale: bool = True
) -> Steps:
    scale = 1 / 255 if is_scale else 1
    if norm_type in (None, "none", "mean_std"):
        return _normalize_steps(mean, std, scale)
    return _normalize_steps(mean=0, std=1, scale=scale)


def _detector_pad(size: Any, fill_value: Any = (114, 114, 114)) -> Steps:
    return [{"pad": {"size": _pair(size), "fill": fill_value}}]


def _detector_pad_to_stride(stride: int = 32) -> Steps:
    return [{"pad": {"multiple_of": max(stride, 1), "fill": None}}]


def _segmenter_resize(
    target_size: Any = _KEEP_SIZE, keep_ratio: bool = True, size_divisor: Any = 32, interp: str = "linear"
) -> Steps:
    size = _height_first(target_size)
    if _KEEP_SIZE in size:
        return []
    return _resize_steps(interp, "opencv", size=size, keep_ratio=keep_ratio, multiple_of=size_divisor or 1)


def _segmenter_normalize(mean: Any = 0.5, std: Any = 0.5) -> Steps:
    return _normalize_steps(mean, std, scale=1 / 255)


def _channels_first() -> Steps:
    """Return no steps, because our preprocessing puts the channels first by itself."""
    return []


TRANSFORMS_BY_KIND: dict[str, dict[str, Callable[..., Steps]]] = {
    "classifier": {
        "ResizeImage": _classifier_resize,
        "CropImage": _classifier_crop,
        "NormalizeImage": _classifier_normalize,
        "ToCHWImage": _channels_first,
    },
    "detector": {
        "Resize": _detector_resize,
        "NormalizeImage": _detector_normalize,
        "Pad": _detector_pad,
        "PadStride": _detector_pad_to_stride,
        "Permute": _channels_first,
    },
    "segmenter": {
        "Resize": _segmenter_resize,
        "Normalize": _segmenter_normalize,
    },
}
"""For each kind of model, the function that translates each transform, by PaddleX's name for it."""


def _resize_steps(interpolation: int | str, library: str, **size_settings: Any) -> Steps:
    if isinstance(interpolation, int):
        name = _INTERPOLATION_BY_NUMBER[interpolation]
    else:
        name = _INTERPOLATION_BY_NAME.get(interpolation.lower(), interpolation.lower())
    return [{"resize": {**size_settings, "interpolation": name, "library": library}}]


def _normalize_steps(mean: Any, std: Any, scale: float | str) -> Steps:
    return [{"normalize": {"scale": _parse_fraction(scale), "mean": _per_channel(mean), "std": _per_channel(std)}}]


def _parse_fraction(value: float | str) -> float:
    """Return a number that may be written as a division, such as `1.0/255.0`."""
    numerator, _, denominator = str(value).strip("() ").partition("/")
    return float(numerator) / float(denominator or 1)


def _per_channel(value: Any) -> Any:
    return [value, value, value] if isinstance(value, int | float) else value


def _pair(size: Any) -> list[int]:
    """Return a size as its two sides. One number means a square."""
    return [size, size] if isinstance(size, int) else list(size)


def _height_first(size: Any) -> list[int]:
    """Return a size that is written as (width, height) in our order."""
    return list(reversed(_pair(size)))
