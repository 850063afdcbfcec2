"""Instance masks: how they are held, made from a model's prototypes, and written as run lengths."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

import numpy as np

from ultra_infer.ir.tensor import Array
from ultra_infer.media.preprocess import Placement
from ultra_infer.media.resampling import resize_axis

_Taps: TypeAlias = tuple[Array, Array]
"""The indexes and the weights that `resize_axis` takes."""


@dataclass(frozen=True, eq=False)
class MaskPatch:
    """The part of a mask that lies within its object's box."""

    left: int
    top: int
    pixels: Array
    """Booleans of [rows, columns]."""


class Masks(Sequence[Array]):
    """A mask for each object. `masks[i]` is booleans of the picture's [height, width], and `np.asarray` stacks them.

    Only each object's own box is stored, so that a hundred masks on a large photo take little memory.
    """

    def __init__(self, patches: Iterable[MaskPatch], picture_size: tuple[int, int]) -> None:
        self.patches = list(patches)
        self._width, self._height = picture_size

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self), self._height, self._width

    def __len__(self) -> int:
        return len(self.patches)

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> "Masks": ...
    def __getitem__(self, index: int | slice) -> "Array | Masks":
        if isinstance(index, slice):
            return Masks(self.patches[index], (self._width, self._height))
        mask = np.zeros((self._height, self._width), bool)
        _paste(self.patches[index], mask)
        return mask

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        stack = np.zeros(self.shape, dtype or bool)
        for patch, mask in zip(self.patches, stack, strict=True):
            _paste(patch, mask)
        return stack

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Masks) and self.run_lengths() == other.run_lengths()

    def __repr__(self) -> str:
        return f"<{len(self)} masks of {self._width} by {self._height}>"

    def run_lengths(self) -> list[dict[str, Any]]:
        """Return each mask in COCO's compressed run-length form, which `pycocotools.mask.decode` reads."""
        size = [self._height, self._width]
        return [{"size": [*size], "counts": _compress(_runs_of(patch, *size))} for patch in self.patches]


def _paste(patch: MaskPatch, mask: Array) -> None:
    rows, columns = patch.pixels.shape
    mask[patch.top : patch.top + rows, patch.left : patch.left + columns] = patch.pixels


def patch_from_prototypes(coefficients: Array, prototypes: Array, box: Array, placement: Placement) -> MaskPatch:
    """Return an object's mask within its box, which is in the picture's pixels.

    As in YOLACT (Bolya et al., 2019), the mask is where a weighted sum of the prototypes is positive. That sum is
    interpolated to the picture's own pixels, so a large photo gets smooth edges.
    """
    left, top, right, bottom = (math.ceil(side) for side in box.tolist())
    if right <= left or bottom <= top:
        return MaskPatch(left, top, np.zeros((0, 0), bool))
    _, grid_height, grid_width = prototypes.shape
    fineness = _fineness(placement, grid_width)
    columns, column_steps = _steps_to_pixels(np.arange(left, right), placement, 0, grid_width, fineness)
    rows, row_steps = _steps_to_pixels(np.arange(top, bottom), placement, 1, grid_height, fineness)

    # A matrix product would wake BLAS's threads, which then spin on the engine's cores.
    logits = np.einsum("p,pyx->yx", coefficients, prototypes[:, rows, columns])
    for column_taps, row_taps in zip(column_steps, row_steps, strict=True):
        logits = resize_axis(resize_axis(logits, 1, *column_taps), 0, *row_taps)
    return MaskPatch(left, top, logits > 0)


def _fineness(placement: Placement, grid_width: int) -> int:
    """Return into how many parts a prototype's cell is cut along each side, so that none is partly padding."""
    cell_side = max(placement.input[0] // grid_width, 1)
    edges = np.rint([*placement.offset, *(placement.scale * placement.picture)]).astype(int)
    return cell_side // math.gcd(cell_side, *edges.tolist())


def _steps_to_pixels(
    pixels: Array, placement: Placement, axis: int, cells: int, fineness: int
) -> tuple[slice, list[_Taps]]:
    """Return the prototypes' cells that some pixels of an axis fall on, and the interpolations that lead from those.

    The first leads to the parts of the cells. The second leaves out the parts that are padding, as Ultralytics does.
    """
    parts = cells * fineness
    parts_per_pixel = placement.scale[axis] * parts / placement.input[axis]
    first_part = placement.offset[axis] * parts / placement.input[axis]
    last_part = first_part + placement.picture[axis] * parts_per_pixel - 1
    centres = first_part + (pixels + 0.5) * parts_per_pixel - 0.5
    window, to_pixels = _linear_taps(centres.clip(first_part, max(last_part, first_part)), parts)
    if fineness == 1:
        return window, [to_pixels]
    cell_window, to_parts = _linear_taps((np.arange(window.start, window.stop) + 0.5) / fineness - 0.5, cells)
    return cell_window, [to_parts, to_pixels]


def _linear_taps(centres: Array, length: int) -> tuple[slice, _Taps]:
    """Return the stretch of an axis that rising positions lie in, and each one's two neighbours in it with weights."""
    centres = centres.clip(0, length - 1)
    before = centres.astype(np.intp)
    after = np.minimum(before + 1, length - 1)
    share_of_after = (centres - before).astype(np.float32)
    taps = np.stack([before, after]) - before[0], np.stack([1 - share_of_after, share_of_after])
    return slice(before[0], after[-1] + 1), taps


def _runs_of(patch: MaskPatch, height: int, width: int) -> list[int]:
    """Return the lengths of the runs of background and of mask in turn, down each column from the left."""
    by_column = np.pad(patch.pixels.T, ((0, 0), (1, 1)))
    columns, rows = np.nonzero(by_column[:, 1:] != by_column[:, :-1])
    changes, counts = np.unique((columns + patch.left) * height + rows + patch.top, return_counts=True)
    # A run that goes on from the bottom of one column to the top of the next seems to end and start there.
    changes = changes[(counts == 1) & (changes < height * width)]
    runs: list[int] = np.diff(changes, prepend=0, append=height * width).tolist()
    return runs


# COCO writes a number as characters of five bits each, from the lowest, in two's complement.
_BITS = 5
_DIGIT_MASK = 0b011111
_SIGN_BIT = 0b010000
_MORE_BIT = 0b100000
_FIRST_CHARACTER = ord("0")
_RUNS_STORED_WHOLE = 3
"""Each later run is stored as its difference from the last one of its kind."""


def _compress(runs: Sequence[int]) -> str:
    characters = bytearray()
    for index, run in enumerate(runs):
        value = run if index < _RUNS_STORED_WHOLE else run - runs[index - 2]
        while not -_SIGN_BIT <= value < _SIGN_BIT:
            characters.append(_FIRST_CHARACTER + (value & _DIGIT_MASK | _MORE_BIT))
            value >>= _BITS
        characters.append(_FIRST_CHARACTER + (value & _DIGIT_MASK))
    return characters.decode()


def decode_run_lengths(encoded: Mapping[str, Any]) -> Array:
    """Return the mask that one of `Masks.run_lengths` stands for."""
    runs: list[int] = []
    value = shift = 0
    for character in encoded["counts"].encode():
        bits = character - _FIRST_CHARACTER
        value |= (bits & _DIGIT_MASK) << shift
        shift += _BITS
        if bits & _MORE_BIT:
            continue
        if bits & _SIGN_BIT:
            value -= 1 << shift
        runs.append(value if len(runs) < _RUNS_STORED_WHOLE else value + runs[-2])
        value = shift = 0

    height, width = encoded["size"]
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T
