"""The ranges of shapes that a task states for its graphs' inputs, for engines that compile for ranges.

Such an engine treats a range as a limit, so a task must never feed a shape outside one. A task lets the first axis
vary only if it is a batch axis, whose rows an engine may run one at a time.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import DYNAMIC, TensorInfo
from ultra_infer.media.preprocess import Preprocessor


class Between(NamedTuple):
    """The sizes that an axis takes."""

    smallest: int
    usual: int
    largest: int


Axis: TypeAlias = int | Between | None
"""An axis has one size, or a range of them, or None where the task knows no bound."""


def input_ranges(inputs: Iterable[TensorInfo], axes_by_name: Mapping[str, Sequence[Axis]]) -> dict[str, ShapeRange]:
    """Return the range of each input whose axes are all bounded, by the task or else by a size in the model."""
    ranges = {}
    for info in inputs:
        axes = axes_by_name.get(info.name)
        if axes is None or (info.shape is not None and len(info.shape) != len(axes)):
            continue
        declared_shape = info.shape or [DYNAMIC] * len(axes)
        merged = [axis if size == DYNAMIC else size for axis, size in zip(axes, declared_shape, strict=True)]
        bounds = [_as_bounds(axis) for axis in merged if axis is not None]
        if len(bounds) == len(axes):
            ranges[info.name] = ShapeRange(
                min=tuple(axis.smallest for axis in bounds),
                opt=tuple(axis.usual for axis in bounds),
                max=tuple(axis.largest for axis in bounds),
            )
    return ranges


def axes_of(allowed: ShapeRange) -> list[Axis]:
    """Return the sizes that a range allows along each axis."""
    return [Between(*sizes) for sizes in zip(allowed.min, allowed.opt, allowed.max, strict=True)]


def image_axes(preprocessor: Preprocessor) -> list[Axis]:
    """Return the axes of one preprocessed picture, without a batch axis."""
    sizes = preprocessor.size_range
    height, width = (None, None) if sizes is None else axes_of(sizes)
    if preprocessor.layout.axes == "nhwc":
        return [height, width, preprocessor.layout.channel_count]
    return [preprocessor.layout.channel_count, height, width]


def _as_bounds(axis: int | Between) -> Between:
    return axis if isinstance(axis, Between) else Between(axis, axis, axis)
