"""The range of shapes that an input may take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from ultra_infer.base.errors import ConfigError


@dataclass(frozen=True)
class ShapeRange:
    """The smallest, the usual and the largest shape of one input."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    def __post_init__(self) -> None:
        for name in ("min", "opt", "max"):
            shape = getattr(self, name)
            if not isinstance(shape, Sequence) or not all(_is_size(dim) for dim in shape):
                raise ConfigError(f"a shape is a list of sizes such as [1, 3, 224, 224], got {shape!r}")
            object.__setattr__(self, name, tuple(int(dim) for dim in shape))
        if self.opt not in self:
            raise ConfigError(
                f"min, opt and max must have one rank and not decrease, got "
                f"{list(self.min)}, {list(self.opt)} and {list(self.max)}"
            )

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Reads one fixed shape, [min, opt, max], or a mapping of min, max and optionally opt."""
        if isinstance(value, cls):
            return value
        if isinstance(value, Mapping) and {"min", "max"} <= set(value) <= {"min", "opt", "max"}:
            return cls(value["min"], value.get("opt", value["min"]), value["max"])
        if isinstance(value, list | tuple):
            three = len(value) == 3 and all(isinstance(shape, list | tuple) for shape in value)
            return cls(*value) if three else cls(tuple(value), tuple(value), tuple(value))
        raise ConfigError(f"expected a shape, or shapes under the keys min, opt and max; got {value!r}")

    def __contains__(self, shape: Sequence[int]) -> bool:
        return len(self.min) == len(shape) == len(self.max) and all(
            low <= dim <= high for low, dim, high in zip(self.min, shape, self.max, strict=True)
        )

    def __str__(self) -> str:
        return f"{list(self.min)} to {list(self.max)}"


def _is_size(dim: object) -> bool:
    return isinstance(dim, Integral) and not isinstance(dim, bool) and int(dim) >= 0
