"""Drawing results on a copy of an image: captions, labelled outlines and label maps."""

import colorsys
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ultra_infer.base.errors import InputError
from ultra_infer.ir.tensor import Array

_Polygon: TypeAlias = list[tuple[float, float]]

_HUE_STEP = 0.618034
"""Steps of the golden ratio keep neighbouring classes far apart in hue."""
_SATURATION = 0.7

# Font sizes are in pixels.
_CAPTION_LINES_PER_SIDE = 22
_CAPTION_FONT_SIZE = 10
"""A caption is at least this large, unless it would then be wider than the image."""
_NARROWED_CAPTION_FONT_SIZE = 8
_CAPTION_LINE_SPACING = 1.25
_CAPTION_BACKGROUND = (0, 0, 0, 170)

_LABELS_PER_SIDE = 32
_SMALL_IMAGE_FONT_SIZE = 11
_SMALL_SHAPE_FONT_SIZE = 10
_LABEL_SHARE_OF_SHAPE = 0.7
_LABEL_LINE_SPACING = 1.2
_LABEL_PADDING = 2
_LABEL_ALPHA = 220

_TINT_OPACITY = 0.45
_BLACK = (0, 0, 0)


def colour(index: int) -> tuple[int, ...]:
    """Return the RGB colour of the class with this index."""
    hue = index * _HUE_STEP % 1
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, _SATURATION, 1))


def caption(image: Image.Image, lines: Sequence[str], classes: Sequence[int] = ()) -> Image.Image:
    """Return a copy with the lines in its top left corner, in their classes' colours or else in white."""
    lines = [_on_one_line(line) for line in lines]
    font_size = _caption_font_size(image, lines)
    font = ImageFont.load_default(font_size)
    margin = font_size // 3
    line_height = font_size * _CAPTION_LINE_SPACING
    width = max((font.getlength(line) for line in lines), default=0) + 2 * margin
    height = line_height * len(lines) + 2 * margin

    canvas = image.copy()
    draw = ImageDraw.Draw(canvas, "RGBA")
    draw.rectangle((0, 0, width, height), fill=_CAPTION_BACKGROUND)
    for row, line in enumerate(lines):
        text_colour = colour(classes[row]) if classes else "white"
        draw.text((margin, margin + row * line_height), line, text_colour, font)
    return canvas


def outline(
    image: Image.Image,
    shapes: Sequence[Sequence[Sequence[float]]],
    texts: Sequence[str],
    classes: Sequence[int],
    font_file: str | None = None,
    inside: bool = False,
) -> Image.Image:
    """Return a copy with each shape outlined in its class's colour, and labelled with its text.

    A shape is its (x, y) corners, in order. Its label goes above it, or with `inside` at half its height.
    """
    canvas = image.copy()
    draw = ImageDraw.Draw(canvas, "RGBA")
    largest_font_size = max(_SMALL_IMAGE_FONT_SIZE, min(canvas.size) // _LABELS_PER_SIDE)
    line_width = max(2, largest_font_size // 8)
    polygons = [[(float(x), float(y)) for x, y in shape] for shape in shapes]
    # The first shape is drawn last, so that it is on top.
    back_to_front = list(zip(polygons, texts, classes, strict=True))[::-1]

    for corners, _, class_index in back_to_front:
        # The first side is drawn twice, so that the first corner is rounded like the others.
        draw.line([*corners, *corners[:2]], colour(class_index), line_width, "curve")

    for corners, text, class_index in back_to_front:
        label = _on_one_line(text)
        font_size = _label_font_size(corners, largest_font_size)
        font = ImageFont.truetype(font_file, font_size) if font_file else ImageFont.load_default(font_size)
        width = font.getlength(label) + 2 * _LABEL_PADDING
        height = font_size * _LABEL_LINE_SPACING
        left, top = _label_position(corners, width, height, canvas.width, inside)
        draw.rectangle((left, top, left + width, top + height), fill=(*colour(class_index), _LABEL_ALPHA))
        draw.text((left + _LABEL_PADDING, top), label, "black", font)
    return canvas


def tint(image: Image.Image, label_map: Array) -> Image.Image:
    """Return a copy in which each pixel is blended with its class's colour. `label_map` is [height, width]."""
    if label_map.shape != (image.height, image.width):
        raise InputError(f"the map is {label_map.shape[1]} by {label_map.shape[0]}, and this picture is {image.size}")
    class_colours = [colour(index) for index in range(label_map.max() + 1)]
    palette = np.array([*class_colours, _BLACK], np.uint8)  # The label -1 takes the last entry.
    return Image.blend(image, Image.fromarray(palette[label_map]), _TINT_OPACITY)


def _on_one_line(text: str) -> str:
    return " ".join(text.splitlines())


def _caption_font_size(image: Image.Image, lines: Sequence[str]) -> int:
    """Return a size in proportion to the image, reduced so that the longest line fits its width."""
    size = max(_CAPTION_FONT_SIZE, min(image.size) // _CAPTION_LINES_PER_SIDE)
    font = ImageFont.load_default(size)
    width_with_margins = max((font.getlength(line) for line in lines), default=0) + size
    narrowing = min(1, image.width / width_with_margins)
    return max(_NARROWED_CAPTION_FONT_SIZE, int(size * narrowing))


def _label_font_size(corners: _Polygon, largest: int) -> int:
    """Return a size in proportion to the shape's shorter side, up to `largest`."""
    shorter_side = min(math.dist(corners[0], corners[1]), math.dist(corners[1], corners[2]))
    size = min(largest, shorter_side * _LABEL_SHARE_OF_SHAPE)
    return int(max(_SMALL_SHAPE_FONT_SIZE, size))


def _label_position(
    corners: _Polygon, width: float, height: float, image_width: int, inside: bool
) -> tuple[float, float]:
    """Return the top left corner of a shape's label, moved where it would stick out of the image."""
    shape_left, shape_top = np.min(corners, 0)
    _, shape_bottom = np.max(corners, 0)
    left = max(min(shape_left, image_width - width), 0)
    if inside:
        return left, (shape_top + shape_bottom - height) / 2
    return left, max(shape_top - height, 0)
