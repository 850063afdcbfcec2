"""The built-in steps of a deployment's `preprocess`: their settings, and the sizes that they give.

`preprocess.py` applies them to pixels. A size is [height, width] in the settings, as users write it, and
(width, height) in the methods, as Pillow has it.
"""

import math
from typing import Annotated, Literal, Self, TypeAlias

import pydantic

from ultra_infer.base.settings import StrictModel

Side: TypeAlias = Annotated[int, pydantic.Field(ge=1, le=8192)]
Byte: TypeAlias = Annotated[int, pydantic.Field(ge=0, le=255)]
Interpolation: TypeAlias = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
Library: TypeAlias = Literal["pillow", "opencv"]
Box: TypeAlias = tuple[int, int, int, int]
"""The left, top, right and bottom of a step's result, in the pixels of the picture that the step was given."""


class Resize(StrictModel):
    """Scales the picture, either to `size` or by its `shorter_side`."""

    size: tuple[Side, Side] | None = None
    """The picture is stretched to this height and width, or with keep_ratio is scaled to fit inside them."""
    keep_ratio: bool = False
    shorter_side: Side | None = None
    """The picture is scaled so that its shorter side has this length. It keeps its proportions."""
    longer_side: Side | None = None
    """With shorter_side: a picture whose longer side would exceed this is scaled so that it has this length."""
    multiple_of: Side = 1
    """Each side is then stretched to the next multiple of this."""
    interpolation: Interpolation = "bilinear"
    library: Library = "pillow"
    """The library that the model was trained with. The two interpolate differently, and round sizes differently."""

    @pydantic.model_validator(mode="after")
    def _check_size_is_given_once(self) -> Self:
        by_size = self.size is not None and self.shorter_side is None and self.longer_side is None
        by_shorter_side = self.size is None and self.shorter_side is not None
        if not (by_size or by_shorter_side):
            raise ValueError("give either size, or shorter_side with an optional longer_side")
        return self

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height that a picture of this size is scaled to."""
        if self.size is None:
            new_width, new_height = self._size_by_shorter_side(width, height)
        elif self.keep_ratio:
            max_height, max_width = self.size
            scale = min(max_width / width, max_height / height)
            new_width = round(width * scale)
            new_height = round(height * scale)
        else:
            new_height, new_width = self.size
        return _round_up(max(new_width, 1), self.multiple_of), _round_up(max(new_height, 1), self.multiple_of)

    def _size_by_shorter_side(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height that `shorter_side` and `longer_side` give."""
        shorter, longer = sorted((width, height))
        exact_shorter: float = self.shorter_side or 1
        if self.longer_side and longer / shorter * exact_shorter > self.longer_side:
            exact_shorter = self.longer_side * shorter / longer

        new_shorter = round(exact_shorter)
        if new_shorter == shorter:
            new_longer = longer
        elif self.library == "pillow":
            new_longer = int(exact_shorter * longer / shorter)
        else:
            new_longer = round(exact_shorter * longer / shorter)
        return (new_shorter, new_longer) if width < height else (new_longer, new_shorter)


class CenterCrop(StrictModel):
    """Keeps the middle of the picture."""

    size: tuple[Side, Side]
    """The height and width to keep. A smaller picture is padded with black."""
    rounding: Literal["down", "to_even"] = "down"
    """How half of an odd margin is rounded: down, as transformers does, or to an even number, as torchvision does."""

    def box_in(self, width: int, height: int) -> Box:
        """Return the part that is kept of a picture of this size."""
        crop_height, crop_width = self.size
        to_whole = math.floor if self.rounding == "down" else round
        left = int(to_whole((width - crop_width) / 2))
        top = int(to_whole((height - crop_height) / 2))
        return left, top, left + crop_width, top + crop_height


class Pad(StrictModel):
    """Puts the picture on a larger canvas."""

    size: tuple[Side, Side] | None = None
    """The canvas's height and width. The default is the picture's own."""
    multiple_of: Side = 1
    """Each side of the canvas is rounded up to a multiple of this."""
    fill: Byte | tuple[Byte, Byte, Byte] | None = 0
    """The canvas's grey level or RGB colour. With null, it is zero after normalize."""
    center: bool = False
    """Whether the picture goes in the middle of the canvas, and not in its top left corner."""

    def box_in(self, width: int, height: int) -> Box:
        """Return the canvas around a picture of this size. It starts at negative coordinates if that is centred."""
        canvas_height, canvas_width = self.size or (height, width)
        canvas_width = _round_up(canvas_width, self.multiple_of)
        canvas_height = _round_up(canvas_height, self.multiple_of)
        if not self.center:
            return 0, 0, canvas_width, canvas_height

        left_margin = (canvas_width - width) // 2
        top_margin = (canvas_height - height) // 2
        return -left_margin, -top_margin, canvas_width - left_margin, canvas_height - top_margin


class Letterbox(StrictModel):
    """Fits the picture inside `size`, in the middle, as YOLO does."""

    size: tuple[Side, Side] = (640, 640)
    fill: Byte | tuple[Byte, Byte, Byte] = 114
    interpolation: Interpolation = "bilinear"
    library: Library = "opencv"

    def parts(self) -> tuple[Resize, Pad]:
        """Return the two steps that this one is short for."""
        resize = Resize(size=self.size, keep_ratio=True, interpolation=self.interpolation, library=self.library)
        return resize, Pad(size=self.size, fill=self.fill, center=True)


class Normalize(StrictModel):
    """Turns each pixel into (pixel * scale - mean) / std. The mean and std are in RGB order."""

    scale: float = 1 / 255
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[pydantic.PositiveFloat, pydantic.PositiveFloat, pydantic.PositiveFloat] = (1, 1, 1)


class Layout(StrictModel):
    """Sets the order of the axes and of the colour channels in the model's input."""

    axes: Literal["nchw", "nhwc"] = "nchw"
    channels: Literal["rgb", "bgr", "grey"] = "rgb"
    """With grey there is one channel, which gets the first `mean` and `std`."""

    @property
    def channel_count(self) -> int:
        return 1 if self.channels == "grey" else 3


class Step(StrictModel):
    """One item of `preprocess`. It has exactly one of these keys."""

    resize: Resize | None = None
    letterbox: Letterbox | None = None
    center_crop: CenterCrop | None = None
    pad: Pad | None = None
    normalize: Normalize | None = None
    layout: Layout | None = None

    @pydantic.model_validator(mode="after")
    def _check_only_one_is_set(self) -> Self:
        names = [name for name, settings in self if settings is not None]
        if len(names) != 1:
            raise ValueError(f"each item is one step with its settings: {', '.join(type(self).model_fields)}")
        return self


def _round_up(side: int, multiple: int) -> int:
    return math.ceil(side / multiple) * multiple
