"""From a segmenter's output to maps of the picture's own size.

The output is a grid of cells that covers the model's input, often at a lower resolution. Preprocessing may have
scaled, padded or cropped the picture, so each of the picture's pixels is first located on that grid.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ultra_infer.ir.tensor import Array
from ultra_infer.media.preprocess import Placement
from ultra_infer.media.resampling import resize_axis

NO_LABEL = -1
"""The label of a pixel that the model did not see."""

_VALUES_AT_ONCE = 2**20
"""Scores are resized in strips of about this many values. Every class at every pixel of a photo takes gigabytes."""


@dataclass(frozen=True)
class PixelCentres:
    """Where the centres of a picture's columns, or of its rows, lie along that axis of the output."""

    positions: Array
    """One position for each column or row. Cell n reaches from n to n + 1."""
    cells: int
    """How many cells the output has along this axis."""

    @classmethod
    def along(cls, axis: int, placement: Placement, cells: int) -> Self:
        """Locate the columns, for axis 0, or the rows, for axis 1."""
        in_picture = np.arange(placement.picture[axis]) + 0.5
        in_input = in_picture * placement.scale[axis] + placement.offset[axis]
        return cls(in_input * cells / placement.input[axis], cells)

    def nearest_cells(self) -> Array:
        """Return the index of the cell that each centre lies in, or is nearest to."""
        return np.asarray(self.positions.astype(int).clip(0, self.cells - 1))

    def linear_taps(self) -> tuple[Array, Array]:
        """Return the indexes and the weights of the two cells around each centre, each as [2, centres]."""
        first_cells, second_weights = np.divmod(self.positions - 0.5, 1)
        indexes = np.stack([first_cells, first_cells + 1]).clip(0, self.cells - 1)
        weights = np.array([1 - second_weights, second_weights], np.float32)
        return indexes.astype(np.intp), weights

    def are_outside(self) -> Array:
        """Return whether each centre lies outside the output, because a crop removed it."""
        return np.asarray((self.positions < 0) | (self.positions > self.cells))


@dataclass(frozen=True)
class PixelGrid:
    """Where all of a picture's pixels lie in the output."""

    columns: PixelCentres
    rows: PixelCentres

    @classmethod
    def of(cls, placement: Placement, output: Array) -> Self:
        """Locate a picture's pixels in an output of [channels, height, width]."""
        _, height, width = output.shape
        return cls(columns=PixelCentres.along(0, placement, width), rows=PixelCentres.along(1, placement, height))

    def fill_cropped(self, pixel_map: Array, value: int) -> None:
        """Write `value` into a map wherever a crop kept the picture from the model."""
        pixel_map[:, self.columns.are_outside()] = value
        pixel_map[self.rows.are_outside()] = value


def resize_labels(labels: Array, grid: PixelGrid) -> Array:
    """Return a label map of the picture's size, from labels of [height, width]. Each pixel takes the nearest."""
    rows = labels[grid.rows.nearest_cells()]
    return np.asarray(rows[:, grid.columns.nearest_cells()], np.int32)


def best_classes(scores: Array, grid: PixelGrid, softmax: bool) -> tuple[Array, Array]:
    """Return each pixel's best class and that class's score, from scores of [classes, height, width].

    The scores are resized bilinearly before the class is chosen. With `softmax`, they are logits.
    """
    column_indexes, column_weights = grid.columns.linear_taps()
    row_indexes, row_weights = grid.rows.linear_taps()
    widened = resize_axis(scores.transpose(1, 2, 0), 1, column_indexes, column_weights)

    height = len(grid.rows.positions)
    width = len(grid.columns.positions)
    label_map = np.empty((height, width), np.int32)
    score_map = np.empty((height, width), np.float32)

    strip_height = max(_VALUES_AT_ONCE // widened[0].size, 1)
    for top in range(0, height, strip_height):
        rows = slice(top, top + strip_height)
        strip = resize_axis(widened, 0, row_indexes[:, rows], row_weights[:, rows])  # [rows, width, classes]
        labels = strip.argmax(2)
        best_scores = np.take_along_axis(strip, labels[..., None], 2)

        label_map[rows] = labels
        if softmax:
            score_map[rows] = 1 / np.exp(strip - best_scores).sum(2)  # The best class's own term is exp(0).
        else:
            score_map[rows] = best_scores[..., 0]
    return label_map, score_map


def classes_by_area(label_map: Array) -> list[int]:
    """Return the classes in a label map, from the one with the most pixels."""
    class_ids, areas = np.unique(label_map[label_map >= 0], return_counts=True)
    largest_first: list[int] = class_ids[np.argsort(-areas, kind="stable")].tolist()
    return largest_first
