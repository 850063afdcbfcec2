"""Reading whatever a user calls a recording into mono samples, whole or piece by piece."""

import io
import itertools
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from numbers import Integral
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ultra_infer.base.errors import InputError
from ultra_infer.base.extras import require
from ultra_infer.ir.tensor import Array

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".webm")
VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".avi",
    ".ts",
    ".mts",
    ".m2ts",
    ".mpg",
    ".mpeg",
    ".flv",
    ".wmv",
    ".3gp",
    ".webm",
)
MAX_SAMPLES = 2**27
"""The limit for a recording that is held whole: 512 MiB, or 140 minutes at 16 kHz."""
_MAX_RATE = 768_000
_MAX_CHANNELS = 64
_SAMPLES_IN_A_FRAME = 2**12
_SAMPLES_IN_A_PIECE = 2**15

_CONTAINERS = "wav,w64,aiff,flac,mp3,ogg,mov,aac,matroska,avi,mpegts,mpeg,flv,asf"
"""FFmpeg knows more, such as playlists, which would make it open other files and URLs."""
_SIGNED_SAMPLE_TYPES = ("int16", "int32")


class Audio(NamedTuple):
    """A recording as float32 samples from -1 to 1 in one channel, and how many of them make a second."""

    samples: Array
    rate: int


def read_audio(source: object, rate: int | None = None) -> Audio:
    """Read a path, a file's bytes, or `(samples, rate)`. With `rate`, resample it to that."""
    chunks: list[Array] = []
    total = 0
    with closing(stream_audio(source, rate)) as pieces:
        for piece in pieces:
            total += len(piece.samples)
            if total > MAX_SAMPLES:
                raise InputError(f"{_name_of(source)} is longer than the limit of {MAX_SAMPLES:,} samples")
            chunks.append(piece.samples)
    return Audio(chunks[0] if len(chunks) == 1 else np.concatenate(chunks), piece.rate)


def stream_audio(source: object, rate: int | None = None) -> Generator[Audio]:
    """Yield a recording in pieces of one rate, so that a file of any length takes little memory."""
    has_samples = False
    with closing(_pieces_of(source, rate)) as pieces:
        for piece in pieces:
            if not np.isfinite(piece.samples).all():
                raise InputError(f"{_name_of(source)} has samples that are NaN or infinite")
            has_samples = True
            yield piece
    if not has_samples:
        raise InputError(f"{_name_of(source)} has no samples")


def _name_of(source: object) -> str:
    return os.fsdecode(source) if isinstance(source, str | os.PathLike) else "the recording"


def _pieces_of(source: object, rate: int | None) -> Generator[Audio]:
    name = _name_of(source)
    if isinstance(source, tuple) and len(source) == 2:
        audio = _from_samples(*source)
        yield from [audio] if rate in (None, audio.rate) else _to_mono(_frames_of(audio), rate)
    elif isinstance(source, bytes | bytearray | memoryview):
        yield from _decode(io.BytesIO(source), rate, name)
    elif isinstance(source, str | os.PathLike):
        try:
            with Path(source).open("rb") as file:
                yield from _decode(file, rate, name)
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}") from error
    else:
        raise InputError(f"a recording is a path, bytes or (samples, rate), got {type(source).__name__}")


def _from_samples(samples: Any, rate: object) -> Audio:
    """Check a caller's samples. They may be PCM integers, and may have channels along their shorter axis."""
    try:
        samples = np.asarray(samples)
    except ValueError as error:
        raise InputError(f"samples must be an array: {error}") from None
    has_channels = samples.ndim == 2 and min(samples.shape) <= _MAX_CHANNELS
    is_pcm = samples.dtype.name in _SIGNED_SAMPLE_TYPES
    if not (samples.ndim == 1 or has_channels) or not (samples.dtype.kind == "f" or is_pcm) or not samples.size:
        raise InputError(
            "samples must be one or more floats, int16 or int32, in one axis or with another for the channels; "
            f"got {samples.dtype}{list(samples.shape)}"
        )
    if not isinstance(rate, Integral) or not 0 < int(rate) <= _MAX_RATE:
        raise InputError(f"a sample rate is a whole number from 1 to {_MAX_RATE:,}, got {rate!r:.40}")

    if is_pcm:
        samples = samples / np.float32(-np.iinfo(samples.dtype).min)
    if has_channels:
        samples = samples.mean(axis=int(np.argmin(samples.shape)))
    return Audio(samples.astype(np.float32, copy=False), int(rate))


def _frames_of(audio: Audio) -> Iterator[Any]:
    av = _import_av()
    for start in range(0, len(audio.samples), _SAMPLES_IN_A_FRAME):
        samples = np.ascontiguousarray(audio.samples[None, start : start + _SAMPLES_IN_A_FRAME])
        frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
        frame.sample_rate = audio.rate
        yield frame


def _decode(file: BinaryIO, rate: int | None, name: str) -> Iterator[Audio]:
    av = _import_av()
    if not file.read(1):
        raise InputError(f"{name} is empty")
    file.seek(0)

    seconds = 0.0
    try:
        with av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.audio:
                raise InputError(f"{name} has no sound")
            for piece in _to_mono(container.decode(audio=0), rate):
                seconds += len(piece.samples) / piece.rate
                yield piece
    except InputError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        problem = getattr(error, "strerror", None) or error
        if seconds:
            raise InputError(f"{name} is damaged after {seconds:.1f} seconds: {problem}") from error
        raise InputError(f"{name} is not a recording in one of the formats {', '.join(SUFFIXES)}: {problem}") from error


def _to_mono(frames: Iterable[Any], rate: int | None) -> Iterator[Audio]:
    """Resample the frames, and average their channels. FFmpeg's own downmix can be louder than its input.

    A file may change its rate or its channels halfway, and each such part needs a resampler of its own.
    """
    av = _import_av()
    for _, part in itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler(format="flt", rate=rate, frame_size=_SAMPLES_IN_A_PIECE)
        for frame in itertools.chain(part, [None]):
            for resampled in resampler.resample(frame):
                rate = resampled.sample_rate
                by_channel = resampled.to_ndarray().reshape(resampled.samples, -1)
                yield Audio(by_channel.mean(axis=1), resampled.sample_rate)


def _import_av() -> Any:
    require("audio", "av")
    import av

    return av
