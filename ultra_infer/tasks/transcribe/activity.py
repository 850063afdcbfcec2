"""Finding where a recording may have speech, so that the model is not asked about silence, hiss or hum.

Speech comes in syllables, so in some band its level rises well above the quietest moments around it. A steady sound
never does. This errs towards speech: music passes, and is left to the model's own judgement.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ultra_infer.ir.tensor import Array

_BANDS = 8
_SMOOTHED_FRAMES = 10
"""The level is averaged over 100 ms, which evens out noise and is shorter than a syllable."""
_SURROUNDING_FRAMES = 100
"""A level is compared with the lowest in the second before it, and with the lowest in the second after it."""
_LEAST_RISE = 10 ** (7 / 10)
"""A rise of 7 dB. White noise stays below that."""
_RANGE_OF_BANDS = 10 ** (-50 / 10)
"""A band that is 50 dB below the loudest has only that one's leakage, which is not steady."""
_QUIETEST_SPEECH = 1e-8
"""This is the power of a 16-bit recording whose samples differ by a step or two."""


def active_frames(log_power: Array) -> Array:
    """Return whether each frame of [mel bins, frames] may be speech."""
    frame_count = log_power.shape[1]
    if frame_count < _SMOOTHED_FRAMES:
        return np.zeros(frame_count, bool)
    bands = np.stack([band.mean(axis=0) for band in np.array_split(10.0**log_power, min(_BANDS, len(log_power)))])
    levels = sliding_window_view(bands, _SMOOTHED_FRAMES, axis=1).mean(axis=2)
    levels = np.maximum(levels, np.maximum(levels.max(axis=0) * _RANGE_OF_BANDS, _QUIETEST_SPEECH))

    # Where a steady sound starts or ends, the level is higher than on one side only.
    padded = np.pad(levels, ((0, 0), (_SURROUNDING_FRAMES, _SURROUNDING_FRAMES)), "edge")
    lowest = sliding_window_view(padded, _SURROUNDING_FRAMES + 1, axis=1).min(axis=2)
    lowest_before = lowest[:, :-_SURROUNDING_FRAMES]
    lowest_after = lowest[:, _SURROUNDING_FRAMES:]
    is_peak = (levels > np.maximum(lowest_before, lowest_after) * _LEAST_RISE).any(axis=0)

    lost_frames = _SMOOTHED_FRAMES - 1
    return np.pad(is_peak, (lost_frames // 2, lost_frames - lost_frames // 2))
