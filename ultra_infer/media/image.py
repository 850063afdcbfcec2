"""Reading an image from a path, bytes, a PIL image, an array or a document's page, as upright 8-bit RGB."""

import io
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ultra_infer.base.errors import InputError
from ultra_infer.base.files import files_under
from ultra_infer.ir.tensor import Array
from ultra_infer.media import documents
from ultra_infer.media.audio import VIDEO_SUFFIXES
from ultra_infer.media.documents import MAX_PIXELS, USUAL_DPI, DocumentFile, DocumentPage, naming_errors, open_binary

logger = logging.getLogger(__name__)

ImageLike: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | Array | DocumentPage
ChannelOrder: TypeAlias = Literal["bgr", "rgb"]
NeededScale: TypeAlias = Callable[[tuple[int, int]], float]
"""A function from an image's (width, height) to the factor by which preprocessing will scale it."""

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
    source: ImageLike, channel_order: ChannelOrder = "bgr", needed: NeededScale | None = None, dpi: float = USUAL_DPI
) -> Image.Image:
    """Return the image as upright RGB. The result may be `source` itself, so do not draw on it.

    `channel_order` applies only to an array, and `dpi` only to a PDF. `needed` tells how far the caller will shrink the
    image. With it, a large JPEG may be decoded at a reduced size, and `full_size` then gives its real one.
    """
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source, channel_order))
    if isinstance(source, Image.Image):
        with naming_errors("the image"):
            return _decode(source, "the image")
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | DocumentPage):
        raise InputError(f"an image is a path, bytes, a PIL image or an array, got {type(source).__name__}")

    file, number, name = _parts_of(source)
    with naming_errors(name), open_binary(file) as stream:
        image = _open_image(stream, number, name)
        if image is None:
            return documents.render_pdf_page(stream, number, dpi, name)
        return _decode(image, name, needed)


def read_size(source: DocumentFile | DocumentPage, dpi: float = USUAL_DPI) -> tuple[int, int]:
    """Return the (width, height) that `read_image` gives for a file, without decoding its pixels."""
    file, number, name = _parts_of(source)
    with naming_errors(name), open_binary(file) as stream:
        image = _open_image(stream, number, name)
        if image is None:
            return documents.pdf_page_size(stream, number, dpi, name)
        return image.size if image.format == "TIFF" else _upright_size(image)  # Pillow turns a TIFF's size itself.


def open_picture(file: DocumentFile) -> Image.Image | None:
    """Open a file without decoding it, or return None if it is no picture. The caller closes it."""
    with naming_errors(documents.name_of(file)):
        try:
            return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=_readable_formats())
        except UnidentifiedImageError:
            return None


def can_be_reduced(path: Path | DocumentPage) -> bool:
    """Return whether the file is a JPEG so large that `read_image` may decode it at a reduced size."""
    if isinstance(path, DocumentPage):
        return False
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


def _parts_of(source: DocumentFile | DocumentPage) -> tuple[DocumentFile, int | None, str]:
    """Return a source's file, the number of the page that it names, and what messages call it."""
    if isinstance(source, DocumentPage):
        return source.file, source.number, str(source)
    return source, None, os.fsdecode(source) if isinstance(source, str | os.PathLike) else "the image"


def _open_image(stream: BinaryIO, page_number: int | None, name: str) -> Image.Image | None:
    """Open a file at the page of this number, or at its only one. Return None if it is a PDF."""
    try:
        image = Image.open(stream, formats=_readable_formats())
    except UnidentifiedImageError:
        stream.seek(0)
        if documents.is_pdf(stream):
            return None
        if name.lower().endswith(VIDEO_SUFFIXES):
            raise InputError(
                f"{name} is a video. `ultra-infer run` takes it, and `ui.frames` gives its frames."
            ) from None
        raise InputError(f"{name} is not an image in one of the formats {', '.join(_FORMATS)}") from None

    if image.format == "TIFF":
        _turn_to_page(image, page_number, name)
    elif page_number not in (None, 1):
        raise InputError(f"there is no {name}, which is one picture")
    elif is_animation(image):
        logger.warning("%s is an animation, and only its first frame is read. `ui.frames` gives them all.", name)
    return image


def _turn_to_page(tiff: Image.Image, page_number: int | None, name: str) -> None:
    count = 0
    for count in documents.tiff_pages(tiff, name):
        if count == page_number:
            return
    if page_number is not None:
        raise InputError(f"there is no {name}, which has {count:,}")
    if count > 1:
        raise documents.too_many_pages(name, count)
    tiff.seek(0)


def is_animation(image: Image.Image) -> bool:
    """Tell whether an open picture has several frames. Those of a camera's JPEG are previews, and do not count."""
    return image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False)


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
