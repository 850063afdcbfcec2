"""The range of shapes that an input may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from ultra_infer.base.errors import ConfigError

_FIELDS = ("min", "opt", "max")


@dataclass(frozen=True)
class ShapeRange:
    """The smallest, the usual and the largest shape of one input.

    `opt` is the usual shape, which an engine optimises for. `shape in shape_range` tests whether a shape is allowed.
    """

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    def __post_init__(self) -> None:
        for field in _FIELDS:
            # The class is frozen, so plain assignment would raise.
            object.__setattr__(self, field, _parse_shape(getattr(self, field)))
        if self.opt not in self:
            raise ConfigError(
                f"min, opt and max must have one rank and not decrease, got "
                f"{list(self.min)}, {list(self.opt)} and {list(self.max)}"
            )

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Return the range that a user's setting describes.

        The setting may be a `ShapeRange`, one fixed shape, the three shapes `[min, opt, max]`, or a mapping with
        those keys. In a mapping, `opt` defaults to `min`.
        """
        if isinstance(value, cls):
            return value
        if isinstance(value, Mapping) and set(value) in ({"min", "max"}, {"min", "opt", "max"}):
            return cls(value["min"], value.get("opt", value["min"]), value["max"])
        if not isinstance(value, list | tuple):
            raise ConfigError(f"expected a shape, or shapes under the keys min, opt and max; got {value!r}")
        is_three_shapes = len(value) == len(_FIELDS) and all(isinstance(item, list | tuple) for item in value)
        if is_three_shapes:
            return cls(*value)
        fixed_shape = tuple(value)
        return cls(fixed_shape, fixed_shape, fixed_shape)

    def __contains__(self, shape: Sequence[int]) -> bool:
        if len(shape) != len(self.min) or len(shape) != len(self.max):
            return False
        return all(low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True))

    def __str__(self) -> str:
        return f"{list(self.min)} to {list(self.max)}"


def _parse_shape(shape: object) -> tuple[int, ...]:
    if not isinstance(shape, Sequence) or not all(_is_size(size) for size in shape):
        raise ConfigError(f"a shape is a list of sizes such as [1, 3, 224, 224], got {shape!r}")
    return tuple(int(size) for size in shape)


def _is_size(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
