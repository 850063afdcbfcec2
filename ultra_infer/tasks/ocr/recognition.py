"""Recognising lines of text: putting their images into a batch, and decoding the recogniser's output."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from ultra_infer.ir.tensor import Array

_MID_GREY = np.float32(127.5)
_GAP_DIVISOR = 5
"""A line's image is about this many times as high as the space between two words is wide."""
_BLANK = 0
"""The class that CTC gives where there is no new character. The characters are the classes from 1."""


def as_batch(lines: Sequence[Array], height: int, width: int, min_rows: int) -> Array:
    """Return images of lines as one array of [rows, 3, height, width], with values from -1 to 1.

    Each line keeps its proportions as far as `width` allows, and has zeros after it. If there are fewer lines than
    `min_rows`, rows of zeros fill the batch.
    """
    batch = np.zeros((max(min_rows, len(lines)), 3, height, width), np.float32)
    for row, line in enumerate(lines):
        aspect_ratio = line.shape[1] / line.shape[0]
        line_width = min(math.ceil(height * aspect_ratio), width)
        resized = cv2.resize(line, (line_width, height)).transpose(2, 0, 1)
        target = batch[row, :, :, :line_width]
        np.divide(resized, _MID_GREY, out=target)
        target -= 1
    return batch


def ctc_decode(probabilities: Array, characters: Sequence[str]) -> tuple[str, float]:
    """Return a line's text, and its characters' mean probability, from probabilities of [steps, classes].

    This is greedy CTC decoding: take the best class at each step, merge repeats, and drop the blanks.
    """
    best_classes = probabilities.argmax(1)
    is_new = np.diff(best_classes, prepend=_BLANK) != 0
    steps = np.flatnonzero(is_new & (best_classes != _BLANK))
    classes = best_classes[steps]
    text = "".join(characters[index - 1] for index in classes)
    if not text:
        return "", 0.0
    return text, float(probabilities[steps, classes].mean())


def split_at_gaps(line: Array, widest_ratio: float) -> list[Array]:
    """Cut a line into pieces that are at most `widest_ratio` times as wide as high.

    Each cut is made where the second half of a piece has the least contrast, which is usually between two words.
    """
    height = len(line)
    widest = max(int(widest_ratio * height), 2)
    if line.shape[1] <= widest:
        return [line]
    contrast = line.std(axis=0).mean(axis=1)
    gap_width = max(height // _GAP_DIVISOR, 1)
    contrast = np.convolve(contrast, np.ones(gap_width), "same")

    cuts = [0]
    while line.shape[1] - cuts[-1] > widest:
        earliest = cuts[-1] + widest // 2
        cuts.append(earliest + int(contrast[earliest : cuts[-1] + widest].argmin()))
    return np.split(line, cuts[1:], axis=1)
