"""How each family of detectors lays out its outputs, and how to tell the layouts apart by their shapes.

Throughout, `outputs` are those for one image, without a batch axis. A `Placement` says how that image was scaled and
padded to make the model's input.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ultra_infer.base.errors import ModelError
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.tensor import Array
from ultra_infer.media.preprocess import Placement
from ultra_infer.tasks.classification import scores_of

LayoutName: TypeAlias = Literal["yolov5", "yolov8", "end_to_end", "paddle", "detr", "rt_detr", "ultralytics_detr"]

# How many numbers describe one box, apart from its scores for each class.
_BOX_FIELDS = 4
_YOLOV5_FIELDS = 5
_END_TO_END_FIELDS = 6
_PADDLE_FIELDS = 6

_MAX_END_TO_END_BOXES = 1000
"""An end-to-end model lists its best few hundred boxes, whereas YOLOv5 has thousands of anchors at any usual size."""
_USUAL_END_TO_END_BOXES = (100, 300)
_YOLOV5_STRIDES = (8, 16, 32)
_YOLOV5_ANCHORS_PER_CELL = 3


class RawDetections(NamedTuple):
    """All the boxes that a model gives for one image, before any is dropped for its score or for an overlap."""

    boxes: Array
    """[boxes, (x1, y1, x2, y2)], in the pixels of the original image."""
    scores: Array
    classes: Array


@dataclass(frozen=True)
class OutputLayout:
    """How to read the outputs of one family of detectors, and what must still be done to its boxes."""

    read: Callable[[Sequence[Array], Placement], RawDetections]
    fits: Callable[[Sequence[Array]], bool]
    """Whether outputs of these shapes can be read in this layout."""
    threshold: float
    """The default score threshold."""
    classes: Callable[[Sequence[Array]], int] | None = None
    """How many classes the outputs have, if their shape tells."""
    overlaps: bool = False
    """Whether several boxes may stand for one object, so that non-maximum suppression is needed."""
    clipped: bool = True
    """Whether boxes are to be clipped to the image."""


def _read_yolov5(outputs: Sequence[Array], placement: Placement) -> RawDetections:
    """Read [anchors, (centre x, centre y, width, height, objectness, each class's score)]."""
    rows = outputs[0]
    boxes = placement.to_picture(_centres_to_corners(rows[:, :4]))
    objectness = rows[:, 4]
    class_scores = rows[:, 5:]
    return RawDetections(boxes, objectness * class_scores.max(1), class_scores.argmax(1))


def _read_yolov8(outputs: Sequence[Array], placement: Placement) -> RawDetections:
    """Read [(centre x, centre y, width, height, each class's score), anchors]."""
    columns = outputs[0]
    boxes = placement.to_picture(_centres_to_corners(columns[:4].T))
    class_scores = columns[4:]
    scores = class_scores.max(0)
    return RawDetections(boxes, scores, _first_row_with(scores, class_scores))


def _first_row_with(values: Array, matrix: Array) -> Array:
    """Return, for each column, the first row that has that column's value.

    For the columns' maxima this is `matrix.argmax(0)`, which is slower since it transposes the matrix first.
    """
    row_count = len(matrix)
    # Each row gets its distance from the end, so the first row that matches has the largest number.
    distances = np.arange(row_count, 0, -1, dtype=np.min_scalar_type(row_count))
    largest_distances = ((matrix == values) * distances[:, None]).max(0)
    return np.asarray(row_count - largest_distances.astype(np.intp))


def _read_end_to_end(outputs: Sequence[Array], placement: Placement) -> RawDetections:
    """Read [boxes, (x1, y1, x2, y2, score, class)]."""
    rows = outputs[0]
    return RawDetections(placement.to_picture(rows[:, :4]), scores=rows[:, 4], classes=rows[:, 5])


def _read_paddle(outputs: Sequence[Array], placement: Placement) -> RawDetections:
    """Read [boxes, (class, score, x1, y1, x2, y2)]. The model has undone the scaling itself, but not the offset."""
    rows = outputs[0]
    offset_in_image = np.tile(placement.offset / placement.scale, 2)
    return RawDetections(rows[:, 2:6] - offset_in_image, scores=rows[:, 1], classes=rows[:, 0])


def _read_detr(outputs: Sequence[Array], placement: Placement) -> RawDetections:
    """Read logits of [queries, (each class, no object)], and centred boxes in fractions of the input's size."""
    logits, relative_boxes = outputs[:2]
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    softmax = exponentials / exponentials.sum(1, keepdims=True)
    class_scores = softmax[:, :-1]
    boxes = _relative_to_picture(relative_boxes, placement)
    return RawDetections(boxes, class_scores.max(1), class_scores.argmax(1))


def _read_rt_detr(outputs: Sequence[Array], placement: Placement) -> RawDetections:
    """Read logits of [queries, classes], and boxes as DETR's. A query stands for an object of each class."""
    logits, relative_boxes = outputs[:2]
    query_count, class_count = logits.shape
    best = np.argsort(-logits.ravel(), kind="stable")[:query_count]
    queries, classes = np.divmod(best, class_count)
    boxes = _relative_to_picture(relative_boxes[queries], placement)
    scores = scores_of(logits[queries, classes], "sigmoid")
    if np.isnan(logits).any():  # Sorting puts NaN last, where the task would not see it.
        scores[:] = np.nan
    return RawDetections(boxes, scores, classes)


def _read_ultralytics_detr(outputs: Sequence[Array], placement: Placement) -> RawDetections:
    """Read rows of a centred box in fractions of the input's size, and then (score, class) or each class's score."""
    rows = outputs[0]
    boxes = _relative_to_picture(rows[:, :4], placement)
    if rows.shape[1] == _END_TO_END_FIELDS and (rows[:, 5] % 1 == 0).all():
        return RawDetections(boxes, scores=rows[:, 4], classes=rows[:, 5])
    return RawDetections(boxes, rows[:, 4:].max(1), rows[:, 4:].argmax(1))


def _relative_to_picture(boxes: Array, placement: Placement) -> Array:
    """Convert centred boxes in fractions of the input's size to corners in the picture's pixels."""
    return placement.to_picture(_centres_to_corners(boxes) * np.tile(placement.input, 2))


def _centres_to_corners(boxes: Array) -> Array:
    """Convert rows of (centre x, centre y, width, height) to rows of (x1, y1, x2, y2)."""
    centres = boxes[:, :2]
    half_sizes = boxes[:, 2:4] / 2
    return np.concatenate([centres - half_sizes, centres + half_sizes], 1)


def _rows(outputs: Sequence[Array]) -> int:
    """Return how many rows the first output has, or 0 if it is not a matrix."""
    return int(outputs[0].shape[0]) if outputs[0].ndim == 2 else 0


def _columns(outputs: Sequence[Array]) -> int:
    """Return how many columns the first output has, or 0 if it is not a matrix."""
    return int(outputs[0].shape[1]) if outputs[0].ndim == 2 else 0


def _has_separate_boxes(outputs: Sequence[Array]) -> bool:
    """Return whether a second output has a box for each row of the first."""
    return len(outputs) > 1 and outputs[1].shape == (_rows(outputs), _BOX_FIELDS)


LAYOUTS: Mapping[str, OutputLayout] = {
    "yolov5": OutputLayout(
        read=_read_yolov5,
        fits=lambda outputs: _columns(outputs) > _YOLOV5_FIELDS,
        threshold=0.25,
        classes=lambda outputs: _columns(outputs) - _YOLOV5_FIELDS,
        overlaps=True,
    ),
    "yolov8": OutputLayout(
        read=_read_yolov8,
        fits=lambda outputs: _rows(outputs) > _BOX_FIELDS,
        threshold=0.25,
        classes=lambda outputs: _rows(outputs) - _BOX_FIELDS,
        overlaps=True,
    ),
    "end_to_end": OutputLayout(
        read=_read_end_to_end,
        fits=lambda outputs: _columns(outputs) == _END_TO_END_FIELDS,
        threshold=0.25,
    ),
    "paddle": OutputLayout(
        read=_read_paddle,
        fits=lambda outputs: _columns(outputs) >= _PADDLE_FIELDS,
        threshold=0.5,
    ),
    "detr": OutputLayout(
        read=_read_detr,
        fits=_has_separate_boxes,
        threshold=0.5,
        classes=lambda outputs: _columns(outputs) - 1,
        clipped=False,
    ),
    "rt_detr": OutputLayout(
        read=_read_rt_detr,
        fits=_has_separate_boxes,
        threshold=0.5,
        classes=_columns,
        clipped=False,
    ),
    "ultralytics_detr": OutputLayout(
        read=_read_ultralytics_detr,
        fits=lambda outputs: _columns(outputs) > _BOX_FIELDS,
        threshold=0.25,
        clipped=False,
    ),
}


def split_paddle_batch(outputs: Sequence[Array], count: int) -> list[list[Array]]:
    """Return the outputs of each of `count` images, from PaddleDetection's outputs for a whole batch.

    Its first output lists the boxes of all the images. The second, if there is one, says how many each image has.
    """
    boxes = outputs[0]
    is_empty = boxes.size <= 1  # A model that finds nothing may give a single placeholder value.
    rows = np.empty((0, _PADDLE_FIELDS)) if is_empty else boxes.reshape(-1, boxes.shape[-1])

    ends = np.cumsum(outputs[1].ravel()) if len(outputs) > 1 else [len(rows)]
    rows_by_image = np.split(rows, np.array(ends, int))[:count]
    return [[image_rows] for image_rows in rows_by_image]


def check_shapes(layout: str, outputs: Sequence[Array]) -> None:
    """Raise a ModelError if the outputs cannot be read in the named layout."""
    if not LAYOUTS[layout].fits(outputs):
        shapes = [list(output.shape) for output in outputs]
        raise ModelError(f"the layout {layout} does not fit a picture's outputs of {shapes}")


def detect_layout(outputs: Sequence[Array], label_count: int | None, placement: Placement) -> str:
    """Return the name of the layout that the outputs' shapes fit, for a model whose inputs and metadata do not tell.

    It does not guess: if no layout fits, or more than one, the SettingError asks the user to name it.
    """
    if _has_separate_boxes(outputs):
        return "rt_detr" if label_count == _columns(outputs) else "detr"  # Only DETR has a class for no object.
    names = _fitting_layouts(_rows(outputs), _columns(outputs), label_count, placement.input)
    if len(names) == 1:
        return names[0]

    and_labels = f" and {label_count} labels" if label_count else ""
    fitting = " and ".join(names) or "no layout"
    raise SettingError(
        ("options", "layout"),
        f"an output of {list(outputs[0].shape)}{and_labels} fits {fitting}. "
        f"Check the labels, or set one of {', '.join(LAYOUTS)}.",
    )


def _fitting_layouts(rows: int, columns: int, label_count: int | None, input_size: tuple[int, int]) -> list[str]:
    """Return the names of the YOLO layouts that a single output of this shape could be in."""
    if label_count:
        fits_yolov8 = rows == label_count + _BOX_FIELDS
        fits_yolov5 = columns == label_count + _YOLOV5_FIELDS
    else:  # A model has more anchors than classes.
        fits_yolov8 = _BOX_FIELDS < rows < columns
        fits_yolov5 = _YOLOV5_FIELDS < columns < rows

    # YOLOv5 with one class has six columns too, so only the number of rows tells the two apart.
    fits_end_to_end = (
        columns == _END_TO_END_FIELDS and rows <= _MAX_END_TO_END_BOXES and rows != _yolov5_anchor_count(input_size)
    )
    if fits_end_to_end and rows in _USUAL_END_TO_END_BOXES:
        fits_yolov5 = False

    fits = {"yolov8": fits_yolov8, "yolov5": fits_yolov5, "end_to_end": fits_end_to_end}
    return [name for name in fits if fits[name]]


def _yolov5_anchor_count(input_size: tuple[int, int]) -> int:
    width, height = input_size
    cells = sum(math.ceil(width / stride) * math.ceil(height / stride) for stride in _YOLOV5_STRIDES)
    return _YOLOV5_ANCHORS_PER_CELL * cells
