"""A batch job's objects as a COCO results file, and as YOLO's text files."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ultra_infer.base.errors import InputError
from ultra_infer.base.extras import require
from ultra_infer.base.files import replacing
from ultra_infer.ir.tensor import Array
from ultra_infer.media.image import read_size
from ultra_infer.tasks.detect.masks import decode_run_lengths
from ultra_infer.tasks.result_formats import FinishedRow, ResultFormat

_UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
_COCO_IDS = [category for category in range(1, 91) if category not in _UNUSED_COCO_IDS]
"""The ids that COCO's annotations give its 80 classes."""
_PIXEL_DECIMALS = 3
_SCORE_DECIMALS = 5


class CocoResults(ResultFormat):
    """A JSON list with an entry for each object, as `COCO.loadRes` of pycocotools reads it.

    `category_ids` has the id to write for each of the model's classes. Without it, that is the class's own number.
    """

    def __init__(self, category_ids: Sequence[int] | None = None) -> None:
        self._category_ids = category_ids

    def write(self, read_rows: Callable[[], Iterator[FinishedRow]], target: Path) -> None:
        _refuse_shared_names(read_rows(), _image_id, "the image_id")
        entries = (entry for row in read_rows() for entry in self._entries(row))
        with replacing(target) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.write("[")
            for index, entry in enumerate(entries):
                file.write((",\n" if index else "\n") + json.dumps(entry))
            file.write("\n]\n")

    def _entries(self, row: FinishedRow) -> Iterator[dict[str, Any]]:
        result = row.result
        for index, (x1, y1, x2, y2) in enumerate(result["boxes"]):
            entry = {
                "image_id": _image_id(row),
                "category_id": self._category_id(result["label_ids"][index]),
                "bbox": _rounded([x1, y1, x2 - x1, y2 - y1]),
                "score": round(result["scores"][index], _SCORE_DECIMALS),
            }
            if "masks" in result:
                entry["segmentation"] = result["masks"][index]
            if "corners" in result:
                entry["poly"] = _rounded(result["corners"][index])
            if "keypoints" in result:  # COCO has three numbers for each.
                entry["keypoints"] = _rounded([[*point, 1][:3] for point in result["keypoints"][index]])
            yield entry

    def _category_id(self, class_id: int) -> int:
        if self._category_ids is None:
            return class_id
        if class_id >= len(self._category_ids):
            raise InputError(
                f"this format is for {len(self._category_ids)} classes, and the model gave class {class_id}"
            )
        return self._category_ids[class_id]


class YoloLabels(ResultFormat):
    """A text file for each picture, with a line for each object, as YOLO is trained on."""

    is_folder = True

    def write(self, read_rows: Callable[[], Iterator[FinishedRow]], target: Path) -> None:
        _refuse_shared_names(read_rows(), lambda row: str(_label_file(row)).lower(), "the file")
        for row in read_rows():
            size = np.array(read_size(row.value))
            lines = [_yolo_line(row.result, index, size) for index in range(len(row.result["boxes"]))]
            with replacing(target / _label_file(row)) as scratch:
                scratch.write_text("".join(lines), "ascii")


FORMATS = {"coco": CocoResults(), "coco91": CocoResults(_COCO_IDS), "yolo": YoloLabels()}


def _rounded(values: object) -> list[float]:
    rounded: list[float] = np.asarray(values, float).ravel().round(_PIXEL_DECIMALS).tolist()
    return rounded


def _name_of(row: FinishedRow) -> PurePosixPath:
    """Return a row's key without its file's suffix. A page keeps its number."""
    name, _, page = row.key.partition("#page=")
    path = PurePosixPath(name)
    file_suffix = Path(getattr(row.value, "file", row.value)).suffix
    stem = path.name.removesuffix(file_suffix) + (f"-page-{page}" if page else "")
    return path.parent / stem


def _image_id(row: FinishedRow) -> int | str:
    """Return a picture's name as a number if it is one, as COCO's own are, and else as text."""
    name = _name_of(row)
    return int(name.name) if name.name.isascii() and name.name.isdigit() else str(name)


def _label_file(row: FinishedRow) -> Path:
    """Return the path of a row's text file. It stays below the target, wherever the picture is."""
    parts = re.sub(r"[\\:\x00-\x1f]", "_", str(_name_of(row))).split("/")
    return Path("/".join(part for part in parts if part not in ("", ".", "..")) + ".txt")


def _refuse_shared_names(rows: Iterator[FinishedRow], name_of: Callable[[FinishedRow], object], noun: str) -> None:
    key_by_name: dict[object, str] = {}
    for row in rows:
        other_key = key_by_name.setdefault(name_of(row), row.key)
        if other_key != row.key:
            raise InputError(
                f"{other_key} and {row.key} would both get {noun} {name_of(row)}. "
                "Rename one, or list the pictures in a rows file with a `key` for each."
            )


def _yolo_line(result: Mapping[str, Any], index: int, size: Array) -> str:
    """Return an object's class and its shape, in shares of the picture's (width, height)."""
    if "corners" in result:
        numbers = (np.array(result["corners"][index]) / size).ravel()
    elif "masks" in result:
        numbers = (_polygon_around(decode_run_lengths(result["masks"][index])) / size).ravel()
    else:
        top_left, bottom_right = (np.reshape(result["boxes"][index], (2, 2)) / size).clip(0, 1)
        numbers = np.concatenate([(top_left + bottom_right) / 2, bottom_right - top_left])
    if "keypoints" in result:
        points = np.array(result["keypoints"][index], float)
        points[:, :2] /= size
        numbers = np.concatenate([numbers, points.ravel()])
    return " ".join([str(result["label_ids"][index]), *(f"{number:.6g}" for number in numbers)]) + "\n"


def _polygon_around(mask: Array) -> Array:
    """Return one outline around all parts of a mask. Each further part hangs on it by a line there and back."""
    require("ocr", "cv2")
    import cv2

    contours, _ = cv2.findContours(mask.astype(np.uint8, order="C"), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    polygon, *parts = sorted((contour.reshape(-1, 2) for contour in contours), key=len, reverse=True)
    for part in parts:
        distances = np.abs(polygon[:, None] - part).sum(2)
        at, part_start = np.unravel_index(distances.argmin(), distances.shape)
        around_part = np.concatenate([part[part_start:], part[: part_start + 1]])
        polygon = np.concatenate([polygon[: at + 1], around_part, polygon[at:]])
    # Readers take fewer than three points for a box, so a mask that is only a line repeats its own.
    return np.resize(polygon, (max(len(polygon), 3), 2))
