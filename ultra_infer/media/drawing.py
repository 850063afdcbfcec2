"""Drawing results. A function whose name ends in `_on` changes its canvas, and any other returns a new picture."""

import colorsys
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ultra_infer.base.errors import InputError
from ultra_infer.ir.tensor import Array

_Polygon: TypeAlias = list[tuple[float, float]]
_Box: TypeAlias = tuple[float, float, float, float]
_Shape: TypeAlias = Sequence[Sequence[float]]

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
_LABEL_SHARE_OF_LINE = 0.5
_LABEL_LINE_SPACING = 1.2
_LABEL_PADDING = 2
_LABEL_ALPHA = 220

_DOT_RADIUS_IN_LINES = 1.7
_STRIP_ASPECT_RATIO = 2
_COLUMN_ASPECT_RATIO = 1.5
_TEXT_LINE_OUTLINES = 24
"""A line of text is this many times as high as its outline is thick."""
_LEVEL_WITHIN_DEGREES = 0.5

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


def outline_on(canvas: Image.Image, shapes: Sequence[_Shape], texts: Sequence[str], classes: Sequence[int]) -> None:
    """Outline each shape in its class's colour, with its text above it. A shape is its (x, y) corners, in order."""
    draw = ImageDraw.Draw(canvas, "RGBA")
    largest_font_size = _largest_label_size(canvas)
    polygons = [_as_polygon(shape) for shape in shapes]
    # The first shape is drawn last, so that it is on top.
    back_to_front = list(zip(polygons, texts, classes, strict=True))[::-1]

    for corners, _, class_index in back_to_front:
        _draw_polygon(draw, corners, colour(class_index), _line_width(canvas))

    for corners, text, class_index in back_to_front:
        label = _on_one_line(text)
        font_size = _label_font_size(corners, largest_font_size)
        font = _font(None, font_size)
        width = font.getlength(label) + 2 * _LABEL_PADDING
        height = font_size * _LABEL_LINE_SPACING
        left, top = _label_position(corners, width, height, canvas.width)
        draw.rectangle((left, top, left + width, top + height), fill=(*colour(class_index), _LABEL_ALPHA))
        draw.text((left + _LABEL_PADDING, top), label, "black", font)


def shade_on(canvas: Image.Image, mask: Array, top_left: tuple[int, int], class_index: int) -> None:
    """Blend a class's colour into the pixels where a mask, which lies at `top_left`, is true."""
    opacity = Image.fromarray(mask * np.uint8(255 * _TINT_OPACITY))
    left, top = top_left
    canvas.paste(colour(class_index), (left, top, left + opacity.width, top + opacity.height), opacity)


def skeleton_on(
    canvas: Image.Image, points: Mapping[int, tuple[float, float]], pairs: Sequence[tuple[int, int]]
) -> None:
    """Draw a dot for each point in the colour of its number, and a line between each of the pairs that is there."""
    draw = ImageDraw.Draw(canvas)
    line_width = _line_width(canvas)
    for start, end in pairs:
        if start in points and end in points:
            draw.line([points[start], points[end]], colour(end), line_width)
    radius = _DOT_RADIUS_IN_LINES * line_width
    for index, (x, y) in points.items():
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), colour(index), "black")


def with_its_text(
    image: Image.Image, shapes: Sequence[_Shape], texts: Sequence[str], font_file: str | None
) -> Image.Image:
    """Return a copy with each line of text outlined, and labelled where the label covers no line.

    If the lines leave no room for that, the copy has a white page next to it, with each text in its line's place.
    """
    polygons = [_as_polygon(shape) for shape in shapes]
    labels = [_on_one_line(text) for text in texts]
    places = _free_places(image.size, polygons, labels, font_file)
    if places is None:
        return _beside_a_page(image, polygons, labels, font_file)

    canvas = image.copy()
    draw = ImageDraw.Draw(canvas)
    for index, (corners, label, (box, font_size)) in enumerate(zip(polygons, labels, places, strict=True)):
        _outline_text_line(draw, corners, index)
        draw.rectangle(box, colour(index))
        draw.text((box[0] + _LABEL_PADDING, box[1]), label, "black", _font(font_file, font_size))
    return canvas


def _free_places(
    size: tuple[int, int], polygons: Sequence[_Polygon], labels: Sequence[str], font_file: str | None
) -> list[tuple[_Box, int]] | None:
    """Return a box and a font size for each label, next to its line and clear of all else, or None if one has none."""
    line_boxes = [[*np.min(corners, 0), *np.max(corners, 0)] for corners in polygons]
    taken = np.array(line_boxes).reshape(-1, 4)
    places = []
    for corners, label, line_box in zip(polygons, labels, line_boxes, strict=True):
        largest = max(int(_shorter_side(corners) * _LABEL_SHARE_OF_LINE), _SMALL_SHAPE_FONT_SIZE)
        for box, font_size in _places_around(line_box, label, largest, font_file, size[0]):
            is_inside = min(box) >= 0 and box[2] <= size[0] and box[3] <= size[1]
            overlaps = (np.minimum(taken[:, 2:], box[2:]) > np.maximum(taken[:, :2], box[:2])).all(1)
            if is_inside and not overlaps.any():
                places.append((box, font_size))
                taken = np.vstack([taken, box])
                break
        else:
            return None
    return places


def _places_around(
    line_box: Sequence[float], label: str, largest_font_size: int, font_file: str | None, image_width: int
) -> Iterator[tuple[_Box, int]]:
    """Yield the boxes above a line, below it and to its right that a label could have, in ever smaller type."""
    left, top, right, bottom = line_box
    for font_size in (largest_font_size, (largest_font_size + _SMALL_SHAPE_FONT_SIZE) // 2, _SMALL_SHAPE_FONT_SIZE):
        width = _font(font_file, font_size).getlength(label) + 2 * _LABEL_PADDING
        height = font_size * _LABEL_LINE_SPACING
        start = min(left, image_width - width)
        yield (start, top - height, start + width, top), font_size
        yield (start, bottom, start + width, bottom + height), font_size
        yield (right, top, right + width, top + height), font_size


def _beside_a_page(
    image: Image.Image, polygons: Sequence[_Polygon], labels: Sequence[str], font_file: str | None
) -> Image.Image:
    """Return the image and a page of its size with the text. That goes below an image which is a wide strip."""
    is_strip = image.width > _STRIP_ASPECT_RATIO * image.height
    page_offset = (0, image.height) if is_strip else (image.width, 0)
    canvas = Image.new("RGB", (image.width + page_offset[0], image.height + page_offset[1]), "white")
    canvas.paste(image)

    draw = ImageDraw.Draw(canvas)
    for index, (corners, label) in enumerate(zip(polygons, labels, strict=True)):
        on_page = _as_polygon(np.add(corners, page_offset))
        _outline_text_line(draw, corners, index)
        _outline_text_line(draw, on_page, index)
        _write_along(canvas, on_page, label, font_file)
    return canvas


def _outline_text_line(draw: ImageDraw.ImageDraw, corners: _Polygon, index: int) -> None:
    _draw_polygon(draw, corners, colour(index), max(1, round(_shorter_side(corners) / _TEXT_LINE_OUTLINES)))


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


@functools.lru_cache(maxsize=128)
def _font(file: str | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


def _as_polygon(shape: _Shape | Array) -> _Polygon:
    return [(float(x), float(y)) for x, y in shape]


def _draw_polygon(draw: ImageDraw.ImageDraw, corners: _Polygon, line_colour: tuple[int, ...], width: int) -> None:
    # The first side is drawn twice, so that the first corner is rounded like the others.
    draw.line([*corners, *corners[:2]], line_colour, width, "curve")


def _write_along(canvas: Image.Image, corners: _Polygon, text: str, font_file: str | None) -> None:
    """Write a text in black inside four corners that run clockwise from the top left, along their longer side."""
    start, end, far_corner, _ = corners
    if len(text) > 1 and math.dist(end, far_corner) > _COLUMN_ASPECT_RATIO * math.dist(start, end):
        start, end = end, far_corner
    length = math.dist(start, end)
    font = _font(font_file, max(_SMALL_SHAPE_FONT_SIZE, int(_shorter_side(corners) * _LABEL_SHARE_OF_SHAPE)))
    left, top, right, bottom = (int(side) for side in font.getbbox(text))
    if right <= left or bottom <= top:
        return

    ink = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(ink).text((-left, -top), text, 255, font)
    if ink.width > length:
        ink = ink.resize((max(int(length), 1), ink.height))
    degrees = -math.degrees(math.atan2(end[1] - start[1], end[0] - start[0]))
    if abs(degrees) > _LEVEL_WITHIN_DEGREES:
        ink = ink.rotate(degrees, Image.Resampling.BICUBIC, expand=True)
    x, y = np.rint(np.mean(corners, 0) - np.divide(ink.size, 2)).astype(int).tolist()
    canvas.paste(_BLACK, (x, y, x + ink.width, y + ink.height), ink)


def _largest_label_size(canvas: Image.Image) -> int:
    return max(_SMALL_IMAGE_FONT_SIZE, min(canvas.size) // _LABELS_PER_SIDE)


def _line_width(canvas: Image.Image) -> int:
    return max(2, _largest_label_size(canvas) // 8)


def _shorter_side(corners: _Polygon) -> float:
    return min(math.dist(corners[0], corners[1]), math.dist(corners[1], corners[2]))


def _label_font_size(corners: _Polygon, largest: int) -> int:
    """Return a size in proportion to the shape's shorter side, up to `largest`."""
    size = min(largest, _shorter_side(corners) * _LABEL_SHARE_OF_SHAPE)
    return int(max(_SMALL_SHAPE_FONT_SIZE, size))


def _label_position(corners: _Polygon, width: float, height: float, image_width: int) -> tuple[float, float]:
    """Return the top left of a label that stands on a shape's highest corner, moved where it would stick out."""
    corner_x, corner_y = min(corners, key=lambda corner: (corner[1], corner[0]))
    return max(min(corner_x, image_width - width), 0), max(corner_y - height, 0)
