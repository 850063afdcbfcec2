"""Object detection."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image
from pydantic import PositiveInt

from ultra_infer.ir.tensor import Array
from ultra_infer.media.drawing import outline
from ultra_infer.media.image import ChannelOrder, ImageLike, read_image
from ultra_infer.media.preprocess import Placement
from ultra_infer.models.recipes import ImageModel
from ultra_infer.runtime.signature import Signature
from ultra_infer.sources import huggingface, paddlex, ultralytics
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.conventions import MAIN, Conventions
from ultra_infer.tasks.detect.layouts import LAYOUTS, LayoutName, check_shapes, recognise
from ultra_infer.tasks.image_settings import Labels, find_labels, find_preprocessor
from ultra_infer.tasks.image_task import ImageOptions, ImageTask, ImageTuning, Share
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.tuning import Metric, Tally

_USUAL_YOLO_SIZE = (640, 640)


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


class DetectorConventions(Conventions):
    export_recipe = ImageModel("AutoModelForObjectDetection", ("logits", "pred_boxes"), dynamic_size="unless_stated")

    def recognises_folder(self, folder: ModelFolder) -> bool:
        return huggingface.has_head(folder, "ForObjectDetection") or paddlex.kind_of(folder) == "detector"

    def recognises_file(self, path: Path) -> bool:
        return ultralytics.is_detector(path)


def _compare_boxes(got: Detections, expected: Detections) -> Tally:
    """Pair each expected box with the best unpaired one of its class. A box without a partner has no overlap."""
    boxes = np.reshape(got.boxes, (-1, 4))
    unpaired_classes = np.array(got.label_ids)
    total_overlap = 0.0
    pairs = 0
    for box, class_id in zip(expected.boxes, expected.label_ids, strict=True):
        overlaps = overlap(np.array(box), boxes) * (unpaired_classes == class_id)
        if overlaps.max(initial=0) > 0:
            total_overlap += overlaps.max()
            pairs += 1
            unpaired_classes[overlaps.argmax()] = -1

    count = len(got.boxes) + len(expected.boxes) - pairs
    return max(count - total_overlap, 0), count


class DetectorTuning(ImageTuning):
    metric = Metric(description="1 minus the boxes' mean overlap", limit=0.05, unit="boxes", compare=_compare_boxes)


class Detector(ImageTask[Detections]):
    """Finds the objects in a picture. A model that says nothing of its preprocessing gets YOLO's."""

    task = "detect"
    Options = DetectOptions
    conventions = DetectorConventions()
    tuning = DetectorTuning()

    def __init__(self, plan: Plan) -> None:
        signature = plan.graphs.signature(MAIN)
        metadata = ultralytics.defaults(signature.metadata)
        self._options = plan.parse_options(DetectOptions, {"layout": metadata.get("layout", "auto")})

        preprocessor = find_preprocessor(plan, _yolo_steps(signature, self._options.layout, metadata.get("size")))
        super().__init__(plan, preprocessor, self._options)

        names = find_labels(plan)
        self._labels = Labels(metadata.get("labels") if names is None else names)

        self._layout: str = self._options.layout
        if self._layout == "auto" and any(info.name == "scale_factor" for info in self._extra_inputs):
            self._layout = "paddle"
        if self._layout == "paddle" and len(self._outputs) < 2:  # Nothing says which picture a box belongs to.
            self.batch_size = self._min_rows

    def _split_rows(self, outputs: list[Array], count: int) -> list[list[Array]]:
        if self._layout != "paddle":
            return super()._split_rows(outputs, count)
        boxes = outputs[0].reshape(-1, outputs[0].shape[-1]) if outputs[0].size > 1 else np.empty((0, 6))
        ends = np.cumsum(outputs[1].ravel()) if len(outputs) > 1 else [len(boxes)]
        return [[own] for own in np.split(boxes, np.array(ends, int))[:count]]

    def _postprocess(self, outputs: list[Array], placement: Placement) -> Detections:
        outputs, options, name = [one.astype(np.float32, copy=False) for one in outputs], self._options, self._layout
        if name == "auto":
            name = recognise(outputs, len(self._labels.names or ()), placement)
        check_shapes(name, outputs)
        layout = LAYOUTS[name]
        if layout.classes:
            self._labels.check(layout.classes(outputs))
        boxes, scores, classes = layout.read(outputs, placement)
        self._refuse_nan(scores)
        least = layout.threshold if options.score_threshold is None else options.score_threshold
        good = np.flatnonzero((scores > least) & (classes >= 0))
        good = good[np.argsort(-scores[good], kind="stable")]
        if layout.overlaps:
            good = good[_suppress(boxes[good], classes[good], options.iou_threshold, options.max_detections)]
        if layout.clipped:
            boxes = boxes.clip(0, np.tile(placement.picture, 2))
            good = good[(boxes[good, 2:] > boxes[good, :2]).all(1)]  # The others lie in the padding.
        good = good[: options.max_detections]
        ids = classes[good].astype(int).tolist()
        return Detections(
            boxes[good].tolist(), scores[good].tolist(), ids, self._labels.names_of(ids), options.channel_order
        )


def _yolo_steps(signature: Signature, layout: str, metadata_size: Any) -> list[dict[str, Any]] | None:
    """Return YOLO's preprocessing for a model that looks like a YOLO, and None for any other."""
    # An output whose rank is not stated may be the one.
    tables = [info for info in signature.outputs if not info.shape or len(info.shape) == 3]
    if len(signature.inputs) != 1 or len(tables) != 1 or layout in ("paddle", "detr"):
        return None

    size = (signature.inputs[0].shape or ())[2:]
    if not size or min(size) <= 0:
        size = metadata_size or _USUAL_YOLO_SIZE
    return [{"letterbox": {"size": size}}, {"normalize": {}}]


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
