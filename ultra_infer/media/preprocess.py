"""From a picture to a model's input, and from the input's coordinates back to the picture's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
from PIL import Image

from ultra_infer.base.errors import InputError
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array
from ultra_infer.media import resampling
from ultra_infer.media.custom_steps import CustomStep, ImageFunction
from ultra_infer.media.documents import MAX_PIXELS
from ultra_infer.media.image import full_size
from ultra_infer.media.size_bounds import SizeBounds
from ultra_infer.media.steps import CenterCrop, Layout, Normalize, Pad, Resize, Step

Size: TypeAlias = tuple[int, int]
"""A width and a height."""
Transform: TypeAlias = Resize | CenterCrop | Pad | ImageFunction

_LARGE_RESIZE_PIXELS = 2**24
_PROBE_SIZES = ((3000, 1000), (1000, 2000))
"""If the steps bring both of these to one size, they bring every picture to it."""
_USUAL_PICTURE = (640, 480)


@dataclass(frozen=True)
class Placement:
    """Where a picture lies in the model's input: its point p is at p * scale + offset. Each pair is (x, y)."""

    picture: Size
    input: Size
    scale: Array
    offset: Array

    @classmethod
    def unchanged(cls, size: Size) -> Self:
        return cls(size, size, np.ones(2), np.zeros(2))

    def to_picture(self, boxes: Array) -> Array:
        """Convert boxes of (x1, y1, x2, y2) from the input's coordinates to the picture's."""
        return np.asarray((boxes - np.tile(self.offset, 2)) / np.tile(self.scale, 2))

    def points_to_picture(self, points: Array) -> Array:
        """Convert points, whose last axis is (x, y), from the input's coordinates to the picture's."""
        return np.asarray((points - self.offset) / self.scale)

    def stretched_to(self, size: Size) -> Self:
        factor = np.divide(size, self.input)
        return replace(self, input=size, scale=self.scale * factor, offset=self.offset * factor)

    def after(self, transform: Resize | CenterCrop | Pad) -> Self:
        """Return the placement once a built-in transform has been applied."""
        if isinstance(transform, Resize):
            return self.stretched_to(transform.size_for(*self.input))
        left, top, right, bottom = transform.box_in(*self.input)
        return replace(self, input=(right - left, bottom - top), offset=self.offset - (left, top))


class Preprocessor:
    """Applies a deployment's `preprocess` steps. Calling it gives float32 pixels without a batch axis."""

    def __init__(self, steps: Sequence[Step | CustomStep]) -> None:
        self._transforms: list[Transform] = []
        normalize: Normalize | None = None
        layout: Layout | None = None
        for index, step in enumerate(steps):
            key = ("preprocess", index)
            if isinstance(step, Step) and step.normalize and not normalize:
                normalize = step.normalize
            elif isinstance(step, Step) and step.layout and not layout:
                layout = step.layout
            elif normalize or layout:
                raise SettingError(key, "normalize and layout must be the last steps, once each")
            elif isinstance(step, CustomStep):
                self._transforms.append(ImageFunction(step, key))
            else:
                self._transforms += _transforms_of(step)

        self.layout = layout or Layout()
        self.normalizes = normalize is not None
        self.makes_tensor = normalize is not None or layout is not None
        """Whether it has steps that only `__call__` applies, and `transform` does not."""

        normalize = normalize or Normalize(scale=1)
        mean = np.array(normalize.mean)[: self.layout.channel_count, None, None]
        std = np.array(normalize.std)[: self.layout.channel_count, None, None]
        self._gain = (normalize.scale / std).astype(np.float32)
        self._offset = (-mean / std).astype(np.float32)

    @property
    def size(self) -> tuple[int, int] | None:
        """The result's height and width, or None if they depend on the picture."""
        sizes = {self._size_after(probe) for probe in _PROBE_SIZES}
        if len(sizes) > 1:
            return None
        width, height = sizes.pop()
        return height, width

    @property
    def size_range(self) -> ShapeRange | None:
        """The range of the result's height and width over all pictures, or None if it has no upper bound."""
        bounds = SizeBounds()
        for transform in self._transforms:
            bounds = SizeBounds() if isinstance(transform, ImageFunction) else bounds.after(transform)
        if bounds.largest is None:
            return None
        usual = self._size_after(_USUAL_PICTURE)
        return ShapeRange(bounds.smallest[::-1], usual[::-1], bounds.largest[::-1])

    def needed(self, size: Size) -> float:
        """Return the share of a picture's width and height that the first step keeps."""
        first = self._transforms[0] if self._transforms else None
        if not isinstance(first, Resize):
            return 1.0
        return max(new / old for new, old in zip(first.size_for(*size), size, strict=True))

    def transform(self, image: Image.Image) -> Image.Image:
        """Apply the steps that come before `normalize` and `layout`."""
        return self._apply_transforms(image)[0]

    def __call__(self, image: Image.Image) -> tuple[Array, Placement]:
        image, placement, size_before_last = self._apply_transforms(image)

        if self.layout.channels == "grey":
            image = image.convert("L")
        pixels = np.stack([np.asarray(channel) for channel in image.split()], dtype=np.float32)
        pixels *= self._gain
        if self._offset.any():
            rows, columns = self._region_to_normalize(size_before_last)
            pixels[:, rows, columns] += self._offset

        if self.layout.channels == "bgr":
            pixels = pixels[::-1]
        if self.layout.axes == "nhwc":
            pixels = pixels.transpose(1, 2, 0)
        return pixels, placement

    def _apply_transforms(self, image: Image.Image) -> tuple[Image.Image, Placement, Size]:
        """Return the transformed image, its placement, and the size that it had before the last transform."""
        # A JPEG may have been decoded at a smaller size. Sizes are worked out from its full one.
        placement = Placement.unchanged(full_size(image))
        size = placement.input
        for index, transform in enumerate(self._transforms):
            size = image.size if index else placement.input
            if isinstance(transform, ImageFunction):
                before = image.size
                image = transform(image)
                if image.size != before:
                    placement = placement.stretched_to(image.size)
                continue

            placement = placement.after(transform)
            if isinstance(transform, Resize):
                following = self._transforms[index + 1] if index + 1 < len(self._transforms) else None
                image = _resize(image, transform.size_for(*size), transform, following)
                continue
            _check_pixels(placement)
            image = image.crop(transform.box_in(*size)) if isinstance(transform, CenterCrop) else _pad(image, transform)
        _check_pixels(placement)
        return image, placement, size

    def _region_to_normalize(self, size_before_last: Size) -> tuple[slice, slice]:
        """Return the rows and columns that get the mean. A last `pad` with `fill: null` stays zero."""
        last = self._transforms[-1] if self._transforms else None
        if not (isinstance(last, Pad) and last.fill is None):
            return slice(None), slice(None)
        width, height = size_before_last
        left, top, _, _ = last.box_in(width, height)
        return slice(max(-top, 0), height - top), slice(max(-left, 0), width - left)

    def _size_after(self, probe: Size) -> Size:
        placement = Placement.unchanged(probe)
        for transform in self._transforms:
            # A custom step may give any size, so only the steps after it can settle one.
            if isinstance(transform, ImageFunction):
                placement = Placement.unchanged(probe)
                continue
            placement = placement.after(transform)
        return placement.input


def _transforms_of(step: Step) -> list[Transform]:
    if step.letterbox:
        return list(step.letterbox.parts())
    return [transform for transform in (step.resize, step.center_crop, step.pad) if transform]


def _check_pixels(placement: Placement) -> None:
    if placement.input[0] * placement.input[1] > MAX_PIXELS:
        width, height = placement.picture
        raise InputError(f"preprocessing {width} by {height} gives more than {MAX_PIXELS:,} pixels")


def _pad(image: Image.Image, pad: Pad) -> Image.Image:
    left, top, right, bottom = pad.box_in(*image.size)
    colour = pad.fill if isinstance(pad.fill, tuple) else (pad.fill or 0,) * 3
    canvas = Image.new("RGB", (right - left, bottom - top), colour)
    canvas.paste(image, (-left, -top))
    return canvas


def _resize(image: Image.Image, size: Size, resize: Resize, following: Transform | None) -> Image.Image:
    width, height = size
    method = Image.Resampling[resize.interpolation.upper()]

    if width * height > _LARGE_RESIZE_PIXELS and isinstance(following, CenterCrop):
        crop_height, crop_width = following.size
        if crop_height <= height and crop_width <= width:
            return _resize_only_the_crop(image, size, method, following)

    if width * height > MAX_PIXELS:
        raise InputError(f"resizing {image.width} by {image.height} gives more than {MAX_PIXELS:,} pixels")
    if resize.library == "opencv" and resize.interpolation == "bilinear" and size != image.size:
        return resampling.resize_bilinear(image, width, height)
    if resize.library == "opencv" and resize.interpolation in resampling.METHODS and size != image.size:
        return Image.fromarray(resampling.resample(np.asarray(image), width, height, resize.interpolation))
    return image.resize(size, method)


def _resize_only_the_crop(image: Image.Image, size: Size, method: Image.Resampling, crop: CenterCrop) -> Image.Image:
    """Scale just the part that the next step keeps. The whole of a thin strip would grow to gigabytes."""
    left, top, right, bottom = crop.box_in(*size)
    x_scale = image.width / size[0]
    y_scale = image.height / size[1]
    box = (left * x_scale, top * y_scale, min(right * x_scale, image.width), min(bottom * y_scale, image.height))
    return image.resize((right - left, bottom - top), method, box)
