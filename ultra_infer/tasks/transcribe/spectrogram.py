"""The log-mel spectrogram that a speech model reads, computed window by window as a recording is decoded."""

import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ultra_infer.ir.tensor import Array
from ultra_infer.media.audio import stream_audio

_SMALLEST_POWER = 1e-10
_DYNAMIC_RANGE = 8.0
"""All that is more than this many powers of ten below the loudest value counts as that."""
_FRAMES_AT_ONCE = 1000

# Slaney's mel scale is linear up to 1,000 Hz, and logarithmic above.
_BREAK_HERTZ = 1000.0
_BREAK_MEL = 15.0
_MELS_PER_LOG_HERTZ = 27 / np.log(6.4)
_HIGHEST_HERTZ = 8000.0


@dataclass(frozen=True)
class _Frames:
    log_power: Array
    """[mel bins, frames]."""
    recorded: int
    """How many of the frames are of the recording, and not of the silence that fills a window."""


@dataclass(frozen=True)
class SpectrogramWindow:
    """What a model reads at once."""

    features: Array
    """[1, mel bins, frames], scaled as the model takes them."""
    log_power: Array
    """[mel bins, frames], of the frames that the recording has."""


class MelSpectrogram:
    """The settings of a model's features, under the names that its preprocessor_config.json has."""

    def __init__(self, mel_bins: int, window_frames: int, sampling_rate: int, hop_length: int, n_fft: int) -> None:
        self.window_frames = window_frames
        self.sampling_rate = sampling_rate
        self.frame_seconds = hop_length / sampling_rate
        self._hop = hop_length
        self._fft_size = n_fft
        self._hann = np.hanning(n_fft + 1)[:-1].astype(np.float32)
        self._filters = _mel_filters(mel_bins, n_fft, sampling_rate)

    def frames_of(self, source: object) -> Generator[_Frames]:
        """Yield a recording's log power in pieces.

        Each frame is centred on its first sample, so the recording is mirrored at its ends. One that fits a window is
        filled up with silence instead, and that window is its only piece.
        """
        half = self._fft_size // 2
        window_samples = self.window_frames * self._hop
        waiting: list[Array] = []
        waiting_samples = 0
        is_long = False
        with closing(self._samples_of(source)) as pieces:
            for samples in pieces:
                waiting.append(samples)
                waiting_samples += len(samples)
                if waiting_samples <= (_FRAMES_AT_ONCE * self._hop if is_long else window_samples):
                    continue
                joined = np.concatenate(waiting)
                if not is_long:
                    joined = np.pad(joined, (half, 0), "reflect")
                    is_long = True
                frames = self._log_power(joined[: -self._hop])  # What stays behind is long enough to be mirrored.
                yield _Frames(frames, frames.shape[1])
                waiting = [joined[frames.shape[1] * self._hop :]]
                waiting_samples = len(waiting[0])

        rest = np.concatenate(waiting)
        if not is_long:
            rest = np.pad(np.pad(rest, (0, window_samples - len(rest))), (half, 0), "reflect")
        frames = self._log_power(np.pad(rest, (0, half), "reflect"))[:, :-1]
        yield _Frames(frames, frames.shape[1] if is_long else math.ceil(waiting_samples / self._hop))

    def _samples_of(self, source: object) -> Generator[Array]:
        """Yield the samples in short pieces, even if the caller gave them as one array."""
        most = _FRAMES_AT_ONCE * self._hop
        with closing(stream_audio(source, self.sampling_rate)) as pieces:
            for piece in pieces:
                for start in range(0, len(piece.samples), most):
                    yield piece.samples[start : start + most]

    def _log_power(self, samples: Array) -> Array:
        frames = sliding_window_view(samples, self._fft_size)[:: self._hop]
        spectrum = np.fft.rfft(frames * self._hann)
        power = (spectrum.real**2 + spectrum.imag**2).astype(np.float32).T
        # Each filter covers a few bins. A matrix product would wake BLAS's threads, which then spin beside the engine.
        mel_power = np.stack([np.einsum("i,ij->j", weights, power[bins]) for bins, weights in self._filters])
        return np.asarray(np.log10(np.maximum(mel_power, _SMALLEST_POWER)), np.float32)


class SpectrogramReader:
    """Gives the windows of one recording from its start to its end, and holds little more than one of them.

    The features are scaled by the recording's loudest moment. So a long recording is read twice, and one that is
    damaged is refused before any of it is transcribed.
    """

    def __init__(self, spectrogram: MelSpectrogram, source: object) -> None:
        self._window_frames = spectrogram.window_frames
        self.frame_count = 0
        self._loudest = -math.inf
        piece_count = 0
        for piece in spectrogram.frames_of(source):
            self._loudest = max(self._loudest, float(piece.log_power.max(initial=-np.inf)))
            self.frame_count += piece.recorded
            piece_count += 1

        self._unread = spectrogram.frames_of(source)
        self._held = piece.log_power
        self._held_start = 0
        if piece_count == 1:
            self._unread.close()
        else:
            self._held = self._held[:, :0]

    def window(self, start: int) -> SpectrogramWindow:
        """Return the window that begins at this frame. No later call may ask for an earlier one."""
        while self._held_start + self._held.shape[1] < start + self._window_frames:
            piece = next(self._unread, None)
            if piece is None:
                break
            self._held = np.concatenate([self._held, piece.log_power], axis=1)
        self._held = self._held[:, start - self._held_start :]
        self._held_start = start

        log_power = self._held[:, : self._window_frames]
        scaled = (np.maximum(log_power, self._loudest - _DYNAMIC_RANGE) + 4) / 4
        features = np.pad(scaled, ((0, 0), (0, self._window_frames - scaled.shape[1])))
        return SpectrogramWindow(features[None], log_power[:, : self.frame_count - start])

    def close(self) -> None:
        """Close the recording's file."""
        self._unread.close()


def _mel_filters(mel_bins: int, fft_size: int, rate: int) -> list[tuple[slice, Array]]:
    """Return the frequency bins and the weights of triangular filters of equal area, evenly spaced in mels."""
    highest_mel = _BREAK_MEL + np.log(_HIGHEST_HERTZ / _BREAK_HERTZ) * _MELS_PER_LOG_HERTZ
    mels = np.linspace(0, highest_mel, mel_bins + 2)
    above_break = _BREAK_HERTZ * np.exp((mels - _BREAK_MEL) / _MELS_PER_LOG_HERTZ)
    corners = np.where(mels < _BREAK_MEL, mels * _BREAK_HERTZ / _BREAK_MEL, above_break)
    frequencies = np.fft.rfftfreq(fft_size, 1 / rate)

    filters = []
    for low, centre, high in zip(corners, corners[1:], corners[2:], strict=False):
        bins = slice(*np.searchsorted(frequencies, [low, high]))
        weights = np.interp(frequencies[bins], [low, centre, high], [0, 2 / (high - low), 0])
        filters.append((bins, weights.astype(np.float32)))
    return filters
