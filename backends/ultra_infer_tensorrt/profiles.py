"""The range of shapes that an engine is built for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import ultra_infer as ui

Sizes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Range:
    """Like `ShapeRange`, but a shape tensor's values may be negative."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    def holds(self, sizes: Sequence[int]) -> bool:
        return all(low <= size <= high for low, size, high in zip(self.min, sizes, self.max, strict=True))


@dataclass(frozen=True)
class Profile:
    shapes: Mapping[str, Range] = field(default_factory=dict)
    """Of the inputs that have a dynamic dimension."""
    values: Mapping[str, Range] = field(default_factory=dict)
    """Of the inputs whose values are sizes."""

    def miss(self, shapes: Sizes, values: Sizes) -> str | None:
        """Words for the first input that lies outside."""
        for what, ranges, given in (("shape", self.shapes, shapes), ("values", self.values, values)):
            for name, allowed in ranges.items():
                if name in given and not allowed.holds(given[name]):
                    span = f"{list(allowed.min)} to {list(allowed.max)}"
                    return (
                        f"the input {name!r} has the {what} {list(given[name])}, outside the engine's range of {span}"
                    )
        return None

    @classmethod
    def from_json(cls, found: Mapping[str, Any]) -> Self:
        def ranges(part: str) -> dict[str, Range]:
            return {name: Range(*(tuple(r[end]) for end in ("min", "opt", "max"))) for name, r in found[part].items()}

        return cls(ranges("shapes"), ranges("values"))


def wider(
    old: Profile, fixed: Profile, inputs: Sequence[ui.TensorInfo], shapes: Sizes, values: Sizes, batch: int
) -> Iterator[Profile]:
    """Profiles that hold the new inputs, the roomiest first: a model may tie sizes so that it refuses a roomy one.

    Room goes to the next power of two, so that a size that keeps growing causes few builds.
    """
    batched = {info.name for info in inputs if info.shape and info.shape[0] == -1}
    seen = []
    for before, roomy in ((old, True), (old, False), (Profile(), False)):
        profile = Profile(
            {
                name: _stretch(before.shapes.get(name), shape, roomy, batch if roomy and name in batched else 0)
                for name, shape in shapes.items()
            }
            | dict(fixed.shapes),
            {name: _stretch(before.values.get(name), value, roomy, 0) for name, value in values.items()},
        )
        if profile not in seen:
            seen.append(profile)
            yield profile


def _stretch(old: Range | None, sizes: tuple[int, ...], roomy: bool, batch: int) -> Range:
    lows, highs = (list(old.min), list(old.max)) if old else (list(sizes), list(sizes))
    for axis, size in enumerate(sizes):
        if size < lows[axis]:
            lows[axis] = 1 << size.bit_length() - 1 if roomy and size > 0 else size
        if size > highs[axis]:
            highs[axis] = 1 << (size - 1).bit_length() if roomy and size > 0 else size
    if batch:
        lows[0], highs[0] = min(lows[0], 1), max(highs[0], batch)
    return Range(tuple(lows), sizes, tuple(highs))
