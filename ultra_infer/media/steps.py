"""The items of `preprocess`. Sizes are [height, width] in the settings, and (width, height) in the methods."""

import math
from typing import Annotated, Literal, Self, TypeAlias

import pydantic

from ultra_infer.base.settings import StrictModel

Side: TypeAlias = Annotated[int, pydantic.Field(ge=1, le=8192)]
Byte: TypeAlias = Annotated[int, pydantic.Field(ge=0, le=255)]
Interpolation: TypeAlias = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
Library: TypeAlias = Literal["pillow", "opencv"]
Box: TypeAlias = tuple[int, int, int, int]


class Resize(StrictModel):
    size: tuple[Side, Side] | None = None
    """Stretches to exactly this, or with keep_ratio fits inside it."""
    keep_ratio: bool = False
    shorter_side: Side | None = None
    """Scales the shorter side to this, and keeps the proportions."""
    longer_side: Side | None = None
    """The most that shorter_side may make of the longer side."""
    multiple_of: Side = 1
    """Each side is then stretched to a multiple of this."""
    interpolation: Interpolation = "bilinear"
    library: Library = "pillow"
    """Whose pixels, and whose rounding of sizes, the model was trained with."""

    @pydantic.model_validator(mode="after")
    def _one_size(self) -> Self:
        if (self.size is None) == (self.shorter_side is None) or (self.size and self.longer_side):
            raise ValueError("give either size, or shorter_side with an optional longer_side")
        return self

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        if self.size and not self.keep_ratio:
            sides: tuple[float, ...] = self.size[::-1]
        elif self.size:
            scale = min(self.size[1] / width, self.size[0] / height)
            sides = round(width * scale), round(height * scale)
        else:
            short, long, side = min(width, height), max(width, height), self.shorter_side or 1
            exact = self.longer_side * short / long if long / short * side > (self.longer_side or math.inf) else side  # type: ignore[operator]
            grown = long if round(exact) == short else exact * long / short
            sides = (round(exact), int(grown) if self.library == "pillow" else round(grown))[
                :: 1 if width < height else -1
            ]
        across, down = (_round_up(max(side, 1), self.multiple_of) for side in sides)
        return across, down


class CenterCrop(StrictModel):
    size: tuple[Side, Side]
    """A smaller picture is padded with black."""

    def box_in(self, width: int, height: int) -> Box:
        left, top = (width - self.size[1]) // 2, (height - self.size[0]) // 2
        return left, top, left + self.size[1], top + self.size[0]


class Pad(StrictModel):
    size: tuple[Side, Side] | None = None
    multiple_of: Side = 1
    fill: Byte | tuple[Byte, Byte, Byte] | None = 0
    """A grey or a colour. null gives zeros after normalize."""
    center: bool = False
    """Else the picture stays in the top left corner."""

    def box_in(self, width: int, height: int) -> Box:
        down, across = (_round_up(side, self.multiple_of) for side in self.size or (height, width))
        left, top = ((across - width) // 2, (down - height) // 2) if self.center else (0, 0)
        return -left, -top, across - left, down - top


class Letterbox(StrictModel):
    """Fits the picture inside `size`, in the middle, as YOLO does."""

    size: tuple[Side, Side] = (640, 640)
    fill: Byte | tuple[Byte, Byte, Byte] = 114
    interpolation: Interpolation = "bilinear"
    library: Library = "opencv"

    def parts(self) -> tuple[Resize, Pad]:
        resize = Resize(size=self.size, keep_ratio=True, interpolation=self.interpolation, library=self.library)
        return resize, Pad(size=self.size, fill=self.fill, center=True)


class Normalize(StrictModel):
    """(pixel * scale - mean) / std, with mean and std in RGB order."""

    scale: float = 1 / 255
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[pydantic.PositiveFloat, pydantic.PositiveFloat, pydantic.PositiveFloat] = (1, 1, 1)


class Layout(StrictModel):
    axes: Literal["nchw", "nhwc"] = "nchw"
    channels: Literal["rgb", "bgr"] = "rgb"


class Step(StrictModel):
    """One item of `preprocess`."""

    resize: Resize | None = None
    letterbox: Letterbox | None = None
    center_crop: CenterCrop | None = None
    pad: Pad | None = None
    normalize: Normalize | None = None
    layout: Layout | None = None

    @pydantic.model_validator(mode="after")
    def _one_step(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"each item is one step with its settings: {', '.join(type(self).model_fields)}")
        return self


def _round_up(side: float, multiple: int) -> int:
    return math.ceil(side / multiple) * multiple
