"""When a large picture is read in tiles, and how its headlines are kept.

Shrinking a picture to `max_side` is quick, and suits a photo of a sign. It destroys the small text of a long screenshot
or a plan. Tiles keep that, but the detector fails on letters that fill much of a tile.
"""

import cv2
import numpy as np

from ultra_infer.ir.tensor import Array
from ultra_infer.tasks.ocr.detection import reading_order
from ultra_infer.tasks.ocr.options import OcrOptions
from ultra_infer.tasks.ocr.result import Reading

_HARMLESS_SHRINKING = 1.25
_DESTRUCTIVE_SHRINKING = 2.5
"""Beyond this factor the detector may miss small text altogether, so its lines do not show whether there is any."""
_STRIP_ASPECT_RATIO = 2.5

# Heights of a line's box on the shrunken page, in pixels.
_SMALL_LINE = 18
_LARGE_LINE = 40
_SHARE_OF_SMALL_LINES = 0.2
_SURE_SCORE = 0.9
"""A large box that reads worse than this may be a whole paragraph of small text."""


def is_strip(pixels: Array) -> bool:
    """Tell whether a picture is far longer than it is wide, or the other way round."""
    shorter, longer = sorted(pixels.shape[:2])
    return bool(longer > _STRIP_ASPECT_RATIO * shorter)


def choice_by_size(pixels: Array, options: OcrOptions) -> bool | None:
    """Return whether a picture is read in tiles, or None if that depends on how small its lines are."""
    shrinking = max(pixels.shape[:2]) / options.max_side
    if options.tiles != "auto":
        return bool(options.tiles and shrinking > 1)
    is_shrinking_wanted = options.max_side < OcrOptions.model_fields["max_side"].default
    if is_shrinking_wanted or shrinking <= _HARMLESS_SHRINKING:
        return False
    if shrinking > _DESTRUCTIVE_SHRINKING or is_strip(pixels):
        return True
    return None


def has_small_lines(corners: Array) -> bool:
    """Tell whether many of a shrunken page's lines are too small to be read well, or none was found at all."""
    return not len(corners) or bool(np.mean(_heights(corners) < _SMALL_LINE) > _SHARE_OF_SMALL_LINES)


def large_lines(corners: Array) -> Array:
    """Return those of a shrunken page's lines that may be too large for a tile."""
    return np.asarray(corners[_heights(corners) >= _LARGE_LINE])


def with_headlines(corners: Array, headlines: Reading) -> Array:
    """Return the lines that tiles have given, with the headlines in place of any that lie within them."""
    sure = [box for box, score in zip(headlines.boxes, headlines.rec_scores, strict=True) if score >= _SURE_SCORE]
    large = np.array(sure, np.float32).reshape(-1, 4, 2)
    is_outside = [
        all(cv2.pointPolygonTest(headline, centre, measureDist=False) < 0 for headline in large)
        for centre in corners.mean(1).tolist()
    ]
    joined = np.concatenate([large, corners[np.array(is_outside, bool)]])
    return np.asarray(joined[reading_order(joined[:, 0])])


def _heights(corners: Array) -> Array:
    """Return the shorter side of each line's box."""
    return np.asarray(np.linalg.norm(corners[:, [1, 3]] - corners[:, :1], axis=2).min(1))
