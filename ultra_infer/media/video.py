"""Decoding a video file, a camera or a network stream into upright RGB frames."""

import os
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from ultra_infer.base.errors import InputError
from ultra_infer.base.extras import require
from ultra_infer.base.machine import usable_cores
from ultra_infer.media.audio import VIDEO_SUFFIXES
from ultra_infer.media.documents import MAX_PIXELS, open_binary

VideoSource: TypeAlias = str | os.PathLike[str] | bytes | int
"""A file or its bytes, a stream's URL, or a camera: its number, `camera:0` or `/dev/video0`."""

_FILE_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,h264,hevc,yuv4mpegpipe"
"""FFmpeg knows more, such as playlists, which would make a file open other files and URLs."""
_STREAM_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "udp", "rtp", "tcp", "srt")
_STREAM_PROTOCOLS = ",".join([*_STREAM_SCHEMES, "tls", "crypto"])
"""What a stream may refer to. Local files are not among these."""
_STREAM_TIMEOUT_SECONDS = 10
_CAMERA = re.compile(r"(?:camera:|/dev/video)(\d+)", re.IGNORECASE)
_MAX_CODEC_THREADS = 8
_USUAL_RATE = Fraction(25)

_TURN_BY_MATRIX = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
"""What makes a frame upright, by the signs of the top left 2 by 2 of its display matrix."""


def is_camera_or_stream(source: object) -> bool:
    """Tell whether a source names a camera or a URL. A `Path` always names a file."""
    if isinstance(source, str):
        return bool(_CAMERA.fullmatch(source)) or _is_url(source)
    return isinstance(source, int)


def names_a_video(argument: str) -> bool:
    """Tell whether a command's argument names a camera, a stream, or a file with a video's suffix."""
    return is_camera_or_stream(argument) or (argument.lower().endswith(VIDEO_SUFFIXES) and not Path(argument).is_dir())


def name_of(source: VideoSource) -> str:
    """Return what messages call a source. A URL's password and query, which often holds a token, are left out."""
    if isinstance(source, int):
        return f"camera:{source}"
    if isinstance(source, str) and _is_url(source):
        return re.sub(r"(?<=://).*@", "", source).partition("?")[0]
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else "the video"


def codec_threads() -> int:
    """Return how many threads a decoder or an encoder gets. With more, it would keep interrupting the engine's."""
    return min(max(usable_cores() // 2, 1), _MAX_CODEC_THREADS)


class VideoReader:
    """An open video. `frames` decodes it once, and closes it at the end."""

    def __init__(self, source: VideoSource) -> None:
        require("video", "av")
        import av

        self.name = name_of(source)
        self._decoded = 0
        with ExitStack() as stack, self._naming_errors():
            self._container = stack.enter_context(_open_container(source, stack))
            self._stream = self._choose_stream()
            self._resources = stack.pop_all()

        self.is_live = is_camera_or_stream(source) and not self._container.duration
        """Whether it runs on without waiting for its reader. A file on a web server does not."""
        self.rate: Fraction = self._stream.average_rate or self._stream.guessed_rate or _USUAL_RATE
        """Its frames in a second, on average."""
        self.count: int | None = self._stream.frames or None
        """The number of its frames, if the file states that."""
        # Threads that each decode a frame of their own would hold back as many frames of a live source.
        self._stream.thread_type = "SLICE" if self.is_live else "AUTO"
        self._stream.thread_count = codec_threads()
        self._stream.codec_context.options["max_pixels"] = str(MAX_PIXELS)
        self._reformatter = av.video.reformatter.VideoReformatter()

    def frames(self, every: int) -> Generator[tuple[int, float, Any]]:
        """Yield each `every`th frame as it was decoded, after its number and its time in seconds, both from 0."""
        start: Fraction | None = None
        time = -1 / self.rate
        with self._resources, self._naming_errors():
            for number, frame in enumerate(self._decode()):
                self._decoded += 1
                if frame.pts is None:  # A bare H.264 file has no times.
                    time += 1 / self.rate
                else:
                    start = frame.pts * frame.time_base if start is None else start
                    time = frame.pts * frame.time_base - start
                if number % every == 0:
                    yield number, round(float(time), 6), frame
            if not self._decoded:
                raise InputError(f"{self.name} has no frames")

    def to_picture(self, frame: Any) -> Image.Image:
        """Return a decoded frame as a player shows it: upright, in RGB, and with square pixels."""
        import av

        width = round(frame.width * (self._stream.sample_aspect_ratio or 1)) or 1
        if width * frame.height > MAX_PIXELS:
            raise InputError(f"{self.name} is {width} by {frame.height}, and the limit is {MAX_PIXELS:,} pixels")
        with self._naming_errors():
            # Pillow keeps four bytes for a pixel, so it takes these rows with the least work.
            plane = self._reformatter.reformat(frame, width, frame.height, "rgb0", threads=1).planes[0]
        picture = Image.frombytes("RGB", (width, frame.height), plane, "raw", "RGBX", plane.line_size)

        # `frame.side_data` would put the frame into a reference cycle, and so keep its pixels until a collection.
        display_matrix = av.sidedata.sidedata.SideDataContainer(frame).get("DISPLAYMATRIX")
        if display_matrix is None:
            return picture
        matrix = np.frombuffer(display_matrix, np.int32).reshape(3, 3)[:2, :2]
        a, b, c, d = np.rint(matrix / max(np.abs(matrix).max(), 1)).astype(int).ravel().tolist()
        turn = _TURN_BY_MATRIX.get((a, b, c, d))
        return picture if turn is None else picture.transpose(turn)

    def close(self) -> None:
        """Close the source. A second call does nothing."""
        self._resources.close()

    def _decode(self) -> Iterator[Any]:
        """Yield the frames. A damaged packet ends a file, but a live source goes on, since networks lose packets."""
        import av

        packets = 0
        for packet in self._container.demux(self._stream):
            packets += bool(packet.size)
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if not self.is_live:
                    raise
        has_exact_count = "mov" in self._container.format.name.split(",")
        if has_exact_count and packets < len(self._stream.index_entries):
            raise InputError(f"{self.name} is cut short: it ends after {self._decoded:,} frames")

    def _choose_stream(self) -> Any:
        """Return the video stream. The cover picture of a sound file is none."""
        import av

        for stream in self._container.streams.video:
            if stream.disposition & av.stream.Disposition.attached_pic:
                continue
            if stream.codec_context is None:
                raise InputError(f"{self.name} is in a codec that cannot be decoded here")
            if stream.width * stream.height > MAX_PIXELS:
                raise InputError(f"{self.name} has more pixels than the limit of {MAX_PIXELS:,}")
            return stream
        raise InputError(f"{self.name} has no video")

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        import av

        try:
            yield
        except InputError:
            raise
        except (av.FFmpegError, ValueError, OSError) as error:
            # FFmpeg's own error holds the whole URL, so it is not chained.
            problem = getattr(error, "strerror", None) or type(error).__name__
            if isinstance(error, av.ExitError):
                problem = f"nothing came for {_STREAM_TIMEOUT_SECONDS} seconds"
            if self._decoded:
                raise InputError(f"{self.name} broke off after {self._decoded:,} frames: {problem}") from None
            raise InputError(f"cannot read {self.name} as a video: {problem}") from None


def _is_url(text: str) -> bool:
    scheme, separator, _ = text.partition("://")
    return bool(separator) and scheme.lower() in _STREAM_SCHEMES


def _open_container(source: VideoSource, stack: ExitStack) -> Any:
    import av

    if isinstance(source, int):
        return _open_camera(source)
    if isinstance(source, str) and (camera := _CAMERA.fullmatch(source)):
        return _open_camera(int(camera[1]))
    if isinstance(source, str) and _is_url(source):
        scheme, separator, rest = source.partition("://")
        options = {"protocol_whitelist": _STREAM_PROTOCOLS, "rtsp_flags": "prefer_tcp", "tls_verify": "1"}
        # A stream's first second tells enough, and by default FFmpeg looks at five before it gives a frame.
        options["analyzeduration"] = str(av.time_base)
        return av.open(scheme.lower() + separator + rest, container_options=options, timeout=_STREAM_TIMEOUT_SECONDS)

    file = stack.enter_context(open_binary(source))
    if not file.read(1):
        raise InputError(f"{name_of(source)} is empty")
    file.seek(0)
    return av.open(file, "r", container_options={"format_whitelist": _FILE_CONTAINERS})


def _open_camera(number: int) -> Any:
    import av

    if sys.platform == "linux":
        return av.open(f"/dev/video{number}", format="v4l2", timeout=_STREAM_TIMEOUT_SECONDS)
    if sys.platform == "darwin":
        return av.open(f"{number}:none", format="avfoundation", container_options={"framerate": "30"})
    raise InputError("a camera can be opened only on Linux and macOS. Elsewhere, give the URL of its stream.")
