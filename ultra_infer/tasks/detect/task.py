"""Object detection."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveInt

from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array
from ultra_infer.media.drawing import outline
from ultra_infer.media.image import ChannelOrder, ImageLike, read_image
from ultra_infer.media.preprocess import Placement, Preprocessor
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.tasks.detect.layouts import LAYOUTS, LayoutName, check_shapes, recognise
from ultra_infer.tasks.image_task import ImageOptions, ImageTask, Labels

Share = Annotated[float, Field(ge=0, le=1)]


class DetectOptions(ImageOptions):
    layout: Literal["auto"] | LayoutName = "auto"
    score_threshold: Share | None = None
    """Without it, that of the layout."""
    iou_threshold: Share = 0.5
    max_detections: PositiveInt = 300


@dataclass(frozen=True)
class Detections:
    """Best first. A box is x1, y1, x2, y2, in the upright picture's pixels."""

    boxes: list[list[float]]
    scores: list[float]
    label_ids: list[int]
    labels: list[str]
    _channel_order: ChannelOrder = field(default="bgr", repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {"boxes": self.boxes, "scores": self.scores, "label_ids": self.label_ids, "labels": self.labels}

    def draw(self, image: ImageLike) -> Image.Image:
        shapes = [[(x1, y1), (x2, y1), (x2, y2), (x1, y2)] for x1, y1, x2, y2 in self.boxes]
        texts = [f"{label} {score:.2f}" for label, score in zip(self.labels, self.scores, strict=True)]
        return outline(read_image(image, self._channel_order), shapes, texts, self.label_ids)

    def __str__(self) -> str:
        rows = zip(self.scores, self.labels, self.boxes, strict=True)
        return "\n".join(f"{score:.4f}  {label}  {[round(v) for v in box]}" for score, label, box in rows) or "nothing"


class Detector(ImageTask[Detections]):
    task = "detect"

    def __init__(
        self,
        graphs: GraphSet,
        preprocess: Preprocessor,
        labels: Labels,
        options: DetectOptions,
        batch_size: int | None,
        shapes: Mapping[str, ShapeRange],
    ) -> None:
        super().__init__(graphs, preprocess, options, batch_size, shapes)
        self._labels, self._options = labels, options
        scales_itself = any(info.name == "scale_factor" for info in self._extras)
        self._layout: str = "paddle" if options.layout == "auto" and scales_itself else options.layout
        if self._layout == "paddle" and len(self._outputs) < 2:  # Nothing says whose boxes are whose.
            self.batch_size = self._least_rows

    def _rows(self, outputs: list[Array], count: int) -> list[list[Array]]:
        if self._layout != "paddle":
            return super()._rows(outputs, count)
        boxes = outputs[0].reshape(-1, outputs[0].shape[-1]) if outputs[0].size > 1 else np.empty((0, 6))
        ends = np.cumsum(outputs[1].ravel()) if len(outputs) > 1 else [len(boxes)]
        return [[own] for own in np.split(boxes, np.array(ends, int))[:count]]

    def _finish(self, outputs: list[Array], placed: Placement) -> Detections:
        outputs, options, name = [one.astype(np.float32, copy=False) for one in outputs], self._options, self._layout
        if name == "auto":
            name = recognise(outputs, len(self._labels.names or ()), placed)
        check_shapes(name, outputs)
        layout = LAYOUTS[name]
        if layout.classes:
            self._labels.check(layout.classes(outputs))
        boxes, scores, classes = layout.read(outputs, placed)
        self._check_finite(scores)
        least = layout.threshold if options.score_threshold is None else options.score_threshold
        good = np.flatnonzero((scores > least) & (classes >= 0))
        good = good[np.argsort(-scores[good], kind="stable")]
        if layout.overlaps:
            good = good[_suppress(boxes[good], classes[good], options.iou_threshold, options.max_detections)]
        if layout.clipped:
            boxes = boxes.clip(0, np.tile(placed.picture, 2))
            good = good[(boxes[good, 2:] > boxes[good, :2]).all(1)]  # The others lie in the padding.
        good = good[: options.max_detections]
        ids = classes[good].astype(int).tolist()
        return Detections(boxes[good].tolist(), scores[good].tolist(), ids, self._labels.of(ids), options.channel_order)


def overlap(box: Array, others: Array) -> Array:
    """Intersection over union."""
    shared = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return np.asarray(shared / np.maximum(union, 1e-9))


def _suppress(boxes: Array, classes: Array, limit: float, most: int) -> list[int]:
    """Of boxes that are sorted best first, those that no better one of their class overlaps."""
    kept: list[int] = []
    left = np.arange(len(boxes))
    while len(left) and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(best)
        left = left[(classes[left] != classes[best]) | (overlap(boxes[best], boxes[left]) <= limit)]
    return kept
