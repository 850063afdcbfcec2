"""The pages of a PDF or of a TIFF: counting them, and rendering one."""

import io
import math
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from PIL import Image, UnidentifiedImageError

from ultra_infer.base.errors import InputError, UnsupportedError
from ultra_infer.base.extras import require

DocumentFile: TypeAlias = str | os.PathLike[str] | bytes

SUFFIXES = (".pdf", ".tif", ".tiff")
MAX_PAGES = 10_000
MAX_PIXELS = 80_000_000
"""The limit for one page, and for any other image."""
USUAL_DPI = 200
MAX_DPI = 1200

_POINTS_PER_INCH = 72
_PDF_MARK = b"%PDF-"
_PDF_MARK_WITHIN = 1024
"""Readers accept this many bytes before the mark, and some mail programs put a few there."""
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_SUBFILE_TYPE = 254
_THUMBNAIL_OR_MASK = 0b101
_SCAN_COVERAGE = 0.98

_pdfium_lock = threading.RLock()
"""PDFium must not be called from two threads at once, even for different documents."""


@dataclass(frozen=True)
class PageLimits:
    """The most pages that a document may have, and the most pixels that they may have together."""

    pages: int = MAX_PAGES
    pixels: float = math.inf


@dataclass(frozen=True)
class DocumentPage:
    """A page that is not rendered yet. `read_image` takes it."""

    file: DocumentFile = field(repr=False)
    number: int
    """Its number, from 1."""

    def __str__(self) -> str:
        return f"page {self.number} of {name_of(self.file)}"


def name_of(file: object) -> str:
    """Return what messages call a document."""
    return os.fsdecode(file) if isinstance(file, str | os.PathLike) else "the document"


def open_binary(file: DocumentFile) -> BinaryIO:
    """Open a path, or the bytes of a file, for reading."""
    return Path(file).open("rb") if isinstance(file, str | os.PathLike) else io.BytesIO(file)


def is_pdf(stream: BinaryIO) -> bool:
    """Tell whether an open file has a PDF's mark near its start, and rewind it."""
    start = stream.read(_PDF_MARK_WITHIN)
    stream.seek(0)
    return _PDF_MARK in start


def is_tiff(file: DocumentFile) -> bool:
    """Tell whether a file starts as a TIFF does."""
    with open_binary(file) as stream:
        return stream.read(4) in _TIFF_MARKS


def page_count(file: DocumentFile, limits: PageLimits | None = None, dpi: float = USUAL_DPI) -> int:
    """Return how many pages a PDF or a TIFF has, or 0 for any other file. A document past the limits is refused."""
    limits = limits or PageLimits()
    name = name_of(file)
    with naming_errors(name), open_binary(file) as stream:
        if is_tiff(file):
            with Image.open(stream, formats=["TIFF"]) as image:
                areas = [image.width * image.height for _ in tiff_pages(image, name, limits.pages)]
            _check_total_pixels(sum(areas), limits, name)
            return len(areas)
        if not is_pdf(stream) or _is_image(stream):
            return 0
        with _open_pdf(stream, name) as pdf:
            _check_page_count(len(pdf), limits.pages, name)
            if math.isfinite(limits.pixels):
                areas = [math.prod(_size_of(pdf, index, dpi)) for index in range(len(pdf))]
                _check_total_pixels(sum(areas), limits, name)
            return len(pdf)


def tiff_pages(image: Image.Image, name: str, max_pages: int = MAX_PAGES) -> Iterator[int]:
    """Turn an open TIFF to each of its pages, and yield that page's number. Thumbnails and masks are no pages."""
    number = 0
    for index in range(2 * MAX_PAGES + 1):
        try:
            image.seek(index)
        except EOFError:
            return
        if index and image.getexif().get(_TIFF_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
            continue
        number += 1
        if number > max_pages:
            break
        yield number
    raise InputError(f"{name} has more pages than the limit of {max_pages:,}")


def pdf_page_size(stream: BinaryIO, number: int | None, dpi: float, name: str) -> tuple[int, int]:
    """Return the width and height that `render_pdf_page` would give."""
    with _open_pdf(stream, name) as pdf:
        return _size_of(pdf, _page_index(pdf, number, name), dpi)


def render_pdf_page(stream: BinaryIO, number: int | None, dpi: float, name: str) -> Image.Image:
    """Return a page of a PDF, upright and on white. Without a `number`, the file must have only one."""
    with _open_pdf(stream, name) as pdf:
        index = _page_index(pdf, number, name)
        width, height = _size_of(pdf, index, dpi)
        if width * height > MAX_PIXELS:
            size = f"{width:,} by {height:,} at {dpi:g} dpi"
            raise InputError(f"{name} is {size}, and the limit is {MAX_PIXELS:,} pixels. Choose a lower `dpi`.")

        pdf.init_forms()  # Without this, the text in a form's fields is not drawn.
        with closing(pdf[index]) as page:
            # The renderer rounds each side up, so the scale aims a little short of the size.
            scale = min((width - 0.01) / page.get_width(), (height - 0.01) / page.get_height())
            with closing(page.render(scale=scale)) as bitmap:
                picture: Image.Image = bitmap.to_pil().convert("RGB")
    return picture if picture.size == (width, height) else picture.resize((width, height))


def too_many_pages(name: str, count: int) -> InputError:
    """Return the error for a document that was given where one picture belongs."""
    return InputError(f"{name} has {count:,} pages, and this call takes one picture. `ui.frames` gives each page.")


def _page_index(pdf: Any, number: int | None, name: str) -> int:
    _check_page_count(len(pdf), MAX_PAGES, name)
    if number is None and len(pdf) > 1:
        raise too_many_pages(name, len(pdf))
    if (number or 1) > len(pdf):
        raise InputError(f"there is no {name}, which has {len(pdf):,}")
    return (number or 1) - 1


def _size_of(pdf: Any, index: int, dpi: float) -> tuple[int, int]:
    """Return a page's width and height in pixels. A scan is not enlarged beyond the pixels that it has."""
    with closing(pdf[index]) as page:
        width, height = page.get_size()
        scale = min(dpi / _POINTS_PER_INCH, _scale_of_scan(page))
    return max(round(width * scale), 1), max(round(height * scale), 1)


def _scale_of_scan(page: Any) -> float:
    """Return the pixels per point of a page that is one picture and nothing else, or infinity for any other."""
    import pypdfium2

    if pypdfium2.raw.FPDFPage_CountObjects(page) != 1 or pypdfium2.raw.FPDFPage_GetAnnotCount(page):
        return math.inf
    only = next(page.get_objects())
    if not isinstance(only, pypdfium2.PdfImage):
        return math.inf
    left, bottom, right, top = only.get_bounds()
    area = (right - left) * (top - bottom)
    if area < _SCAN_COVERAGE * math.prod(page.get_size()):
        return math.inf
    return math.sqrt(math.prod(only.get_px_size()) / area)


def _check_page_count(count: int, limit: int, name: str) -> None:
    if count > limit:
        raise InputError(f"{name} has {count:,} pages, and the limit is {limit:,}")


def _check_total_pixels(pixels: int, limits: PageLimits, name: str) -> None:
    if pixels > limits.pixels:
        raise InputError(f"the pages of {name} have {pixels:,} pixels, and the limit is {limits.pixels:,}")


def _is_image(stream: BinaryIO) -> bool:
    """Tell whether a file is a picture, whose comments may well hold a PDF's mark."""
    try:
        Image.open(stream)
    except UnidentifiedImageError:
        return False
    finally:
        stream.seek(0)
    return True


@contextmanager
def _open_pdf(stream: BinaryIO, name: str) -> Iterator[Any]:
    try:
        require("ocr", "pypdfium2")
    except UnsupportedError as error:  # The other inputs of a job can still be read.
        raise InputError(f"{name} is a PDF, and {error}") from None
    import pypdfium2

    try:
        with _pdfium_lock, closing(pypdfium2.PdfDocument(stream)) as pdf:
            yield pdf
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise InputError(f"{name} is protected by a password. Save a copy without one.") from None
        raise InputError(f"cannot read {name}: the PDF is damaged, or has no pages") from error


@contextmanager
def naming_errors(name: str) -> Iterator[None]:
    """Turn whatever goes wrong as a picture or a document is read into an InputError that names it."""
    try:
        yield
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{name} has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's readers raise many types for a damaged file.
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
