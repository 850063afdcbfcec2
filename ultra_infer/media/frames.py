"""`ultra_infer.frames`: the frames of a video, or the pages of a document, one at a time."""

import itertools
import os
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from numbers import Integral, Real
from typing import Self

from PIL import Image, ImageSequence

from ultra_infer.base.background import NewestValue
from ultra_infer.base.errors import InputError
from ultra_infer.media import documents, video
from ultra_infer.media.documents import DocumentFile, DocumentPage
from ultra_infer.media.image import is_animation, open_picture, read_image

_MILLISECONDS = 1000
_USUAL_ANIMATION_DELAY = 100
"""The milliseconds that browsers show a frame for, if the file gives it none."""


class Frames(Iterator[Image.Image]):
    """An iterator over upright RGB pictures. It closes its source at the end, or at the end of a `with` block.

    A video's frame has its number and its seconds, both from 0, in `info["frame"]` and `info["time"]`. A document's
    page has its number, from 1, in `info["page"]`.
    """

    def __init__(self, source: video.VideoSource, every: int, dpi: float) -> None:
        self.is_live = False
        """Whether it is a camera or a stream. Each step then gives the newest frame, and drops those before it."""
        self.rate: float | None = None
        """How many frames a video has in a second, on average, before any is skipped."""
        self.count: int | None = None
        """How many pictures it will give, if the source says."""
        self._lock = threading.RLock()  # `predict_frames` reads in another thread than the one that closes.
        self._resources = ExitStack()
        self._pictures = self._resources.enter_context(closing(self._open(source, every, dpi)))

    def __next__(self) -> Image.Image:
        try:
            with self._lock:
                return next(self._pictures)
        except (StopIteration, InputError):
            self.close()
            raise

    def close(self) -> None:
        """Close the source. A second call does nothing."""
        with self._lock:
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _open(self, source: video.VideoSource, every: int, dpi: float) -> Generator[Image.Image]:
        if not isinstance(source, int) and not video.is_camera_or_stream(source):
            if page_count := documents.page_count(source):
                self.count = len(range(0, page_count, every))
                return _pages(source, page_count, every, dpi)
            if picture := open_picture(source):
                self._resources.enter_context(picture)
                return _frames_of_picture(picture, every, documents.name_of(source))

        reader = self._resources.enter_context(closing(video.VideoReader(source)))
        self.is_live = reader.is_live
        self.rate = float(reader.rate)
        self.count = reader.count and len(range(0, reader.count, every))
        return _frames_of_video(reader, every)


def frames(source: video.VideoSource, *, every: int = 1, dpi: float = documents.USUAL_DPI) -> Frames:
    """Open a video, a camera, a stream, an animation, a PDF or a TIFF. Each picture is decoded when it is asked for.

    With `every=5`, only each fifth picture is given. `dpi` is the resolution at which a PDF is rendered.
    """
    if isinstance(source, bool) or not isinstance(source, str | os.PathLike | bytes | int):
        raise InputError(f"frames takes a path, bytes, a URL or a camera's number, got {type(source).__name__}")
    if isinstance(every, bool) or not isinstance(every, Integral) or every < 1:
        raise InputError(f"every must be a whole number from 1, got {every!r:.40}")
    if not isinstance(dpi, Real) or not 1 <= dpi <= documents.MAX_DPI:
        raise InputError(f"dpi must be from 1 to {documents.MAX_DPI}, got {dpi!r:.40}")
    return Frames(source, every, dpi)


def _pages(file: DocumentFile, count: int, every: int, dpi: float) -> Generator[Image.Image]:
    for number in range(1, count + 1, every):
        page = read_image(DocumentPage(file, number), dpi=dpi).copy()  # The copy is tied to no file.
        page.info = {"page": number}
        yield page


def _frames_of_picture(picture: Image.Image, every: int, name: str) -> Generator[Image.Image]:
    """Yield the frames of an animation. Any other picture is its own only frame."""
    milliseconds = 0.0
    with documents.naming_errors(name):
        sequence = itertools.islice(ImageSequence.Iterator(picture), None if is_animation(picture) else 1)
        for number, stored in enumerate(sequence):
            frame = read_image(stored).copy()
            frame.info = {"frame": number, "time": milliseconds / _MILLISECONDS}
            milliseconds += stored.info.get("duration") or _USUAL_ANIMATION_DELAY
            if number % every == 0:
                yield frame


def _frames_of_video(reader: video.VideoReader, every: int) -> Generator[Image.Image]:
    """Yield a video's frames. One that is skipped or dropped is decoded, as later ones need it, but not converted."""
    decoded = NewestValue(reader.frames(every)) if reader.is_live else reader.frames(every)
    with closing(decoded):
        for number, time, frame in decoded:
            picture = reader.to_picture(frame)
            picture.info = {"frame": number, "time": time}
            yield picture
