"""The `detect` task: a box, a class and a score for each object in a picture, and its mask, pose or corners."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from ultra_infer.base.errors import InputError, UnsupportedError, suggest
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.tensor import Array
from ultra_infer.media.image import ImageLike, read_image
from ultra_infer.media.preprocess import Placement
from ultra_infer.media.tiles import cut_into_tiles
from ultra_infer.models.recipes import ImageModel
from ultra_infer.runtime.signature import Signature
from ultra_infer.sources import huggingface, paddlex, ultralytics
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.conventions import MAIN
from ultra_infer.tasks.detect import extra_values
from ultra_infer.tasks.detect.boxes import (
    corners_of,
    intersection_over_union,
    non_maximum_suppression,
    oriented_suppression,
)
from ultra_infer.tasks.detect.extra_values import ExtraValues
from ultra_infer.tasks.detect.formats import FORMATS
from ultra_infer.tasks.detect.layouts import (
    LAYOUTS,
    LayoutName,
    OutputLayout,
    RawDetections,
    check_shapes,
    detect_layout,
    split_paddle_batch,
)
from ultra_infer.tasks.detect.masks import Masks, patch_from_prototypes
from ultra_infer.tasks.detect.result import Detections
from ultra_infer.tasks.detect.tiling import join_views
from ultra_infer.tasks.detect.tracking import Tracker
from ultra_infer.tasks.image_settings import Labels, find_labels, find_preprocessor
from ultra_infer.tasks.image_task import ImageConventions, ImageOptions, ImageTask, ImageTuning, Share
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.tuning import Metric, Tally

_YOLO_LAYOUTS = ("auto", "yolov5", "yolov8", "end_to_end")


class DetectOptions(ImageOptions):
    """The `options` of a detector."""

    layout: Literal["auto"] | LayoutName = "auto"
    """How the model lays out its outputs. auto tells that from its metadata, its inputs and its outputs' shapes."""
    score_threshold: Share | None = None
    """A box is kept only if it scores above this. The default depends on the layout."""
    iou_threshold: Share = 0.5
    """Non-maximum suppression drops a box that overlaps a better one of its class by more than this."""
    max_detections: PositiveInt = 300
    classes: list[NonNegativeInt | str] | None = None
    """The classes to keep, by number or by name. By default, all are kept."""
    tile_size: int | None = Field(None, ge=32, le=8192)
    """A larger picture is also searched in square tiles of this many pixels a side, which finds small objects."""
    tile_overlap: float = Field(0.2, ge=0, le=0.75)
    """The share of a tile's side that it has in common with the next."""
    track: bool = False
    """Whether the objects of a video get `track_ids`."""
    track_patience: int = Field(30, ge=0, le=10_000)
    """For how many frames an object may be unseen and still keep its id."""

    @field_validator("classes", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        """Read one class, or several as in `person,car`, as a list. That is how a flag or a query gives them."""
        if isinstance(value, str):
            return [int(word) if word.strip().isdecimal() else word for word in value.split(",")]
        return [value] if isinstance(value, int) else value


class DetectorConventions(ImageConventions):
    """Recognises the detectors of Hugging Face, PaddleX and Ultralytics."""

    export_recipe = ImageModel("AutoModelForObjectDetection", ("logits", "pred_boxes"), dynamic_size="unless_stated")

    def recognises_folder(self, folder: ModelFolder) -> bool:
        if ultralytics.metadata_in(folder).get("task") in ultralytics.OBJECT_KINDS:
            return True
        return huggingface.has_head(folder, "ForObjectDetection") or paddlex.kind_of(folder) == "detector"

    def recognises_file(self, path: Path) -> bool:
        return ultralytics.kind_of(path) in ultralytics.OBJECT_KINDS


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
    fixed_options = ("layout",)
    request_text_options = ("classes",)
    result_formats = FORMATS
    conventions = DetectorConventions()
    tuning = DetectorTuning()

    def __init__(self, plan: Plan) -> None:
        signature = plan.graphs.signature(MAIN)
        self._export = export = ultralytics.read_export(ultralytics.metadata_in(plan.folder) or signature.metadata)
        export.require_kind(ultralytics.OBJECT_KINDS)
        if export.kind == ultralytics.KEYPOINTS and export.keypoint_shape is None:
            raise UnsupportedError("this pose model's metadata has no kpt_shape. Export it again with Ultralytics.")
        options = plan.parse_options(DetectOptions, {"layout": _stated_layout(export)})

        steps = None
        if _looks_like_a_yolo(signature, options.layout):
            steps = export.letterbox_steps(signature.inputs[0].shape or (), any_size=not plan.shapes)
        super().__init__(plan, find_preprocessor(plan, steps), options)
        self._labels = Labels(find_labels(plan, export.labels))
        try:
            self._wanted_class_ids()
        except InputError as error:
            raise SettingError(("options", "classes"), str(error)) from None

        self._layout: str = options.layout
        if self._layout == "auto" and any(info.name == "scale_factor" for info in self._extra_inputs):
            self._layout = "paddle"
        if self._layout == "paddle" and len(self._outputs) < 2:
            # Without the output that counts each picture's boxes, nothing says which picture a box belongs to.
            self.batch_size = self._min_rows
        if export.max_batch:
            self.batch_size = max(min(self.batch_size, export.max_batch), self._min_rows)

    def predict(self, image: ImageLike, /, **options: Any) -> Detections:
        """Return the objects in one picture. Keywords replace the deployment's options for this call."""
        with self.using_options(options):
            return self._predict_in_tiles(image) if self.options.tile_size else super().predict(image)

    def frame_follower(self) -> Callable[[Detections], Detections]:
        return Tracker(self.options.track_patience) if self.options.track else super().frame_follower()

    def _predict_all(self, items: Iterable[ImageLike]) -> Generator[Detections | Exception]:
        return self._predict_one_by_one(items) if self.options.tile_size else super()._predict_all(items)

    def _predict_in_tiles(self, image: ImageLike) -> Detections:
        """Search each tile, and also the whole picture, which has the objects that are too large for a tile."""
        picture = read_image(image, self.options.channel_order)
        side = self.options.tile_size
        tiles = cut_into_tiles(picture.size, side, int(side * self.options.tile_overlap))
        views = list(dict.fromkeys([(0, 0, *picture.size), *(tile.box for tile in tiles)]))

        results = []
        with closing(super()._predict_all(map(picture.crop, views))) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome
                results.append(outcome)
        return join_views(views, results, picture.size, self.options.max_detections)

    def _split_rows(self, outputs: list[Array], count: int) -> list[list[Array]]:
        if self._layout == "paddle":
            return split_paddle_batch(outputs, count)
        if self._export.max_batch:  # Such a graph may give rows for pictures that it was not given.
            outputs = [output[:count] for output in outputs]
        return super()._split_rows(outputs, count)

    def _postprocess(self, outputs: list[Array], placement: Placement) -> Detections:
        outputs = [output.astype(np.float32, copy=False) for output in outputs]
        extras = ExtraValues()
        if self._layout in _YOLO_LAYOUTS:
            outputs, extras = extra_values.split_off(outputs, self._export, self._boxes_are_rows(outputs[0]))
        layout = self._checked_layout(outputs, placement)
        candidates = layout.read(outputs, placement)
        self._refuse_nan(candidates.scores)

        kept = self._select(candidates, layout, extras)
        boxes = candidates.boxes[kept]
        corners = None
        if extras.oriented_boxes is not None:
            corners = placement.points_to_picture(corners_of(extras.oriented_boxes[kept]))
            boxes = np.concatenate([corners.min(1), corners.max(1)], 1)
        is_visible: Any = np.ones(len(kept), bool)
        if layout.clipped:
            boxes = boxes.clip(0, np.tile(placement.picture, 2))
            is_visible = (boxes[:, 2:] > boxes[:, :2]).all(1)  # A box that lay wholly in the padding has no area now.
        chosen = np.flatnonzero(is_visible)[: self.options.max_detections]

        masks = None
        if extras.coefficients is not None and extras.prototypes is not None:
            patches = {
                index: patch_from_prototypes(
                    extras.coefficients[kept[index]], extras.prototypes, boxes[index], placement
                )
                for index in chosen
            }
            chosen = np.array([index for index in chosen if patches[index].pixels.any()], int)
            masks = Masks((patches[index] for index in chosen), placement.picture)

        label_ids = candidates.classes[kept[chosen]].astype(int).tolist()
        return Detections(
            boxes=boxes[chosen].tolist(),
            scores=candidates.scores[kept[chosen]].tolist(),
            label_ids=label_ids,
            labels=self._labels.names_of(label_ids),
            _channel_order=self.options.channel_order,
            masks=masks,
            keypoints=extras.keypoints_in_picture(kept[chosen], placement),
            corners=None if corners is None else corners[chosen].tolist(),
        )

    def _boxes_are_rows(self, output: Array) -> bool:
        """Tell whether a YOLO's output has a row for each box, and not a column. It has more boxes than values."""
        if self._layout == "auto":
            return output.ndim == 2 and output.shape[0] > output.shape[1]
        return self._layout != "yolov8"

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

    def _select(self, candidates: RawDetections, layout: OutputLayout, extras: ExtraValues) -> Array:
        """Return the indexes of the boxes that score high enough and are no duplicates, best first."""
        boxes, scores, classes = candidates
        options = self.options
        threshold = layout.threshold if options.score_threshold is None else options.score_threshold

        wanted_ids = self._wanted_class_ids()
        # A negative class marks a row that holds no box.
        is_wanted = classes >= 0 if wanted_ids is None else np.isin(classes, wanted_ids)
        kept: Array = np.flatnonzero((scores > threshold) & is_wanted)
        kept = kept[np.argsort(-scores[kept], kind="stable")]
        if not layout.overlaps:
            return kept

        limits = (options.iou_threshold, options.max_detections)
        if extras.oriented_boxes is not None:
            return kept[oriented_suppression(extras.oriented_boxes[kept], classes[kept], *limits)]
        return kept[non_maximum_suppression(boxes[kept], classes[kept], *limits)]

    def _wanted_class_ids(self) -> list[int] | None:
        """Return the numbers of the classes in the option `classes`. A name may be in any letter case."""
        if self.options.classes is None:
            return None
        names = self._labels.names or ()
        class_ids = []
        for wanted in self.options.classes:
            if isinstance(wanted, int):
                matches = [wanted] if wanted < len(names) or not names else []
            else:
                matches = [index for index, name in enumerate(names) if name.casefold() == wanted.strip().casefold()]
            if not matches:
                raise InputError(f"the model has no class {wanted!r:.60}. {suggest(str(wanted)[:60], names)}")
            class_ids += matches
        return class_ids


def _stated_layout(export: ultralytics.UltralyticsExport) -> str:
    """Return the layout that a model's metadata implies, or auto."""
    if export.is_detr:
        return "ultralytics_detr"
    if export.lists_objects:
        return "end_to_end"
    return "auto" if export.kind in (None, ultralytics.BOXES) else "yolov8"


def _looks_like_a_yolo(signature: Signature, layout: str) -> bool:
    # A YOLO gives its boxes in one output of three axes. An output of unknown rank may be that one.
    box_outputs = [info for info in signature.outputs if not info.shape or len(info.shape) == 3]
    return len(signature.inputs) == 1 and len(box_outputs) == 1 and layout not in ("paddle", "detr", "rt_detr")
