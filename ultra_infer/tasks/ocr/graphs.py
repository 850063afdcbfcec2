"""Running PP-OCR's graphs: the detector on a page, and the classifier and the recogniser on batches of lines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from ultra_infer.base.errors import ModelError
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array
from ultra_infer.media.steps import Normalize
from ultra_infer.media.tiles import cut_into_tiles
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.tasks.input_ranges import Axis, Between, input_ranges
from ultra_infer.tasks.ocr import detection, recognition
from ultra_infer.tasks.ocr.options import CLS, DET, OcrOptions

# The size of a line's image, where the model leaves it open.
_USUAL_LINE_HEIGHT = 48
_CLASSIFIER_WIDTH = 192
_MIN_RECOGNISER_WIDTH = 320
_MAX_RECOGNISER_WIDTH = 4800

_LARGEST_TILE = 1600
_TILE_OVERLAP_DIVISOR = 8
_MAX_TILE_ENLARGEMENT = 2


@dataclass(frozen=True)
class _ImageInput:
    """A graph's only input, of [rows, 3, height, width]. A size that the model leaves open is -1."""

    name: str
    rows: int
    height: int
    width: int


class DetectorGraph:
    """Runs `det`, and finds the lines in the map that it gives."""

    def __init__(self, graphs: GraphSet, normalize: Normalize, shapes: Mapping[str, ShapeRange]) -> None:
        self._graphs = graphs
        self._input = _image_input(graphs, DET)
        self._deployed_input = _with_fixed_sizes(self._input, shapes)

        mean = np.array(normalize.mean, np.float32)[:, None, None]
        std = np.array(normalize.std, np.float32)[:, None, None]
        self._gain = np.float32(normalize.scale) / std
        self._offset = -mean / std

    def feed(self, page: Array, min_side: int) -> dict[str, Array]:
        """Return the graph's input for a page of [height, width, BGR], which is enlarged to `min_side`."""
        if self._input.height > 0 and self._input.width > 0:
            fixed_size = (self._input.width, self._input.height)
            scaled = np.asarray(Image.fromarray(page).resize(fixed_size, Image.Resampling.BILINEAR))
        elif self._deployed_input.height > 0 and self._deployed_input.width > 0:
            scaled = cv2.resize(page, (self._deployed_input.width, self._deployed_input.height))
        else:
            scaled = detection.scale_for_detector(page, min_side)

        pixels = scaled.transpose(2, 0, 1).astype(np.float32, order="C")
        pixels *= self._gain
        pixels += self._offset
        return {self._input.name: pixels[None]}

    def expect_shapes(self) -> None:
        """State the input's shape, if the model fixes its height and its width.

        Otherwise it is the area that is limited. A range for each side would have to cover both a tall strip and a
        wide one, and an engine would set memory aside for an input that is as tall as one and as wide as the other.
        """
        _expect(self._graphs, DET, [1, 3, None, None])

    def run(self, page: Array, min_side: int) -> list[Array]:
        """Return the graph's outputs for a page."""
        return self._graphs.run(DET, self.feed(page, min_side))

    def find_lines(self, page: Array, options: OcrOptions, in_tiles: bool = False) -> Array:
        """Return the corners of a page's lines as [lines, 4, (x, y)], in reading order."""
        lines = detection.find_lines(
            self._map_from_tiles(page, options) if in_tiles else self._map(page, options.min_side),
            page_size=(page.shape[1], page.shape[0]),
            pixel_threshold=options.pixel_threshold,
            box_threshold=options.box_threshold,
            unclip_ratio=options.unclip_ratio,
        )
        corners = np.array(lines, np.float32).reshape(-1, 4, 2)
        top_lefts = corners[:, 0]
        return np.asarray(corners[detection.reading_order(top_lefts)])

    def _map(self, page: Array, min_side: int) -> Array:
        """Return each pixel's probability of being text, in the size that the detector has seen the page in."""
        probabilities = self.run(page, min_side)[0]
        if probabilities.ndim != 4 or probabilities.shape[:2] != (1, 1):
            raise ModelError(f"det must give a map of [1, 1, height, width], got {list(probabilities.shape)}")
        return np.asarray(probabilities[0, 0], np.float32)

    def _map_from_tiles(self, page: Array, options: OcrOptions) -> Array:
        """Return one map of the page's full size, made of the tiles' middles. So no line is cut at a tile's edge."""
        height, width = page.shape[:2]
        fixed_side = max(self._deployed_input.height, self._deployed_input.width)
        side = fixed_side if fixed_side > 0 else min(options.max_side, _LARGEST_TILE)
        min_side = min(options.min_side, _MAX_TILE_ENLARGEMENT * min(height, width, side))

        probabilities = np.empty((height, width), np.float32)
        with self._graphs.loop(DET):
            for tile in cut_into_tiles((width, height), side, side // _TILE_OVERLAP_DIVISOR):
                left, top, right, bottom = tile.box
                tile_map = cv2.resize(self._map(page[top:bottom, left:right], min_side), (right - left, bottom - top))
                core_left, core_top, core_right, core_bottom = tile.core
                core = tile_map[core_top - top : core_bottom - top, core_left - left : core_right - left]
                probabilities[core_top:core_bottom, core_left:core_right] = core
        return probabilities


class LineGraph:
    """Runs a graph that takes images of single lines, which is `cls` or `rec`."""

    def __init__(self, graphs: GraphSet, role: str, shapes: Mapping[str, ShapeRange]) -> None:
        self._graphs = graphs
        self._role = role
        self._input = _with_fixed_sizes(_image_input(graphs, role), shapes)
        self._height = self._input.height if self._input.height > 0 else _USUAL_LINE_HEIGHT

    def feed(self, lines: Sequence[Array]) -> dict[str, Array]:
        """Return the graph's input for one batch of lines."""
        width = self._batch_width(lines)
        return {self._input.name: recognition.as_batch(lines, self._height, width, self._input.rows)}

    def expect_shapes(self, batch_size: int) -> None:
        """State the range that `feed` stays in, for batches of up to `batch_size` lines."""
        width: Axis = Between(_MIN_RECOGNISER_WIDTH, _MIN_RECOGNISER_WIDTH, _MAX_RECOGNISER_WIDTH)
        if self._role == CLS:
            width = _CLASSIFIER_WIDTH
        _expect(self._graphs, self._role, [Between(1, batch_size, batch_size), 3, self._height, width])

    @property
    def widest_ratio(self) -> float:
        """How many times as wide as it is high a line may be. A wider one is squeezed."""
        return (self._input.width if self._input.width > 0 else _MAX_RECOGNISER_WIDTH) / self._height

    def lines_in_a_batch(self, batch_size: int) -> int:
        """Return the model's fixed batch size, or `batch_size` if it has none."""
        return self._input.rows if self._input.rows > 0 else batch_size

    def run(self, lines: Sequence[Array], batch_size: int) -> Iterator[tuple[int, Array]]:
        """Yield the index and the output of each line, from the shortest line to the longest.

        Lines of similar length are batched together, so that little of a batch is padding.
        """
        order = np.argsort([_aspect_ratio(line) for line in lines]).tolist()
        count = self.lines_in_a_batch(batch_size)
        with self._graphs.loop(self._role):
            for start in range(0, len(order), count):
                indexes = order[start : start + count]
                feed = self.feed([lines[index] for index in indexes])
                rows = self._graphs.run(self._role, feed)[0]
                yield from zip(indexes, rows, strict=False)  # Any further rows are padding.

    def _batch_width(self, lines: Sequence[Array]) -> int:
        """Return the width of a batch. For the recogniser, it follows the longest line unless the model fixes it."""
        if self._input.width > 0:
            return self._input.width
        if self._role == CLS:
            return _CLASSIFIER_WIDTH
        longest = int(self._height * max(map(_aspect_ratio, lines)))
        return min(max(longest, _MIN_RECOGNISER_WIDTH), _MAX_RECOGNISER_WIDTH)


def _aspect_ratio(line: Array) -> float:
    height, width = line.shape[:2]
    return float(width / height)


def _image_input(graphs: GraphSet, role: str) -> _ImageInput:
    """Return a graph's input, after checking that it is its only one and takes colour images."""
    inputs = graphs.signature(role).inputs
    shape: tuple[int, ...] = ()
    if len(inputs) == 1:
        shape = inputs[0].shape or (-1, -1, -1, -1)
    if len(shape) != 4 or shape[1] not in (3, -1):
        raise ModelError(f"{role} needs one input of [batch, 3, height, width], got {list(map(str, inputs))}")

    rows, _, height, width = shape
    return _ImageInput(inputs[0].name, rows, height, width)


def _with_fixed_sizes(image_input: _ImageInput, shapes: Mapping[str, ShapeRange]) -> _ImageInput:
    """Return the input with the sizes that the deployment's `shapes` fixes, as well as the model's own."""
    allowed = shapes.get(image_input.name)
    if allowed is None or len(allowed.min) != 4:
        return image_input
    rows, _, height, width = (low if low == high else -1 for low, high in zip(allowed.min, allowed.max, strict=True))
    return _ImageInput(image_input.name, rows, height, width)


def _expect(graphs: GraphSet, role: str, axes: Sequence[Axis]) -> None:
    inputs = graphs.signature(role).inputs
    graphs.expect_shapes(role, input_ranges(inputs, {inputs[0].name: axes}))
