"""The steps from a picture to a model's input. Sizes are [height, width]."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeAlias

import numpy as np
import pydantic
from PIL import Image

from ultra_infer.core.errors import InputError
from ultra_infer.core.settings import SettingError, StrictModel
from ultra_infer.core.tensor import Array
from ultra_infer.vision.image import MAX_PIXELS

Side: TypeAlias = Annotated[int, pydantic.Field(ge=1, le=8192)]
Interpolation: TypeAlias = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]

_LARGE = 2**24


class Resize(StrictModel):
    size: tuple[Side, Side] | None = None
    """Stretches to exactly this."""
    shorter_side: Side | None = None
    """Scales the shorter side to this, and keeps the proportions."""
    interpolation: Interpolation = "bilinear"

    @pydantic.model_validator(mode="after")
    def _one_size(self) -> Self:
        if (self.size is None) == (self.shorter_side is None):
            raise ValueError("give either size or shorter_side")
        return self

    def size_for(self, image: Image.Image) -> tuple[int, int]:
        """As width and height."""
        if self.size:
            return self.size[1], self.size[0]
        short, side = min(image.size), self.shorter_side or 1
        return side * image.width // short, side * image.height // short


class CenterCrop(StrictModel):
    size: tuple[Side, Side]
    """A smaller picture is padded with black."""

    def box_in(self, width: int, height: int) -> tuple[int, int, int, int]:
        left, top = (width - self.size[1]) // 2, (height - self.size[0]) // 2
        return left, top, left + self.size[1], top + self.size[0]


class Normalize(StrictModel):
    """(pixel * scale - mean) / std, with mean and std in RGB order."""

    scale: float = 1 / 255
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[pydantic.PositiveFloat, pydantic.PositiveFloat, pydantic.PositiveFloat] = (1, 1, 1)


class Step(StrictModel):
    """One item of `preprocess`."""

    resize: Resize | None = None
    center_crop: CenterCrop | None = None
    normalize: Normalize | None = None

    @pydantic.model_validator(mode="after")
    def _one_step(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"each item is one step with its settings: {', '.join(type(self).model_fields)}")
        return self


class Preprocessor:
    """Turns a picture into float32 [channel, height, width]."""

    def __init__(self, steps: Sequence[Step]) -> None:
        for index, step in enumerate(steps[:-1]):
            if step.normalize:
                raise SettingError(("preprocess", index), "normalize must be the last step")
        self._steps = list(steps)
        normalize = (steps and steps[-1].normalize) or Normalize(scale=1)
        mean, std = np.array(normalize.mean)[:, None, None], np.array(normalize.std)[:, None, None]
        self._gain, self._offset = (
            (normalize.scale / std).astype(np.float32),
            (-mean / std).astype(np.float32),
        )

    @property
    def size(self) -> tuple[int, int] | None:
        """The result's height and width, unless they depend on the picture."""
        sized = [step.resize or step.center_crop for step in self._steps if not step.normalize]
        return sized[-1].size if sized and sized[-1] else None

    def __call__(self, image: Image.Image) -> Array:
        for step, following in zip(self._steps, [*self._steps[1:], None], strict=False):
            if step.resize:
                image = _resize(image, step.resize, following.center_crop if following else None)
            elif step.center_crop:
                image = image.crop(step.center_crop.box_in(*image.size))
        pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels *= self._gain
        pixels += self._offset
        return pixels


def _resize(image: Image.Image, resize: Resize, crop: CenterCrop | None) -> Image.Image:
    (width, height), resample = resize.size_for(image), Image.Resampling[resize.interpolation.upper()]
    if width * height <= _LARGE or crop is None or crop.size[0] > height or crop.size[1] > width:
        if width * height > MAX_PIXELS:
            raise InputError(f"resizing {image.width} by {image.height} gives more than {MAX_PIXELS:,} pixels")
        return image.resize((width, height), resample)
    # A thin strip would grow to gigabytes, so only the part that the crop keeps is scaled.
    left, top, right, bottom = crop.box_in(width, height)
    across, down = image.width / width, image.height / height
    box = (left * across, top * down, min(right * across, image.width), min(bottom * down, image.height))
    return image.resize((right - left, bottom - top), resample, box)
