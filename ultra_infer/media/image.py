"""Reading whatever a user calls an image into an upright RGB picture."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ultra_infer.base.errors import InputError
from ultra_infer.base.files import files_under
from ultra_infer.ir.tensor import Array

ImageLike: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | Array
ChannelOrder: TypeAlias = Literal["bgr", "rgb"]

MAX_PIXELS = 80_000_000
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm", ".pbm")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
"""Pillow knows more, and hands some of those to other programs."""
_CHANNELS = (1, 3, 4)
_ORIENTATION, _FULL_SIZE = 0x0112, "ultra_infer_full_size"
_WORTH_REDUCING = 2_000_000
_SPARE = 1.4
"""A reduced picture keeps this much more than is needed, so that the model's own resizing still does the smoothing."""

Needed: TypeAlias = Callable[[tuple[int, int]], float]


def read_image(source: ImageLike, channel_order: ChannelOrder = "bgr", needed: Needed | None = None) -> Image.Image:
    """`channel_order` is that of an array. The result may be `source` itself, so do not draw on it.

    `needed` tells what share of a size will be used. With it, a large JPEG may come smaller than its `full_size`.
    """
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source, channel_order))
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
        raise InputError(f"an image is a path, bytes, a PIL image or an array, got {type(source).__name__}")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, Image.Image):
            return _decode(source, name)
        with Path(source).open("rb") if isinstance(source, str | os.PathLike) else io.BytesIO(source) as file:
            return _decode(Image.open(file, formats=_readable_formats()), name, needed)
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{name} has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def can_be_reduced(path: Path) -> bool:
    """Whether it is a JPEG so large that `read_image` may decode it at a smaller size."""
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            return image.width * image.height > _WORTH_REDUCING
    except (OSError, Image.DecompressionBombError):
        return False


def full_size(image: Image.Image) -> tuple[int, int]:
    return getattr(image, _FULL_SIZE, image.size)


def list_images(folder: Path) -> list[Path]:
    return sorted(files_under(folder, SUFFIXES))


def _readable_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _check_size(width: int, height: int, name: str) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(f"{name} is {width} by {height}, and must have from 1 to {MAX_PIXELS:,} pixels")


def _decode(image: Image.Image, name: str, needed: Needed | None = None) -> Image.Image:
    _check_size(*image.size, name)
    stored, full = image.size, None
    if needed and image.format in ("JPEG", "MPO") and image.width * image.height > _WORTH_REDUCING:
        full = stored[::-1] if image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8) else stored
        share = min(needed(full) * _SPARE, 1)
        image.draft(None, (int(stored[0] * share) + 1, int(stored[1] * share) + 1))
    image.load()
    if image.getexif().get(_ORIENTATION, 1) != 1:  # Asked first, because exif_transpose copies an upright one too.
        image = ImageOps.exif_transpose(image)
    image = _to_rgb(image)
    if full:
        setattr(image, _FULL_SIZE, full)
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise InputError("the image has float pixels, whose range is not known. Convert it to 8 or 16 bits.")
    if image.mode.startswith("I"):
        image = Image.fromarray(_to_8_bits(np.asarray(image), 65535))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(pixels: Array, white: int) -> Array:
    if pixels.min() < 0 or pixels.max() > white:
        raise InputError(f"pixels must be from 0 to {white}, got {pixels.min()} to {pixels.max()}")
    return (pixels if white == 255 else (pixels.astype(np.uint32) + 128) // 257).astype(np.uint8)


def _from_array(pixels: Array, channel_order: ChannelOrder) -> Image.Image:
    if pixels.dtype.kind not in "iu":
        raise InputError(f"an image array must hold integers, as it was decoded, got {pixels.dtype}")
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)):
        first = pixels.ndim == 3 and pixels.shape[0] in _CHANNELS
        mend = " It has its channels first: use array.transpose(1, 2, 0)." if first else ""
        raise InputError(f"an image array must be [height, width, 1, 3 or 4], got {list(pixels.shape)}.{mend}")
    _check_size(pixels.shape[1], pixels.shape[0], "the image")
    if pixels.dtype != np.uint8:
        pixels = _to_8_bits(pixels, 65535 if pixels.dtype.name == "uint16" else 255)
    if pixels.ndim == 2 or pixels.shape[2] == 1:
        return Image.fromarray(pixels.reshape(pixels.shape[:2]))
    alpha = "A" * (pixels.shape[2] - 3)
    data = np.ascontiguousarray(pixels).tobytes()
    return Image.frombytes(f"RGB{alpha}", pixels.shape[1::-1], data, "raw", channel_order.upper() + alpha)
