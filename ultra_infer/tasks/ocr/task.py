"""The `ocr` task. Importing this module does not import OpenCV."""

import difflib
import importlib.util
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import UnsupportedError
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.tensor import Array
from ultra_infer.media.image import ImageLike, read_image
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.sources import paddlex
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.batching import read_ahead
from ultra_infer.tasks.conventions import MAIN, Conventions, ModelSettings, settings_from_paddlex
from ultra_infer.tasks.ocr.options import CLS, DET, REC, OcrOptions
from ultra_infer.tasks.ocr.result import Reading
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.results import PICTURE_SUFFIXES
from ultra_infer.tasks.task import ItemError, Task
from ultra_infer.tasks.tuning import Metric, Tally, Tuning

if TYPE_CHECKING:
    from ultra_infer.tasks.ocr.page_reader import PageReader

_DEFAULT_LINES_IN_A_BATCH = 6


class OcrConventions(Conventions):
    """An OCR deployment names its task and its graphs, so no model is recognised as one."""

    roles = (DET, REC)
    optional_roles = (CLS,)
    strips_labels = False  # The labels are characters, and a space is one.

    def model_settings(self, folders: Mapping[str, ModelFolder], cache: Cache) -> ModelSettings:
        """Return the characters that PaddleX lists beside the recogniser."""
        has_characters = paddlex.read_inference_config(folders.get(REC)) is not None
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
    """`tune` judges a configuration by the text that it reads."""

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
    fixed_options = ("normalize", "font")
    deployment_keys = ("options", "labels")
    output_suffixes = PICTURE_SUFFIXES
    conventions = OcrConventions()
    tuning = OcrTuning()

    def __init__(self, graphs: GraphSet, reader: "PageReader", options: OcrOptions, batch_size: int) -> None:
        super().__init__(graphs, batch_size)
        self.options = options
        self._reader = reader

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        if importlib.util.find_spec("cv2") is None:
            raise UnsupportedError("OCR needs OpenCV. Run: pip install 'ultra-infer[ocr]'")
        # This imports OpenCV, which is optional and slow to import. The loader imports every task, for any model.
        from ultra_infer.tasks.ocr.page_reader import PageReader

        options = plan.parse_options(OcrOptions)
        if options.font:
            _check_font(options.font)
        characters = plan.labels or _characters_in_metadata(plan.graphs)

        shapes_by_role = {role: plan.shapes_of(role) for role in (DET, CLS, REC)}
        reader = PageReader(plan.graphs, characters, options, shapes_by_role)
        task = cls(plan.graphs, reader, options, plan.batch_size or _DEFAULT_LINES_IN_A_BATCH)
        task.load()
        return task

    def load(self) -> None:
        """Load the graphs. `backend: fastest` times the backends on the example."""
        self._reader.expect_shapes(self.batch_size)
        self._graphs.load(self._reader.trial_inputs(self._read_pixels(self.example()), self.options, self.batch_size))

    def predict(self, image: ImageLike, /, **options: Any) -> Reading:
        """Return the lines of text in an image. Keywords replace the deployment's options for this call."""
        with self.using_options(options):
            return self._reader.read(self._read_pixels(image), self.options, self.batch_size)

    def example(self) -> ImageLike:
        """Return a picture with text in it, so that every graph has something to run on."""
        picture = Image.new("RGB", (640, 480), "white")
        text = "The ferry leaves at 9:45 each day.\nTickets cost 12 euros,\nand children travel free."
        ImageDraw.Draw(picture).multiline_text((20, 30), text, "black", ImageFont.load_default(28), spacing=24)
        return picture

    def raw_outputs(self, image: ImageLike, /) -> list[Array]:
        """Return only the detector's outputs. The other graphs' inputs depend on them, and so differ by backend."""
        return self._reader.detector_outputs(self._read_pixels(image), self.options)

    def graph_inputs(self, image: ImageLike, /) -> dict[str, Mapping[str, Any]]:
        return self._inputs_during(lambda: self.predict(image))

    def _predict_all(self, items: Iterable[ImageLike]) -> Generator[Reading | Exception]:
        """Read one page at a time, while another thread decodes the next."""
        for page in read_ahead(self._read_pixels, items, ahead=1):
            if isinstance(page, Exception):
                yield page
                continue
            try:
                yield self._reader.read(page, self.options, self.batch_size)
            except ItemError as error:
                yield error

    def _read_pixels(self, image: ImageLike) -> Array:
        """Decode an image, and return it as [height, width, BGR]."""
        picture = read_image(image, self.options.channel_order, dpi=self.options.dpi)
        return np.frombuffer(picture.tobytes("raw", "BGR"), np.uint8).reshape(picture.height, picture.width, 3)


def _check_font(path: Path) -> None:
    """Raise a SettingError for a font that cannot be read, rather than wait for the first `draw`."""
    try:
        ImageFont.truetype(path)
    except OSError as error:
        raise SettingError(("options", "font"), f"cannot read {path}: {error}") from error


def _characters_in_metadata(graphs: GraphSet) -> list[str]:
    """Return the characters that the recogniser's metadata lists, one on each line."""
    lines = graphs.signature(REC).metadata.get("character", "").split("\n")
    characters = [line.removesuffix("\r") for line in lines if line not in ("", "\r")]
    if not characters:
        raise SettingError(("labels",), "rec has no characters in its metadata. Name a file with one on each line.")
    return characters
