"""Reading an image from a path, bytes, a PIL image or an array, as upright 8-bit RGB."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ultra_infer.base.errors import InputError
from ultra_infer.base.files import files_under
from ultra_infer.ir.tensor import Array

ImageLike: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | Array
ChannelOrder: TypeAlias = Literal["bgr", "rgb"]
NeededScale: TypeAlias = Callable[[tuple[int, int]], float]
"""A function from an image's (width, height) to the factor by which preprocessing will scale it."""

MAX_PIXELS = 80_000_000
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".ppm", ".pgm", ".pbm")

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
"""The formats that are read. Pillow knows more, but it hands some of those to other programs."""
_CHANNEL_COUNTS = (1, 3, 4)
_WHITE_8_BIT = 255
_WHITE_16_BIT = 65535

_EXIF_ORIENTATION = 0x0112
_UPRIGHT = 1
_SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations in which the stored width is the upright height."""

_LARGE_JPEG_PIXELS = 2_000_000
"""A JPEG with more pixels than this may be decoded at a reduced size, which is faster."""
_REDUCTION_HEADROOM = 1.4
"""A reduced image stays this much larger than is needed, so that the model's own resizing still does the smoothing."""
_FULL_SIZE_ATTRIBUTE = "ultra_infer_full_size"


def read_image(
    source: ImageLike, channel_order: ChannelOrder = "bgr", needed: NeededScale | None = None
) -> Image.Image:
    """Return the image as upright RGB. The result may be `source` itself, so do not draw on it.

    `channel_order` applies only to an array. `needed` tells how far the caller will shrink the image. With it, a large
    JPEG may be decoded at a reduced size, and `full_size` then gives the size that it really has.
    """
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source, channel_order))
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
        raise InputError(f"an image is a path, bytes, a PIL image or an array, got {type(source).__name__}")

    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, Image.Image):
            return _decode(source, name)
        with _open_binary(source) as file:
            return _decode(Image.open(file, formats=_readable_formats()), name, needed)
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{name} has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {name}: {reason}") from error


def can_be_reduced(path: Path) -> bool:
    """Return whether the file is a JPEG so large that `read_image` may decode it at a reduced size."""
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            return _is_large_jpeg(image)
    except (OSError, Image.DecompressionBombError):
        return False


def full_size(image: Image.Image) -> tuple[int, int]:
    """Return the (width, height) that the image would have if `read_image` had not reduced it."""
    return getattr(image, _FULL_SIZE_ATTRIBUTE, image.size)


def list_images(folder: Path) -> list[Path]:
    """Return the image files under a folder, sorted by path."""
    return sorted(files_under(folder, SUFFIXES))


def _open_binary(source: str | os.PathLike[str] | bytes) -> BinaryIO:
    if isinstance(source, str | os.PathLike):
        return Path(source).open("rb")
    return io.BytesIO(source)


def _readable_formats() -> list[str]:
    """Return the formats of ours that this build of Pillow can open."""
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _check_size(width: int, height: int, name: str) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(f"{name} is {width} by {height}, and must have from 1 to {MAX_PIXELS:,} pixels")


def _decode(image: Image.Image, name: str, needed: NeededScale | None = None) -> Image.Image:
    """Load the pixels of an opened image, turn it upright and convert it to RGB."""
    _check_size(image.width, image.height, name)
    unreduced_size = None
    if needed and _is_large_jpeg(image):
        unreduced_size = _upright_size(image)
        _request_reduction(image, needed(unreduced_size))

    image.load()
    if _orientation(image) != _UPRIGHT:  # Asked first, because exif_transpose copies an upright image too.
        image = ImageOps.exif_transpose(image)
    image = _to_rgb(image)
    if unreduced_size:
        setattr(image, _FULL_SIZE_ATTRIBUTE, unreduced_size)
    return image


def _is_large_jpeg(image: Image.Image) -> bool:
    # MPO is Pillow's name for a JPEG that has further frames, as many cameras write.
    return image.format in ("JPEG", "MPO") and image.width * image.height > _LARGE_JPEG_PIXELS


def _orientation(image: Image.Image) -> object:
    return image.getexif().get(_EXIF_ORIENTATION, _UPRIGHT)


def _upright_size(image: Image.Image) -> tuple[int, int]:
    if _orientation(image) in _SIDEWAYS:
        return image.height, image.width
    return image.size


def _request_reduction(image: Image.Image, needed_scale: float) -> None:
    """Ask the JPEG decoder for the smallest of its sizes that leaves enough pixels. Call it before `load`."""
    scale = min(needed_scale * _REDUCTION_HEADROOM, 1)
    image.draft(None, (int(image.width * scale) + 1, int(image.height * scale) + 1))


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert any mode to 8-bit RGB. Transparent parts become white."""
    if image.mode == "F":
        raise InputError("the image has float pixels, whose range is not known. Convert it to 8 or 16 bits.")
    if image.mode.startswith("I"):  # These are Pillow's modes for grey of more than 8 bits.
        image = Image.fromarray(_to_8_bits(np.asarray(image), _WHITE_16_BIT))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(pixels: Array, white: int) -> Array:
    """Convert integers from 0 to `white`, which is that of 8 or of 16 bits, to the nearest bytes."""
    if pixels.min() < 0 or pixels.max() > white:
        raise InputError(f"pixels must be from 0 to {white}, got {pixels.min()} to {pixels.max()}")
    if white == _WHITE_16_BIT:
        step = _WHITE_16_BIT // _WHITE_8_BIT
        pixels = (pixels.astype(np.uint32) + step // 2) // step
    return pixels.astype(np.uint8)


def _from_array(pixels: Array, channel_order: ChannelOrder) -> Image.Image:
    """Make a grey, RGB or RGBA image from an array of [height, width] or [height, width, channels]."""
    _check_array(pixels)
    height, width = pixels.shape[:2]
    _check_size(width, height, "the image")
    if pixels.dtype != np.uint8:
        white = _WHITE_16_BIT if pixels.dtype.name == "uint16" else _WHITE_8_BIT
        pixels = _to_8_bits(pixels, white)

    if pixels.ndim == 2 or pixels.shape[2] == 1:
        return Image.fromarray(pixels.reshape(height, width))
    alpha = "A" if pixels.shape[2] == 4 else ""
    data = np.ascontiguousarray(pixels).tobytes()
    return Image.frombytes(f"RGB{alpha}", (width, height), data, "raw", channel_order.upper() + alpha)


def _check_array(pixels: Array) -> None:
    if pixels.dtype.kind not in "iu":
        raise InputError(f"an image array must hold integers, as it was decoded, got {pixels.dtype}")
    if pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNEL_COUNTS):
        return
    message = f"an image array must be [height, width, 1, 3 or 4], got {list(pixels.shape)}."
    if pixels.ndim == 3 and pixels.shape[0] in _CHANNEL_COUNTS:
        message += " It has its channels first: use array.transpose(1, 2, 0)."
    raise InputError(message)
