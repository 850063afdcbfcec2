"""The three graphs together."""

import difflib
import importlib.util
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from pydantic import Field

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.tensor import Array
from ultra_infer.media.drawing import outline
from ultra_infer.media.image import ChannelOrder, ImageLike, read_image
from ultra_infer.media.steps import Normalize
from ultra_infer.runtime.graph_set import GraphSet, parts_of
from ultra_infer.sources import paddlex
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.batching import read_ahead
from ultra_infer.tasks.conventions import MAIN, Conventions, ModelSettings, settings_from_paddlex
from ultra_infer.tasks.image_task import Share
from ultra_infer.tasks.ocr import detection, recognition
from ultra_infer.tasks.options import Options
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.results import PICTURE_SUFFIXES
from ultra_infer.tasks.task import ItemError, Task
from ultra_infer.tasks.tuning import Metric, Tally, Tuning

DET, CLS, REC = "det", "cls", "rec"
_USUAL_SIZES = {CLS: (48, 192), REC: (48, 320)}
"""Where the model does not state one. The recogniser's width is the least."""
_DEFAULT_LINES_IN_A_BATCH = 6
_LONGEST_LINE = 4800
_Side = Annotated[int, Field(ge=32, le=4096)]


class OcrOptions(Options):
    channel_order: ChannelOrder = "bgr"
    score_threshold: Share = 0.5
    """The least score of a line's text."""
    pixel_threshold: Share = 0.3
    box_threshold: Share = 0.5
    turn_threshold: Share = 0.9
    unclip_ratio: float = Field(1.6, gt=0, le=10)
    min_side: _Side = 736
    """A smaller picture is enlarged to this for the detector."""
    max_side: _Side = 2000
    normalize: Normalize = Normalize(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
    """For the detector, in its BGR order."""
    font: Path | None = None
    """A font file for `draw`. The built-in one has only Latin letters."""


@dataclass(frozen=True)
class Reading:
    """In reading order. A box is four corners, clockwise from the picture's top left."""

    boxes: list[list[list[float]]]
    text: list[str]
    rec_scores: list[float]
    _options: OcrOptions = field(default_factory=OcrOptions, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {"boxes": self.boxes, "text": self.text, "rec_scores": self.rec_scores}

    def draw(self, image: ImageLike) -> Image.Image:
        picture = read_image(image, self._options.channel_order)
        font = str(self._options.font) if self._options.font else None
        return outline(picture, self.boxes, self.text, range(len(self.text)), font, inside=True)

    def __str__(self) -> str:
        return "\n".join(self.text)


class OcrConventions(Conventions):
    roles = (DET, REC)
    optional_roles = (CLS,)
    strips_labels = False  # The labels are characters, and a space is one.

    def model_settings(self, folders: Mapping[str, ModelFolder], cache: Cache) -> ModelSettings:
        """Return the characters that PaddleX lists beside the recogniser."""
        has_characters = paddlex.model_file(folders.get(REC)) is not None
        return settings_from_paddlex(folders.get(REC if has_characters else MAIN))


def _compare_characters(got: str, expected: str) -> Tally:
    """Count the characters that were replaced, added or dropped."""
    edits = difflib.SequenceMatcher(None, expected, got, autojunk=False).get_opcodes()
    changed = 0
    for kind, expected_start, expected_end, got_start, got_end in edits:
        if kind != "equal":
            changed += max(expected_end - expected_start, got_end - got_start)
    return changed, len(expected)


class OcrTuning(Tuning):
    metric = Metric(
        description="the share of changed characters", limit=0.002, unit="characters", compare=_compare_characters
    )
    batch_size = "inner"

    def answer(self, task: "OcrTask", item: Any, hint: None) -> str:
        return str(task.predict(item))


class OcrTask(Task[ImageLike, Reading]):
    """Reads the text in a picture. Its `batch_size` counts the lines that are recognised at once."""

    task = "ocr"
    takes = "image"
    Options = OcrOptions
    deployment_keys = ("options", "labels")
    output_suffixes = PICTURE_SUFFIXES
    conventions = OcrConventions()
    tuning = OcrTuning()

    def __init__(self, graphs: GraphSet, characters: Sequence[str], options: OcrOptions, batch_size: int) -> None:
        super().__init__(graphs, batch_size)
        self._options, self._inputs = options, {}
        for role in (role for role in (DET, CLS, REC) if parts_of(role, graphs.roles)):
            inputs = graphs.signature(role).inputs
            if len(inputs) != 1 or len(shape := inputs[0].shape or (-1,) * 4) != 4 or shape[1] not in (3, -1):
                raise ModelError(f"{role} needs one input of [batch, 3, height, width], got {list(map(str, inputs))}")
            self._inputs[role] = inputs[0].name, shape
        self._characters = [*characters, " "]
        if (classes := (graphs.signature(REC).outputs[0].shape or (-1,))[-1]) > 0:
            self._check_characters(classes)
        scale, mean, std = (np.float32(value).reshape(-1, 1, 1) for _, value in options.normalize)
        self._gain, self._offset = scale / std, -mean / std

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        if importlib.util.find_spec("cv2") is None:
            raise UnsupportedError("OCR needs OpenCV. Run: pip install 'ultra-infer[ocr]'")
        options = plan.parse_options(OcrOptions)
        if options.font:
            _check_font(options.font)
        characters = plan.labels or _characters_in_metadata(plan.graphs)
        task = cls(plan.graphs, characters, options, plan.batch_size or _DEFAULT_LINES_IN_A_BATCH)
        task.load()
        return task

    def load(self) -> None:
        page = self._page(self.example())[0]
        lines = [page[20:70, :480]] * self.batch_size
        trials = {role: next(self._batches(role, lines))[1] for role in self._inputs if role != DET}
        self._graphs.load(trials | {DET: self._feed(page)})

    def predict(self, image: ImageLike, /) -> Reading:
        return self._read(*self._page(image))

    def example(self) -> ImageLike:
        picture = Image.new("RGB", (640, 480), "white")
        text = "The ferry leaves at 9:45 each day.\nTickets cost 12 euros,\nand children travel free."
        ImageDraw.Draw(picture).multiline_text((20, 30), text, "black", ImageFont.load_default(28), spacing=24)
        return picture

    def raw_outputs(self, image: ImageLike, /) -> list[Array]:
        """The detector's: what the others get depends on them."""
        return self._graphs.run(DET, self._feed(self._page(image)[0]))

    def graph_inputs(self, image: ImageLike, /) -> dict[str, Mapping[str, Any]]:
        return self._inputs_during(lambda: self.predict(image))

    def _predict_all(self, items: Iterable[ImageLike]) -> Generator[Reading | Exception]:
        for page in read_ahead(self._page, items, 1):
            try:
                yield page if isinstance(page, Exception) else self._read(*page)
            except ItemError as error:
                yield error

    def _page(self, image: ImageLike) -> tuple[Array, Array, int]:
        picture = read_image(image, self._options.channel_order)
        pixels = np.frombuffer(picture.tobytes("raw", "BGR"), np.uint8).reshape(picture.height, picture.width, 3)
        return detection.page_of(pixels, self._options.max_side)

    def _feed(self, page: Array) -> dict[str, Array]:
        name, (_, _, height, width) = self._inputs[DET]
        if height > 0 and width > 0:
            scaled = np.asarray(Image.fromarray(page).resize((width, height), Image.Resampling.BILINEAR))
        else:
            scaled = detection.for_detector(page, self._options.min_side)
        pixels = scaled.transpose(2, 0, 1).astype(np.float32, order="C")
        pixels *= self._gain
        pixels += self._offset
        return {name: pixels[None]}

    def _find(self, maps: Array, page: Array) -> list[Array]:
        if maps.ndim != 4 or maps.shape[:2] != (1, 1):
            raise ModelError(f"det must give a map of [1, 1, height, width], got {list(maps.shape)}")
        settings = self._options.pixel_threshold, self._options.box_threshold, self._options.unclip_ratio
        return detection.find_lines(
            maps[0, 0].astype(np.float32, copy=False), (page.shape[1], page.shape[0]), *settings
        )

    def _read(self, page: Array, scale: Array, margin: int) -> Reading:
        corners = np.array(self._find(self._graphs.run(DET, self._feed(page))[0], page), np.float32).reshape(-1, 4, 2)
        corners = corners[detection.reading_order(corners[:, 0])]
        lines = [detection.cut_line(page, one) for one in corners]
        turned = np.zeros(len(lines), bool)
        texts, scores = [""] * len(lines), np.zeros(len(lines))
        for index, chances in self._each(CLS, lines) if CLS in self._inputs else ():
            turned[index] = chances[-1] > max(self._options.turn_threshold, chances[0])
        lines = [line[::-1, ::-1] if turn else line for line, turn in zip(lines, turned, strict=True)]
        for index, chances in self._each(REC, lines):
            self._check_characters(chances.shape[-1])
            texts[index], scores[index] = recognition.decode(chances, self._characters)
        # A page that is upside down starts at its bottom right.
        order = detection.reading_order(-corners[:, 2]) if turned.sum() * 2 > len(lines) else range(len(lines))
        kept = [index for index in order if texts[index].strip() and scores[index] >= self._options.score_threshold]
        size = (page.shape[1], page.shape[0] - 2 * margin)
        boxes = (corners[kept] - (0, margin)).clip(0, size) / scale
        return Reading(boxes.tolist(), [texts[index] for index in kept], scores[kept].tolist(), self._options)

    def _each(self, role: str, lines: Sequence[Array]) -> Iterator[tuple[int, Array]]:
        with self._graphs.loop(role):
            for indexes, feed in self._batches(role, lines):
                yield from zip(indexes, self._graphs.run(role, feed)[0], strict=False)

    def _batches(self, role: str, lines: Sequence[Array]) -> Iterator[tuple[list[int], dict[str, Array]]]:
        """Lines of like length go together, so that little of a batch is padding."""
        name, (rows, _, height, width) = self._inputs[role]
        ratios = [line.shape[1] / line.shape[0] for line in lines]
        order, count = np.argsort(ratios).tolist(), rows if rows > 0 else self.batch_size
        height, least = height if height > 0 else _USUAL_SIZES[role][0], _USUAL_SIZES[role][1]
        for indexes in (order[start : start + count] for start in range(0, len(order), count)):
            needed = min(max(int(height * ratios[indexes[-1]]), least), _LONGEST_LINE) if role == REC else least
            batch = recognition.as_batch(
                [lines[index] for index in indexes], height, width if width > 0 else needed, rows
            )
            yield indexes, {name: batch}

    def _check_characters(self, classes: int) -> None:
        if classes - len(self._characters) not in (0, 1):
            problem = f"there are {len(self._characters) - 1} characters, and rec has {classes} classes"
            raise SettingError(("labels",), f"{problem}: a blank, the characters, and perhaps a space")


def _check_font(path: Path) -> None:
    try:
        ImageFont.truetype(path)
    except OSError as error:
        raise SettingError(("options", "font"), f"cannot read {path}: {error}") from error


def _characters_in_metadata(graphs: GraphSet) -> list[str]:
    lines = graphs.signature(REC).metadata.get("character", "").split("\n")
    characters = [line.removesuffix("\r") for line in lines if line not in ("", "\r")]
    if not characters:
        raise SettingError(("labels",), "rec has no characters in its metadata. Name a file with one on each line.")
    return characters
