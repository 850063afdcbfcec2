"""The `detect` task: a box, a class and a score for each object in a picture."""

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
from ultra_infer.tasks.detect.boxes import intersection_over_union, non_maximum_suppression
from ultra_infer.tasks.detect.layouts import (
    LAYOUTS,
    LayoutName,
    OutputLayout,
    RawDetections,
    check_shapes,
    detect_layout,
    split_paddle_batch,
)
from ultra_infer.tasks.image_settings import Labels, find_labels, find_preprocessor
from ultra_infer.tasks.image_task import ImageOptions, ImageTask, ImageTuning, Share
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.tuning import Metric, Tally

_USUAL_YOLO_SIZE = (640, 640)


class DetectOptions(ImageOptions):
    """The `options` of a detector."""

    layout: Literal["auto"] | LayoutName = "auto"
    """How the model lays out its outputs. auto tells that from its metadata, its inputs and its outputs' shapes."""
    score_threshold: Share | None = None
    """A box is kept only if it scores above this. The default depends on the layout."""
    iou_threshold: Share = 0.5
    """Non-maximum suppression drops a box that overlaps a better one of its class by more than this."""
    max_detections: PositiveInt = 300


@dataclass(frozen=True)
class Detections:
    """The objects in a picture, best first."""

    boxes: list[list[float]]
    """Each is x1, y1, x2, y2, in the pixels of the upright picture."""
    scores: list[float]
    label_ids: list[int]
    labels: list[str]
    _channel_order: ChannelOrder = field(default="bgr", repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data."""
        return {"boxes": self.boxes, "scores": self.scores, "label_ids": self.label_ids, "labels": self.labels}

    def draw(self, image: ImageLike) -> Image.Image:
        """Return a copy of the image with each object's box, label and score drawn on it."""
        polygons = [[(x1, y1), (x2, y1), (x2, y2), (x1, y2)] for x1, y1, x2, y2 in self.boxes]
        texts = [f"{label} {score:.2f}" for label, score in zip(self.labels, self.scores, strict=True)]
        return outline(read_image(image, self._channel_order), polygons, texts, self.label_ids)

    def __str__(self) -> str:
        lines = []
        for score, label, box in zip(self.scores, self.labels, self.boxes, strict=True):
            rounded_box = [round(coordinate) for coordinate in box]
            lines.append(f"{score:.4f}  {label}  {rounded_box}")
        return "\n".join(lines) or "nothing"


class DetectorConventions(Conventions):
    """Recognises the detectors of Hugging Face, PaddleX and Ultralytics."""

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
        can_be_paired = unpaired_classes == class_id
        overlaps = intersection_over_union(np.array(box), boxes) * can_be_paired
        if overlaps.max(initial=0) > 0:
            total_overlap += overlaps.max()
            pairs += 1
            unpaired_classes[overlaps.argmax()] = -1

    count = len(got.boxes) + len(expected.boxes) - pairs
    return max(count - total_overlap, 0), count


class DetectorTuning(ImageTuning):
    """`tune` judges a configuration by how well its boxes cover those of the reference."""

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
        if self._layout == "paddle" and len(self._outputs) < 2:
            # Without the output that counts each picture's boxes, nothing says which picture a box belongs to.
            self.batch_size = self._min_rows

    def _split_rows(self, outputs: list[Array], count: int) -> list[list[Array]]:
        if self._layout == "paddle":
            return split_paddle_batch(outputs, count)
        return super()._split_rows(outputs, count)

    def _postprocess(self, outputs: list[Array], placement: Placement) -> Detections:
        outputs = [output.astype(np.float32, copy=False) for output in outputs]
        layout = self._checked_layout(outputs, placement)
        candidates = layout.read(outputs, placement)
        self._refuse_nan(candidates.scores)

        boxes = candidates.boxes
        kept = self._select(candidates, layout)
        if layout.clipped:
            boxes = boxes.clip(0, np.tile(placement.picture, 2))
            # A box that lay wholly in the padding has no area now.
            has_area = (boxes[kept, 2:] > boxes[kept, :2]).all(1)
            kept = kept[has_area]
        kept = kept[: self._options.max_detections]

        label_ids = candidates.classes[kept].astype(int).tolist()
        return Detections(
            boxes=boxes[kept].tolist(),
            scores=candidates.scores[kept].tolist(),
            label_ids=label_ids,
            labels=self._labels.names_of(label_ids),
            _channel_order=self._options.channel_order,
        )

    def _checked_layout(self, outputs: list[Array], placement: Placement) -> OutputLayout:
        """Return the layout of a picture's outputs, after checking that they fit it and the labels."""
        name = self._layout
        if name == "auto":
            name = detect_layout(outputs, len(self._labels.names or ()), placement)
        check_shapes(name, outputs)

        layout = LAYOUTS[name]
        if layout.classes:
            self._labels.check(layout.classes(outputs))
        return layout

    def _select(self, candidates: RawDetections, layout: OutputLayout) -> Array:
        """Return the indexes of the boxes that score high enough and are no duplicates, best first."""
        boxes, scores, classes = candidates
        threshold = self._options.score_threshold
        if threshold is None:
            threshold = layout.threshold

        is_object = classes >= 0  # A negative class marks a row that holds no box.
        kept: Array = np.flatnonzero((scores > threshold) & is_object)
        kept = kept[np.argsort(-scores[kept], kind="stable")]
        if layout.overlaps:
            survivors = non_maximum_suppression(
                boxes[kept], classes[kept], self._options.iou_threshold, self._options.max_detections
            )
            kept = kept[survivors]
        return kept


def _yolo_steps(signature: Signature, layout: str, metadata_size: Any) -> list[dict[str, Any]] | None:
    """Return YOLO's preprocessing for a model that looks like a YOLO, and None for any other."""
    # A YOLO gives its boxes in one output of three axes. An output of unknown rank may be that one.
    box_outputs = [info for info in signature.outputs if not info.shape or len(info.shape) == 3]
    if len(signature.inputs) != 1 or len(box_outputs) != 1 or layout in ("paddle", "detr"):
        return None

    input_shape = signature.inputs[0].shape or ()
    size = input_shape[2:]
    if not size or min(size) <= 0:
        size = metadata_size or _USUAL_YOLO_SIZE
    return [{"letterbox": {"size": size}}, {"normalize": {}}]
