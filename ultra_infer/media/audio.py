"""Reading whatever a user calls a recording into mono samples."""

import io
import os
from collections.abc import Iterable, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ultra_infer.base.errors import InputError
from ultra_infer.base.extras import require
from ultra_infer.ir.tensor import Array

SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".webm")
MAX_SAMPLES = 2**27
"""The limit for one recording, which is held whole: 512 MiB, or 140 minutes at 16 kHz."""

_MAX_RATE = 768_000
_SAMPLES_IN_A_FRAME = 2**12
_CONTAINERS = "wav,flac,mp3,ogg,mov,aac,matroska"
"""FFmpeg knows more, such as playlists, which would make it open other files and URLs."""


class Audio(NamedTuple):
    """A recording as float32 samples from -1 to 1 in one channel, and how many of them make a second."""

    samples: Array
    rate: int


def read_audio(source: object, rate: int | None = None) -> Audio:
    """Read a path, a file's bytes, or `(samples, rate)`. With `rate`, resample it to that."""
    if isinstance(source, tuple) and len(source) == 2:
        audio = _from_samples(*source)
        if rate in (None, audio.rate):
            return audio
        return _to_mono(_frames_of(audio), rate, "the recording")

    if isinstance(source, bytes | bytearray | memoryview):
        return _decode(io.BytesIO(source), rate, "the recording")
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a recording is a path, bytes or (samples, rate), got {type(source).__name__}")
    try:
        with Path(source).open("rb") as file:
            return _decode(file, rate, os.fspath(source))
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(source)}: {error.strerror}") from error


def _from_samples(samples: Any, rate: object) -> Audio:
    samples = np.asarray(samples)
    if samples.ndim != 1 or samples.dtype.kind != "f" or not 0 < len(samples) <= MAX_SAMPLES:
        raise InputError(
            f"samples must be from 1 to {MAX_SAMPLES:,} floats in one channel, got {samples.dtype}{list(samples.shape)}"
        )
    if not isinstance(rate, Integral) or not 0 < int(rate) <= _MAX_RATE:
        raise InputError(f"a sample rate is a whole number from 1 to {_MAX_RATE:,}, got {rate!r:.40}")
    return Audio(samples.astype(np.float32, copy=False), int(rate))


def _frames_of(audio: Audio) -> Iterator[Any]:
    av = _import_av()
    for start in range(0, len(audio.samples), _SAMPLES_IN_A_FRAME):
        samples = np.ascontiguousarray(audio.samples[None, start : start + _SAMPLES_IN_A_FRAME])
        frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
        frame.sample_rate = audio.rate
        yield frame


def _decode(file: BinaryIO, rate: int | None, name: str) -> Audio:
    av = _import_av()
    try:
        with av.open(file, "r", container_options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.audio:
                raise InputError(f"{name} has no sound")
            return _to_mono(container.decode(audio=0), rate, name)
    except InputError:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        problem = getattr(error, "strerror", None) or error
        raise InputError(f"{name} is not a recording in one of the formats {', '.join(SUFFIXES)}: {problem}") from error


def _to_mono(frames: Iterable[Any], rate: int | None, name: str) -> Audio:
    """Resample the frames, and average their channels. FFmpeg's own downmix can be louder than its input."""
    chunks: list[Array] = []
    total = 0
    for frame in _resampled(frames, rate):
        total += frame.samples
        if total > MAX_SAMPLES:
            raise InputError(f"{name} is longer than the limit of {MAX_SAMPLES:,} samples")
        chunks.append(frame.to_ndarray().mean(axis=0))
        rate = frame.sample_rate
    if not chunks or rate is None:
        raise InputError(f"{name} has no samples")
    return Audio(np.concatenate(chunks), rate)


def _resampled(frames: Iterable[Any], rate: int | None) -> Iterator[Any]:
    resampler = _import_av().AudioResampler(format="fltp", rate=rate)
    for frame in frames:
        yield from resampler.resample(frame)
    yield from resampler.resample(None)


def _import_av() -> Any:
    require("audio", "av")
    import av

    return av
