"""From a picture to a model's input, and from the input's coordinates back to the picture's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ultra_infer.base.errors import InputError
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.tensor import Array
from ultra_infer.media import resampling
from ultra_infer.media.image import MAX_PIXELS, full_size
from ultra_infer.media.steps import CenterCrop, Layout, Normalize, Pad, Resize, Step

_LARGE = 2**24


@dataclass(frozen=True)
class Placement:
    """A point of the picture is at point * scale + offset in the input. Each pair is (across, down)."""

    picture: tuple[int, int]
    input: tuple[int, int]
    scale: Array
    offset: Array

    def to_picture(self, boxes: Array) -> Array:
        return np.asarray((boxes - np.tile(self.offset, 2)) / np.tile(self.scale, 2))


class Preprocessor:
    """Gives float32 pixels, without a batch axis."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._moves: list[Resize | CenterCrop | Pad] = []
        normalize, layout = None, None
        for index, step in enumerate(steps):
            moves = step.letterbox.parts() if step.letterbox else (step.resize, step.center_crop, step.pad)
            if (normalize and not step.layout) or (layout and not step.normalize):
                raise SettingError(("preprocess", index), "normalize and layout must be the last steps, once each")
            self._moves += [move for move in moves if move]
            normalize, layout = step.normalize or normalize, step.layout or layout
        self.layout, self.normalizes = layout or Layout(), normalize is not None
        normalize = normalize or Normalize(scale=1)
        mean, std = np.array(normalize.mean)[:, None, None], np.array(normalize.std)[:, None, None]
        self._gain, self._offset = (normalize.scale / std).astype(np.float32), (-mean / std).astype(np.float32)

    @property
    def size(self) -> tuple[int, int] | None:
        """The result's height and width, unless they depend on the picture."""
        sizes = {self._place(size).input for size in ((3000, 1000), (1000, 2000))}
        return sizes.pop()[::-1] if len(sizes) == 1 else None

    def needed(self, size: tuple[int, int]) -> float:
        """The share of a picture's width and height that the first step keeps."""
        first = self._moves[0] if self._moves else None
        if not isinstance(first, Resize):
            return 1.0
        return max(new / old for new, old in zip(first.size_for(*size), size, strict=True))

    def __call__(self, image: Image.Image) -> tuple[Array, Placement]:
        placement = self._place(size := full_size(image))
        kept, moves = None, list(self._moves)
        while moves:
            move = moves.pop(0)
            if isinstance(move, Resize):
                image = _resize(image, move.size_for(*size), move, moves[0] if moves else None)
            elif isinstance(move, CenterCrop):
                image = image.crop(move.box_in(*size))
            else:
                left, top, right, bottom = move.box_in(*size)
                fill = move.fill if isinstance(move.fill, tuple) else (move.fill or 0,) * 3
                (canvas := Image.new("RGB", (right - left, bottom - top), fill)).paste(image, (-left, -top))
                if move.fill is None and not moves:
                    kept = np.s_[:, max(-top, 0) : size[1] - top, max(-left, 0) : size[0] - left]
                image = canvas
            size = image.size
        pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels *= self._gain
        pixels[kept or ...] += self._offset
        pixels = pixels[::-1] if self.layout.channels == "bgr" else pixels
        return pixels.transpose(1, 2, 0) if self.layout.axes == "nhwc" else pixels, placement

    def _place(self, picture: tuple[int, int]) -> Placement:
        size, scale, offset = picture, np.ones(2), np.zeros(2)
        for move in self._moves:
            if isinstance(move, Resize):
                factor = np.divide(new := move.size_for(*size), size)
                size, scale, offset = new, scale * factor, offset * factor
            else:
                left, top, right, bottom = move.box_in(*size)
                size, offset = (right - left, bottom - top), offset - (left, top)
        if size[0] * size[1] > MAX_PIXELS:
            raise InputError(f"preprocessing {picture[0]} by {picture[1]} gives more than {MAX_PIXELS:,} pixels")
        return Placement(picture, size, scale, offset)


def _resize(image: Image.Image, size: tuple[int, int], resize: Resize, crop: object) -> Image.Image:
    (width, height), method = size, Image.Resampling[resize.interpolation.upper()]
    if width * height > _LARGE and isinstance(crop, CenterCrop) and crop.size[0] <= height and crop.size[1] <= width:
        # A thin strip would grow to gigabytes, so only the part that the crop keeps is scaled.
        left, top, right, bottom = crop.box_in(width, height)
        across, down = image.width / width, image.height / height
        box = (left * across, top * down, min(right * across, image.width), min(bottom * down, image.height))
        return image.resize((right - left, bottom - top), method, box)
    if width * height > MAX_PIXELS:
        raise InputError(f"resizing {image.width} by {image.height} gives more than {MAX_PIXELS:,} pixels")
    if resize.library == "opencv" and resize.interpolation in resampling.METHODS and size != image.size:
        return Image.fromarray(resampling.resample(np.asarray(image), width, height, resize.interpolation))
    return image.resize(size, method)
