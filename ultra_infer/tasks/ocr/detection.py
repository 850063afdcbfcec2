"""Lines of text, from the detector's map of text pixels (Liao et al., 2020).

Sizes and corners are rounded as PP-OCR rounds them: a crop that moves by a pixel can read differently.
"""

import math

import cv2
import numpy as np

from ultra_infer.ir.tensor import Array

_STRIDE, _THINNEST, _WIDEST = 32, 30, 8
_MOST_CONTOURS, _SAME_ROW = 1000, 10
_MOST_PIXELS = 2**22
"""Of the detector's input. Scaling a strip's shorter side up would otherwise take gigabytes."""


def scaled(pixels: Array, factor: float) -> Array:
    """To whole strides."""
    height, width = (max(round(int(side * factor) / _STRIDE), 1) * _STRIDE for side in pixels.shape[:2])
    return np.asarray(cv2.resize(pixels, (width, height)))


def page_of(pixels: Array, longest: int) -> tuple[Array, Array, int]:
    """What lines are cut from: neither huge nor a thin strip. Also its scale, and the padding above it."""
    size = pixels.shape[1::-1]
    if max(size) > longest:
        pixels = scaled(pixels, longest / max(size))
    elif min(size) < _THINNEST:
        pixels = scaled(pixels, min(_THINNEST / min(size), 2 * longest / max(size)))
    height, width = pixels.shape[:2]
    thin = height <= _THINNEST or width > _WIDEST * height
    margin = (2 * max(width // _WIDEST, _THINNEST) - height) // 2 if thin else 0
    return np.pad(pixels, ((margin, margin), (0, 0), (0, 0))), np.divide((width, height), size), margin


def for_detector(page: Array, shortest: int) -> Array:
    height, width = page.shape[:2]
    return scaled(page, max(min(shortest / min(height, width), math.sqrt(_MOST_PIXELS / (height * width))), 1))


def find_lines(chances: Array, size: tuple[int, int], threshold: float, least: float, growth: float) -> list[Array]:
    """Each as its corners on a page of `size`, clockwise from the top left."""
    mask = cv2.dilate((chances > threshold).view(np.uint8), np.ones((2, 2), np.uint8))
    lines = []
    for contour in cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0][:_MOST_CONTOURS]:
        core = cv2.minAreaRect(contour)
        if min(core[1]) < 3 or _mean_inside(chances, corners := _clockwise(cv2.boxPoints(core))) < least:
            continue
        # The model marks a shrunken core of each line.
        whole = cv2.minAreaRect(_grown(corners, growth * math.prod(core[1]) / (2 * sum(core[1]))))
        corners = np.rint(cv2.boxPoints(whole) / np.array(chances.shape[::-1], "f") * np.array(size, "f"))
        corners = _clockwise(corners.clip(0, size)).clip(0, np.subtract(size, 1)).astype(np.float32)
        if min(whole[1]) >= 5 and np.linalg.norm(corners[[1, 3]] - corners[0], axis=1).min() >= 4:
            lines.append(corners)
    return lines


def reading_order(starts: Array) -> Array:
    """Rows from the top, and each from the left."""
    down = np.argsort(starts[:, 1], kind="stable")
    rows = np.cumsum(np.diff(starts[down, 1], prepend=starts[down[:1], 1]) >= _SAME_ROW)
    return np.asarray(down[np.lexsort((starts[down, 0], rows))])


def cut_line(page: Array, corners: Array) -> Array:
    """Straightened. An upright column of text is laid on its side."""
    sides = np.linalg.norm(corners - np.roll(corners, -1, 0), axis=1)
    width, height = int(sides[::2].max()), int(sides[1::2].max())
    straight = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32)
    warp = cv2.getPerspectiveTransform(corners, straight)
    line = cv2.warpPerspective(page, warp, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    return np.rot90(line) if height >= 1.5 * width else np.asarray(line)


def _clockwise(corners: Array) -> Array:
    left, right = (pair[np.argsort(pair[:, 1])] for pair in np.split(corners[np.argsort(corners[:, 0])], 2))
    return np.stack([left[0], *right, left[1]])


def _mean_inside(chances: Array, corners: Array) -> float:
    last = np.subtract(chances.shape[::-1], 1)
    low, high = (np.clip(end, 0, last).astype(int) for end in (np.floor(corners.min(0)), np.ceil(corners.max(0))))
    window = chances[low[1] : high[1] + 1, low[0] : high[0] + 1]
    inside = cv2.fillPoly(np.zeros(window.shape, np.uint8), [(corners - low).astype(np.int32)], 1)
    return float(cv2.mean(window, inside)[0])


def _grown(corners: Array, distance: float) -> Array:
    """The outline at a distance, in whole pixels, with arcs around the corners."""
    points = np.trunc(corners).astype(np.float64) @ [1, 1j]
    leaving = np.angle((np.roll(points, -1) - points) * -1j)
    step = 2 * math.acos(1 - min(0.25 / distance, 0.25))  # It keeps an arc within a quarter of a pixel.
    outline = []
    for point, start, end in zip(points, np.roll(leaving, 1), leaving, strict=True):
        steps = max(round((end - start) % math.tau / step), 1)
        outline.append(point + distance * np.exp(1j * np.append(start + step * np.arange(steps), end)))
    return np.array(np.rint(np.concatenate(outline).view(np.float64).reshape(-1, 2)), np.int32)
