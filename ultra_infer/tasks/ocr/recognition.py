"""Lines as a model's batch, and the recogniser's answer as text."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from ultra_infer.ir.tensor import Array


def as_batch(lines: Sequence[Array], height: int, width: int, rows: int) -> Array:
    """From -1 to 1. Each line keeps its proportions as far as `width` allows, with zeros after it."""
    batch = np.zeros((max(rows, len(lines)), 3, height, width), np.float32)
    for row, line in zip(batch, lines, strict=False):
        used = min(math.ceil(height * (line.shape[1] / line.shape[0])), width)
        np.divide(cv2.resize(line, (used, height)).transpose(2, 0, 1), np.float32(127.5), out=row[..., :used])
        row[..., :used] -= 1
    return batch


def decode(chances: Array, characters: Sequence[str]) -> tuple[str, float]:
    """CTC: repeats merge, and class 0 is the blank. The score is the characters' mean probability."""
    best = chances.argmax(1)
    steps = np.flatnonzero((best != 0) & (np.diff(best, prepend=0) != 0))
    text = "".join(characters[index - 1] for index in best[steps])
    return text, float(chances[steps, best[steps]].mean()) if text else 0.0
