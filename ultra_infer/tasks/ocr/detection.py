"""Finding lines of text with a DB detector (Liao et al., 2020), which gives each pixel's probability of being text.

An image first becomes a page (`make_page`), which is scaled for the detector (`scale_for_detector`). The detector's
map gives each line's corners (`find_lines`), and the lines are then cut from the page (`cut_line`).

Sizes and corners are rounded as PP-OCR rounds them, because a crop that moves by a pixel can read differently.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from ultra_infer.ir.tensor import Array

_STRIDE = 32
"""The sides of the detector's input must be multiples of this."""
_MAX_DETECTOR_PIXELS = 2**22
"""An input is enlarged no further than this. Scaling up a strip's shorter side would otherwise take gigabytes."""
_MIN_PAGE_SIDE = 30
_MAX_ASPECT_RATIO = 8
"""A page that is more times as wide as it is high gets padding above and below."""

_MAX_CONTOURS = 1000
"""The most regions that are looked at, for each `_MAX_DETECTOR_PIXELS` of a map."""
# A region is no line if its shorter side has fewer pixels: on the map before and after unclipping, and on the page.
_MIN_CORE_SIDE = 3
_MIN_UNCLIPPED_SIDE = 5
_MIN_LINE_SIDE = 4
_ARC_TOLERANCE = 0.25
"""How many pixels the polygon around an unclipped corner may differ from a true arc."""

_ROW_GAP = 10
"""A line that starts this many pixels below the one before it starts a new row."""
_COLUMN_ASPECT_RATIO = 1.5
"""A line that is this many times as high as it is wide is taken for vertical text."""


class Page(NamedTuple):
    """An image after scaling and padding, from which lines are cut."""

    pixels: Array
    scale: Array
    """The factors (across, down) by which the image was scaled."""
    margin: int
    """The rows of padding above it, and as many below."""

    def to_image(self, points: Array) -> Array:
        """Convert points of (x, y) from the page's pixels to the image's. One in the padding moves to the edge."""
        height, width = self.pixels.shape[:2]
        unpadded_size = (width, height - 2 * self.margin)
        return np.asarray((points - (0, self.margin)).clip(0, unpadded_size) / self.scale)


def make_page(pixels: Array, max_side: int) -> Page:
    """Return the image as a page that is neither huge nor a thin strip."""
    image_size = (pixels.shape[1], pixels.shape[0])
    shorter, longer = sorted(image_size)
    if longer > max_side:
        pixels = _scale_to_strides(pixels, max_side / longer)
    elif shorter < _MIN_PAGE_SIDE:
        pixels = _scale_to_strides(pixels, min(_MIN_PAGE_SIDE / shorter, 2 * max_side / longer))

    height, width = pixels.shape[:2]
    margin = _strip_margin(width, height)
    padded = np.pad(pixels, ((margin, margin), (0, 0), (0, 0)))
    return Page(padded, np.divide((width, height), image_size), margin)


def scale_for_detector(page: Array, min_side: int) -> Array:
    """Return the page in a size that the detector takes. A small one is enlarged until both sides have `min_side`."""
    height, width = page.shape[:2]
    wanted_factor = min_side / min(height, width)
    affordable_factor = math.sqrt(_MAX_DETECTOR_PIXELS / (height * width))
    return _scale_to_strides(page, max(min(wanted_factor, affordable_factor), 1))


def find_lines(
    probabilities: Array, page_size: tuple[int, int], pixel_threshold: float, box_threshold: float, unclip_ratio: float
) -> list[Array]:
    """Return each line's four corners, clockwise from its top left, on a page of (width, height).

    The detector marks only a shrunken core of each line. A core is a region of pixels above `pixel_threshold`, and it
    counts if the mean probability in its rectangle reaches `box_threshold`. It is then grown back, or "unclipped".
    """
    is_text = (probabilities > pixel_threshold).view(np.uint8)
    mask = cv2.dilate(is_text, np.ones((2, 2), np.uint8))
    contours = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    map_size = (probabilities.shape[1], probabilities.shape[0])

    lines = []
    for contour in contours[: _MAX_CONTOURS * math.ceil(probabilities.size / _MAX_DETECTOR_PIXELS)]:
        core = cv2.minAreaRect(contour)
        _, core_sides, _ = core
        if min(core_sides) < _MIN_CORE_SIDE:
            continue
        core_corners = _clockwise(cv2.boxPoints(core))
        if _mean_inside(probabilities, core_corners) < box_threshold:
            continue

        area = math.prod(core_sides)
        perimeter = 2 * sum(core_sides)
        unclipped = cv2.minAreaRect(_offset_outline(core_corners, unclip_ratio * area / perimeter))
        _, unclipped_sides, _ = unclipped
        corners = _corners_on_page(cv2.boxPoints(unclipped), map_size, page_size)
        if min(unclipped_sides) >= _MIN_UNCLIPPED_SIDE and _shorter_side(corners) >= _MIN_LINE_SIDE:
            lines.append(corners)
    return lines


def reading_order(starts: Array) -> Array:
    """Return the indexes that sort lines into rows from the top, each from the left. `starts` is [lines, (x, y)]."""
    top_down = np.argsort(starts[:, 1], kind="stable")
    xs = starts[top_down, 0]
    ys = starts[top_down, 1]
    starts_a_row = np.diff(ys, prepend=ys[:1]) >= _ROW_GAP
    row_numbers = np.cumsum(starts_a_row)
    return np.asarray(top_down[np.lexsort((xs, row_numbers))])


def cut_line(page: Array, corners: Array) -> Array:
    """Return the pixels inside a line's corners, straightened. A vertical column of text is laid on its side."""
    top, right, bottom, left = np.linalg.norm(corners - np.roll(corners, -1, 0), axis=1)
    width = int(max(top, bottom))
    height = int(max(left, right))
    rectangle = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32)
    warp = cv2.getPerspectiveTransform(corners, rectangle)
    line = cv2.warpPerspective(page, warp, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
    if height >= _COLUMN_ASPECT_RATIO * width:
        line = np.rot90(line)
    return np.asarray(line)


def _scale_to_strides(pixels: Array, factor: float) -> Array:
    """Scale an image by about `factor`, to the nearest sides that are multiples of the stride."""

    def scaled_side(side: int) -> int:
        strides = round(int(side * factor) / _STRIDE)
        return max(strides, 1) * _STRIDE

    height, width = pixels.shape[:2]
    return np.asarray(cv2.resize(pixels, (scaled_side(width), scaled_side(height))))


def _strip_margin(width: int, height: int) -> int:
    """Return how many rows to add above a thin strip, and again below it. Any other page gets none."""
    is_strip = height <= _MIN_PAGE_SIDE or width > _MAX_ASPECT_RATIO * height
    if not is_strip:
        return 0
    padded_height = 2 * max(width // _MAX_ASPECT_RATIO, _MIN_PAGE_SIDE)
    return (padded_height - height) // 2


def _clockwise(corners: Array) -> Array:
    """Return four corners in the order top left, top right, bottom right, bottom left."""
    left_pair, right_pair = np.split(corners[np.argsort(corners[:, 0])], 2)
    top_left, bottom_left = left_pair[np.argsort(left_pair[:, 1])]
    top_right, bottom_right = right_pair[np.argsort(right_pair[:, 1])]
    return np.stack([top_left, top_right, bottom_right, bottom_left])


def _shorter_side(corners: Array) -> float:
    """Return the length of the shorter of the two sides that meet at the first corner."""
    neighbours = corners[[1, 3]]
    return float(np.linalg.norm(neighbours - corners[0], axis=1).min())


def _corners_on_page(corners: Array, map_size: tuple[int, int], page_size: tuple[int, int]) -> Array:
    """Move corners from the detector's map to whole pixels inside the page, and put them in clockwise order."""
    scaled = np.rint(corners / np.array(map_size, np.float32) * np.array(page_size, np.float32))
    ordered = _clockwise(scaled.clip(0, page_size))
    last_pixel = np.subtract(page_size, 1)
    inside: Array = ordered.clip(0, last_pixel)
    return inside.astype(np.float32)


def _mean_inside(probabilities: Array, corners: Array) -> float:
    """Return the mean of the map inside a polygon."""
    last_pixel = np.subtract(probabilities.shape[::-1], 1)
    top_left = np.clip(np.floor(corners.min(0)), 0, last_pixel).astype(int)
    bottom_right = np.clip(np.ceil(corners.max(0)), 0, last_pixel).astype(int)
    window = probabilities[top_left[1] : bottom_right[1] + 1, top_left[0] : bottom_right[0] + 1]
    inside = cv2.fillPoly(np.zeros(window.shape, np.uint8), [(corners - top_left).astype(np.int32)], 1)
    return float(cv2.mean(window, inside)[0])


def _offset_outline(corners: Array, distance: float) -> Array:
    """Return the outline at `distance` outside a clockwise polygon, in whole pixels, with an arc around each corner."""
    # Points are complex numbers, x + iy, so that multiplying by -i turns a side's direction into its outward normal.
    points = np.trunc(corners).astype(np.float64) @ [1, 1j]
    sides = np.roll(points, -1) - points
    normals_after = np.angle(sides * -1j)
    normals_before = np.roll(normals_after, 1)
    angle_step = 2 * math.acos(1 - min(_ARC_TOLERANCE / distance, _ARC_TOLERANCE))

    arcs = []
    for point, start, end in zip(points, normals_before, normals_after, strict=True):
        turn = (end - start) % math.tau
        segments = max(round(turn / angle_step), 1)
        angles = np.append(start + angle_step * np.arange(segments), end)
        arcs.append(point + distance * np.exp(1j * angles))
    outline = np.concatenate(arcs).view(np.float64).reshape(-1, 2)
    return np.array(np.rint(outline), np.int32)
