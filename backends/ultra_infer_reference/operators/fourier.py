"""The Fourier transforms. ONNX holds a signal with a last axis of one for a real part, or two for a complex number."""

from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, as_double, integers, positive_axis
from ultra_infer_reference.operators.registry import operator


def _as_complex(x: Array) -> Any:
    parts = as_double(x)
    return parts[..., 0] + 1j * (parts[..., 1] if x.shape[-1] == 2 else 0)


def _forward(signal: Array, length: int, axis: int, onesided: int) -> Array:
    spectrum = np.fft.fft(signal, length, axis)
    return spectrum.take(np.arange(length // 2 + 1), axis) if onesided else spectrum


def _as_parts(spectrum: Array, dtype: np.dtype[Any]) -> Array:
    return np.stack([spectrum.real, spectrum.imag], -1).astype(dtype)


@operator("DFT")
def dft(
    x: Array, dft_length: Array | None = None, axis: Array | int | None = None, *, inverse: int, onesided: int
) -> Array:
    """The one-sided inverse takes half a spectrum, and gives a real signal."""
    index = positive_axis(-2 if axis is None else integers(np.asarray(axis))[0], x.ndim)
    signal = _as_complex(x)
    whole_length = 2 * (x.shape[index] - 1) if inverse and onesided else x.shape[index]
    length = whole_length if dft_length is None else dft_length.item()
    if not inverse:
        return _as_parts(_forward(signal, length, index, onesided), x.dtype)
    if onesided:
        return np.fft.irfft(signal, length, index)[..., None].astype(x.dtype)
    return _as_parts(np.fft.ifft(signal, length, index), x.dtype)


@operator("STFT")
def stft(
    x: Array, frame_step: Array, window: Array | None = None, frame_length: Array | None = None, *, onesided: int
) -> Array:
    default_length = x.shape[1] if window is None else len(window)
    length = default_length if frame_length is None else frame_length.item()
    starts = np.arange(0, x.shape[1] - length + 1, frame_step.item())
    frames = _as_complex(x)[:, starts[:, None] + np.arange(length)]
    if window is not None:
        frames = frames * as_double(window)
    return _as_parts(_forward(frames, length, 2, onesided), x.dtype)
