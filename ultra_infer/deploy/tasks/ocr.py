"""A reader of text, from its three graphs and a list of characters."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import ImageFont

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.base.settings import SettingError
from ultra_infer.deploy.plan import Plan

if TYPE_CHECKING:
    from ultra_infer.tasks.ocr.task import Reader

_LINES_IN_A_BATCH = 6


def build(plan: Plan) -> "Reader":
    if importlib.util.find_spec("cv2") is None:
        raise UnsupportedError("OCR needs OpenCV. Run: pip install 'ultra-infer[ocr]'")
    from ultra_infer.tasks.ocr.task import CLS, DET, REC, OcrOptions, Reader

    plan.expect_roles(DET, REC, optional=[CLS])
    plan.refuse("preprocess")
    options, graphs = plan.options(OcrOptions), plan.open()
    if options.font:
        font = str(plan.description.base("options", "font") / Path(options.font).expanduser())
        try:
            ImageFont.truetype(font)
        except OSError as error:
            raise SettingError(("options", "font"), f"cannot read {font}: {error}") from error
        options = options.model_copy(update={"font": font})
    stored = graphs.signature(REC).metadata.get("character", "").split("\n")
    characters = plan.labels(trim="") or [line for line in (line.removesuffix("\r") for line in stored) if line]
    if not characters:
        raise SettingError(("labels",), "rec has no characters in its metadata. Name a file with one on each line.")
    task = Reader(graphs, characters, options, plan.settings.batch_size or _LINES_IN_A_BATCH)
    task.load()
    return task
