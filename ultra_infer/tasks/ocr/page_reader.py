"""The steps from a picture to its text: find the lines, cut them out, turn them upright and recognise them."""

import itertools
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from ultra_infer.base.settings import SettingError
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.graph_set import GraphSet, parts_of
from ultra_infer.tasks.ocr import detection, recognition, tiling
from ultra_infer.tasks.ocr.detection import Page
from ultra_infer.tasks.ocr.graphs import DetectorGraph, LineGraph
from ultra_infer.tasks.ocr.options import CLS, DET, REC, OcrOptions
from ultra_infer.tasks.ocr.result import Reading

_TRIAL_LINE = np.s_[20:70, :480]
"""The rows and columns of a page that stand for a line when backends are timed."""


class PageReader:
    """Reads pictures of [height, width, BGR] with PP-OCR's graphs. Its `batch_size` counts lines."""

    def __init__(
        self,
        graphs: GraphSet,
        characters: Sequence[str],
        options: OcrOptions,
        shapes_by_role: Mapping[str, Mapping[str, ShapeRange]],
    ) -> None:
        self._detector = DetectorGraph(graphs, options.normalize, shapes_by_role[DET])
        self._classifier = LineGraph(graphs, CLS, shapes_by_role[CLS]) if parts_of(CLS, graphs.roles) else None
        self._recogniser = LineGraph(graphs, REC, shapes_by_role[REC])

        self._characters = [*characters, " "]
        output_shape = graphs.signature(REC).outputs[0].shape
        if output_shape and output_shape[-1] > 0:
            self._check_characters(output_shape[-1])

    def expect_shapes(self, batch_size: int) -> None:
        """State the ranges of the graphs' inputs. Call this before they are loaded."""
        self._detector.expect_shapes()
        if self._classifier is not None:
            self._classifier.expect_shapes(batch_size)
        self._recogniser.expect_shapes(batch_size)

    def trial_inputs(self, pixels: Array, options: OcrOptions, batch_size: int) -> dict[str, dict[str, Array]]:
        """Return a typical input for each graph, by role."""
        page = detection.make_page(pixels, options.max_side)
        lines = [page.pixels[_TRIAL_LINE]] * batch_size
        trials = {DET: self._detector.feed(page.pixels, options.min_side)}
        for role, graph in ((CLS, self._classifier), (REC, self._recogniser)):
            if graph is not None:
                trials[role] = graph.feed(lines[: graph.lines_in_a_batch(batch_size)])
        return trials

    def detector_outputs(self, pixels: Array, options: OcrOptions) -> list[Array]:
        """Return what the detector gives for a picture."""
        return self._detector.run(detection.make_page(pixels, options.max_side).pixels, options.min_side)

    def read(self, pixels: Array, options: OcrOptions, batch_size: int) -> Reading:
        """Return the lines of text in a picture, without those that are blank or score too low."""
        with_tiles = tiling.choice_by_size(pixels, options)
        if with_tiles and tiling.is_strip(pixels):  # Shrinking leaves nothing of a strip, not even headlines.
            return self._read_in_tiles(pixels, None, options, batch_size)

        page = detection.make_page(pixels, options.max_side)
        corners = self._detector.find_lines(page.pixels, options)
        if with_tiles is None:
            with_tiles = tiling.has_small_lines(corners)
        if not with_tiles:
            return self._read_lines(page, corners, options, batch_size)

        headlines = self._read_lines(page, tiling.large_lines(corners), options, batch_size)
        return self._read_in_tiles(pixels, headlines, options, batch_size)

    def _read_in_tiles(self, pixels: Array, headlines: Reading | None, options: OcrOptions, batch_size: int) -> Reading:
        """Read a picture at its full size. `headlines` are the large lines that were read on the shrunken one."""
        corners = self._detector.find_lines(pixels, options, in_tiles=True)
        if headlines is not None:
            corners = tiling.with_headlines(corners, headlines)
        full_page = Page(pixels, scale=np.ones(2), margin=0)
        return self._read_lines(full_page, corners, options, batch_size, split_long_lines=True)

    def _read_lines(
        self, page: Page, corners: Array, options: OcrOptions, batch_size: int, split_long_lines: bool = False
    ) -> Reading:
        lines = [detection.cut_line(page.pixels, line_corners) for line_corners in corners]

        upside_down = self._find_upside_down(lines, options.turn_threshold, batch_size)
        for index in upside_down:
            lines[index] = lines[index][::-1, ::-1]
        recognise = self._recognise_in_pieces if split_long_lines else self._recognise
        texts, scores = recognise(lines, batch_size)

        order = list(range(len(lines)))
        if len(upside_down) > len(lines) / 2:
            # The whole page is upside down, so it is read from its bottom right.
            bottom_rights = corners[:, 2]
            order = detection.reading_order(-bottom_rights).tolist()

        kept = [index for index in order if texts[index].strip() and scores[index] >= options.score_threshold]
        return Reading(
            boxes=page.to_image(corners[kept]).tolist(),
            text=[texts[index] for index in kept],
            rec_scores=[scores[index] for index in kept],
            _options=options,
        )

    def _find_upside_down(self, lines: Sequence[Array], turn_threshold: float, batch_size: int) -> list[int]:
        """Return the indexes of the lines that the classifier takes to be upside down."""
        if self._classifier is None:
            return []
        indexes = []
        for index, scores in self._classifier.run(lines, batch_size):
            upright_score = scores[0]
            upside_down_score = scores[-1]
            if upside_down_score > max(turn_threshold, upright_score):
                indexes.append(index)
        return indexes

    def _recognise(self, lines: Sequence[Array], batch_size: int) -> tuple[list[str], list[float]]:
        """Return the text and the score of each line."""
        texts = [""] * len(lines)
        scores = [0.0] * len(lines)
        for index, probabilities in self._recogniser.run(lines, batch_size):
            self._check_characters(probabilities.shape[-1])
            texts[index], scores[index] = recognition.ctc_decode(probabilities, self._characters)
        return texts, scores

    def _recognise_in_pieces(self, lines: Sequence[Array], batch_size: int) -> tuple[list[str], list[float]]:
        """Do as `_recognise` does, but read a line that is too long for the recogniser in pieces."""
        pieces_by_line = [recognition.split_at_gaps(line, self._recogniser.widest_ratio) for line in lines]
        all_pieces = [piece for pieces in pieces_by_line for piece in pieces]
        readings = zip(*self._recognise(all_pieces, batch_size), strict=True)

        texts, scores = [], []
        for pieces in pieces_by_line:
            found = [(text, score) for text, score in itertools.islice(readings, len(pieces)) if text]
            texts.append(" ".join(text.strip() for text, _ in found))
            scores.append(statistics.fmean([score for _, score in found] or [0]))
        return texts, scores

    def _check_characters(self, classes: int) -> None:
        """Raise a SettingError unless the recogniser's classes are a blank, the characters, and perhaps a space."""
        listed = len(self._characters) - 1  # The space at the end was added here.
        if classes not in (listed + 1, listed + 2):
            problem = f"there are {listed} characters, and rec has {classes} classes"
            raise SettingError(("labels",), f"{problem}: a blank, the characters, and perhaps a space")
