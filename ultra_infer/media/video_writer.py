"""Encoding pictures into a video file, each at its own time."""

from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from ultra_infer.base.extras import require
from ultra_infer.media.video import codec_threads

_H264 = ("libx264", {"preset": "ultrafast", "crf": "23"})
_VP9 = ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "32", "b": "0"})
_CODEC_BY_SUFFIX = {".mp4": _H264, ".m4v": _H264, ".mov": _H264, ".mkv": _H264, ".webm": _VP9}
"""Each codec has its fastest settings, since it shares the cores with the model."""
SUFFIXES = tuple(_CODEC_BY_SUFFIX)

_TICKS_PER_SECOND = 90_000
_BT709 = 1
"""FFmpeg's number for the colours of HD video. Players guess at those of a file that states none."""


class VideoWriter:
    """Writes a video without sound, of the size of its first picture. `rate` is its usual frames in a second."""

    def __init__(self, path: Path, rate: float) -> None:
        require("video", "av")
        import av

        codec, options = _CODEC_BY_SUFFIX[path.suffix.lower()]
        self._container = av.open(f"file:{path}", "w")
        self._stream = self._container.add_stream(codec, Fraction(rate).limit_denominator(1001), options=dict(options))
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._last_tick = -1

    def write(self, picture: Image.Image, time: float) -> None:
        """Add a picture that is shown from `time`, in seconds."""
        import av

        if picture.width % 2 or picture.height % 2:  # The codecs store a colour for each 2 by 2 pixels.
            picture = picture.crop((0, 0, picture.width + picture.width % 2, picture.height + picture.height % 2))
        if self._last_tick < 0:
            self._configure(picture.size)

        pixels = av.VideoFrame(picture.width, picture.height, "rgb0")
        plane = pixels.planes[0]
        rgb = picture if picture.mode == "RGB" else picture.convert("RGB")
        plane.update(rgb.tobytes("raw", "RGBX", plane.line_size))
        size = (self._stream.width, self._stream.height)
        frame = self._reformatter.reformat(
            pixels, *size, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG", threads=1
        )

        self._last_tick = max(round(time * _TICKS_PER_SECOND), self._last_tick + 1)
        frame.pts = self._last_tick
        frame.time_base = Fraction(1, _TICKS_PER_SECOND)
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        """Write the frames that the encoder still holds, and finish the file."""
        with self._container:
            if self._last_tick >= 0:
                self._container.mux(self._stream.encode())

    def _configure(self, size: tuple[int, int]) -> None:
        codec: Any = self._stream.codec_context
        codec.width, codec.height = size
        codec.thread_count = codec_threads()
        codec.pix_fmt = "yuv420p"
        codec.time_base = Fraction(1, _TICKS_PER_SECOND)
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
