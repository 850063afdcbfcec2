"""Writing results onto a copy of a picture."""

import colorsys
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ultra_infer.base.errors import InputError
from ultra_infer.ir.tensor import Array


def colour(index: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep neighbouring classes far apart in hue."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 1))


def caption(image: Image.Image, lines: Sequence[str], classes: Sequence[int] = ()) -> Image.Image:
    """The lines go in the top left corner, in type as large as fits, and in their classes' colours."""
    picture, lines = image.copy(), [" ".join(line.splitlines()) for line in lines]
    draw, size = ImageDraw.Draw(picture, "RGBA"), max(10, min(picture.size) // 22)
    width = max((ImageFont.load_default(size).getlength(line) for line in lines), default=0) + size
    size = max(8, int(size * min(1, picture.width / width)))
    font, margin, pitch = ImageFont.load_default(size), size // 3, size * 1.25
    right = max(map(font.getlength, lines), default=0) + 2 * margin
    draw.rectangle((0, 0, right, pitch * len(lines) + 2 * margin), fill=(0, 0, 0, 170))
    for row, line in enumerate(lines):
        draw.text((margin, margin + row * pitch), line, colour(classes[row]) if classes else "white", font)
    return picture


def outline(
    image: Image.Image,
    shapes: Sequence[Sequence[Sequence[float]]],
    texts: Sequence[str],
    classes: Sequence[int],
    font_file: str | None = None,
    inside: bool = False,
) -> Image.Image:
    """Each shape gets its text above it, or `inside` it. The first is drawn last, so that it is on top."""
    picture = image.copy()
    draw, largest = ImageDraw.Draw(picture, "RGBA"), max(11, min(picture.size) // 32)
    corners = [[(float(x), float(y)) for x, y in shape] for shape in shapes]
    for points, index in zip(corners[::-1], classes[::-1], strict=True):
        draw.line([*points, *points[:2]], colour(index), max(2, largest // 8), "curve")
    for points, text, index in zip(corners[::-1], texts[::-1], classes[::-1], strict=True):
        (left, top), (_, bottom), text = np.min(points, 0), np.max(points, 0), " ".join(text.splitlines())
        size = int(max(10, min(largest, min(math.dist(*points[:2]), math.dist(*points[1:3])) * 0.7)))
        font = ImageFont.truetype(font_file, size) if font_file else ImageFont.load_default(size)
        width, height = font.getlength(text) + 4, size * 1.2
        left, top = (
            max(min(left, picture.width - width), 0),
            (top + bottom - height) / 2 if inside else max(top - height, 0),
        )
        draw.rectangle((left, top, left + width, top + height), fill=(*colour(index), 220))
        draw.text((left + 2, top), text, "black", font)
    return picture


def tint(image: Image.Image, label_map: Array) -> Image.Image:
    if label_map.shape != image.size[::-1]:
        raise InputError(f"the map is {label_map.shape[1]} by {label_map.shape[0]}, and this picture is {image.size}")
    colours = np.array([*map(colour, range(label_map.max() + 1)), (0, 0, 0)], np.uint8)
    return Image.blend(image, Image.fromarray(colours[label_map]), 0.45)
