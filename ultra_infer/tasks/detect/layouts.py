"""How each family of detectors lays out its outputs. Each reader gives one picture's boxes, scores and classes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from ultra_infer.base.errors import ModelError
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.tensor import Array
from ultra_infer.media.preprocess import Placement

LayoutName: TypeAlias = Literal["yolov5", "yolov8", "end_to_end", "paddle", "detr"]
Found: TypeAlias = tuple[Array, Array, Array]
_MOST_END_TO_END = 1000
"""Such a model lists its best few hundred boxes. YOLOv5 has thousands of anchors at any usual size."""


@dataclass(frozen=True)
class OutputLayout:
    read: Callable[[Sequence[Array], Placement], Found]
    threshold: float
    classes: Callable[[Sequence[Array]], int] | None = None
    """How many classes the outputs have, where their shape tells."""
    overlaps: bool = False
    """Whether several boxes may stand for one thing."""
    clipped: bool = True


def _corners(centred: Array) -> Array:
    return np.concatenate([centred[:, :2] - centred[:, 2:4] / 2, centred[:, :2] + centred[:, 2:4] / 2], 1)


def _yolov5(outputs: Sequence[Array], placed: Placement) -> Found:
    """[anchors, (centre x, centre y, width, height, objectness, each class)]."""
    rows = outputs[0]
    return placed.to_picture(_corners(rows)), rows[:, 4] * rows[:, 5:].max(1), rows[:, 5:].argmax(1)


def _yolov8(outputs: Sequence[Array], placed: Placement) -> Found:
    """[(centre x, centre y, width, height, each class), anchors]."""
    columns = outputs[0]
    return placed.to_picture(_corners(columns[:4].T)), columns[4:].max(0), columns[4:].argmax(0)


def _end_to_end(outputs: Sequence[Array], placed: Placement) -> Found:
    """[boxes, (x1, y1, x2, y2, score, class)]."""
    rows = outputs[0]
    return placed.to_picture(rows[:, :4]), rows[:, 4], rows[:, 5]


def _paddle(outputs: Sequence[Array], placed: Placement) -> Found:
    """[boxes, (class, score, x1, y1, x2, y2)]. The model has undone the scaling itself."""
    rows = outputs[0]
    return rows[:, 2:6] - np.tile(placed.offset / placed.scale, 2), rows[:, 1], rows[:, 0]


def _detr(outputs: Sequence[Array], placed: Placement) -> Found:
    """Logits of [queries, (each class, nothing)], and centred boxes as shares of the input."""
    raised = np.exp(outputs[0] - outputs[0].max(1, keepdims=True))
    chances = (raised / raised.sum(1, keepdims=True))[:, :-1]
    return placed.to_picture(_corners(outputs[1]) * np.tile(placed.input, 2)), chances.max(1), chances.argmax(1)


LAYOUTS: Mapping[str, OutputLayout] = {
    "yolov5": OutputLayout(_yolov5, 0.25, lambda outputs: outputs[0].shape[1] - 5, overlaps=True),
    "yolov8": OutputLayout(_yolov8, 0.25, lambda outputs: outputs[0].shape[0] - 4, overlaps=True),
    "end_to_end": OutputLayout(_end_to_end, 0.25),
    "paddle": OutputLayout(_paddle, 0.5),
    "detr": OutputLayout(_detr, 0.5, lambda outputs: outputs[0].shape[1] - 1, clipped=False),
}


def check_shapes(layout: str, outputs: Sequence[Array]) -> None:
    rows, columns = outputs[0].shape if outputs[0].ndim == 2 else (0, 0)
    fits = {
        "yolov5": columns > 5,
        "yolov8": rows > 4,
        "end_to_end": columns == 6,
        "paddle": columns >= 6,
        "detr": len(outputs) > 1 and outputs[1].shape == (rows, 4),
    }
    if not fits[layout]:
        raise ModelError(f"the layout {layout} does not fit a picture's outputs of {[list(o.shape) for o in outputs]}")


def recognise(outputs: Sequence[Array], classes: int | None, placed: Placement) -> str:
    """Of those that are not known by their inputs or metadata. It refuses to guess between two that fit."""
    rows, columns = outputs[0].shape if outputs[0].ndim == 2 else (0, 0)
    if len(outputs) > 1 and outputs[1].shape == (rows, 4):
        return "detr"
    cells = sum(-(-placed.input[0] // stride) * -(-placed.input[1] // stride) for stride in (8, 16, 32))
    fits = {
        "yolov8": rows == classes + 4 if classes else 4 < rows < columns,
        "yolov5": columns == classes + 5 if classes else 5 < columns < rows,
        "end_to_end": columns == 6 and rows <= _MOST_END_TO_END and rows != 3 * cells,
    }
    fits["yolov5"] &= not (fits["end_to_end"] and rows in (100, 300))
    if len(found := [name for name, fit in fits.items() if fit]) == 1:
        return found[0]
    told = f" and {classes} labels" if classes else ""
    raise SettingError(
        ("options", "layout"),
        f"an output of {list(outputs[0].shape)}{told} fits {' and '.join(found) or 'no layout'}. "
        f"Check the labels, or set one of {', '.join(LAYOUTS)}.",
    )
