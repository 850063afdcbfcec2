"""Cutting a large picture into tiles that overlap."""

import itertools
import math
from dataclasses import dataclass

from ultra_infer.base.errors import InputError
from ultra_infer.media.steps import Box

MAX_TILES = 1024


@dataclass(frozen=True)
class TileBox:
    """A part of a picture. Each box is (left, top, right, bottom), in the picture's pixels."""

    box: Box
    core: Box
    """The part of the box that is nearer to this tile's middle than to any other's. The cores cover the picture."""


def cut_into_tiles(size: tuple[int, int], side: int, overlap: int) -> list[TileBox]:
    """Return evenly spaced tiles for a picture of (width, height), row by row. Neighbours share `overlap` or more."""
    columns, rows = (_spans(length, side, overlap) for length in size)
    if len(columns) * len(rows) > MAX_TILES:
        count = f"{len(columns) * len(rows):,} tiles of {side}"
        raise InputError(f"a picture of {size[0]} by {size[1]} has {count}, and the limit is {MAX_TILES:,}")
    return [
        TileBox((left, top, right, bottom), (core_left, core_top, core_right, core_bottom))
        for top, bottom, core_top, core_bottom in rows
        for left, right, core_left, core_right in columns
    ]


def _spans(length: int, side: int, overlap: int) -> list[tuple[int, int, int, int]]:
    """Return the start and the end of each tile along one axis, and those of its core."""
    if length <= side:
        return [(0, length, 0, length)]
    steps = math.ceil((length - side) / (side - overlap))
    starts = [step * (length - side) // steps for step in range(steps + 1)]
    borders = [0, *((start + side + following) // 2 for start, following in itertools.pairwise(starts)), length]
    return [(start, start + side, *core) for start, core in zip(starts, itertools.pairwise(borders), strict=True)]
