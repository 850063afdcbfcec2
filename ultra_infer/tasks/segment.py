"""The `segment` task: semantic segmentation, which gives each pixel of a picture a class."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from ultra_infer.base.errors import ModelError
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.media.drawing import caption, tint
from ultra_infer.media.image import ChannelOrder, ImageLike, read_image
from ultra_infer.media.preprocess import Placement
from ultra_infer.models.recipes import ImageModel
from ultra_infer.sources import huggingface, paddlex, ultralytics
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks import label_maps
from ultra_infer.tasks.conventions import MAIN
from ultra_infer.tasks.image_settings import Labels, find_labels, find_preprocessor
from ultra_infer.tasks.image_task import ImageConventions, ImageOptions, ImageTask, ImageTuning
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.tuning import Metric, Tally

_COMPARED_MAP_SIDE = 256
"""`tune` keeps every input's label map, so it thins them to at most this many values a side."""
_CLASSES_IN_THE_LEGEND = 8
_SCORE_DECIMALS = 4
_PROBABILITY_SUM_TOLERANCE = 0.02


class SegmentOptions(ImageOptions):
    """The `options` of a segmenter."""

    activation: Literal["auto", "softmax", "none"] = "auto"
    """What turns the model's output into scores. auto is softmax, unless the output is probabilities already."""


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The class of each pixel. Both maps have the [height, width] of the upright picture."""

    label_map: Array
    """A pixel that a crop kept from the model has the label -1, and the score 0."""
    score_map: Array
    """The score of each pixel's class. It is 1 if the model gives only labels."""
    labels: Mapping[int, str]
    """The names of the classes in the picture, from the one with the most pixels."""
    _channel_order: ChannelOrder = field(default="bgr", repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data, with rounded scores."""
        return {
            "label_map": self.label_map.tolist(),
            "score_map": self.score_map.astype(np.float64).round(_SCORE_DECIMALS).tolist(),
            "labels": {str(class_id): name for class_id, name in self.labels.items()},
        }

    def draw(self, image: ImageLike) -> Image.Image:
        """Return a copy of the image that is tinted by class, with a legend of the largest classes."""
        tinted = tint(read_image(image, self._channel_order), self.label_map)
        legend_ids = list(self.labels)[:_CLASSES_IN_THE_LEGEND]
        return caption(tinted, [self.labels[class_id] for class_id in legend_ids], legend_ids)

    def __str__(self) -> str:
        lines = []
        for class_id, name in self.labels.items():
            share = np.mean(self.label_map == class_id)
            lines.append(f"{share:7.2%}  {name}")
        return "\n".join(lines)


class SegmenterConventions(ImageConventions):
    """Recognises the segmenters of Hugging Face and PaddleX."""

    export_recipe = ImageModel("AutoModelForSemanticSegmentation", ("logits",), dynamic_size="with_shortest_edge")

    def recognises_folder(self, folder: ModelFolder) -> bool:
        if ultralytics.metadata_in(folder).get("task") == ultralytics.LABEL_MAP:
            return True
        return huggingface.has_head(folder, "ForSemanticSegmentation") or paddlex.kind_of(folder) == "segmenter"

    def recognises_file(self, path: Path) -> bool:
        return ultralytics.kind_of(path) == ultralytics.LABEL_MAP


def _compare_label_maps(got: Array, expected: Array) -> Tally:
    return float(np.mean(got != expected)), 1


class SegmenterTuning(ImageTuning):
    """`tune` judges a configuration by the pixels whose label it changes."""

    metric = Metric(
        description="the share of changed pixels", limit=0.01, unit="pictures", compare=_compare_label_maps, min_units=8
    )

    def answer(self, task: "Segmenter", item: Any, hint: None) -> Array:
        label_map = task.predict(item).label_map
        step = math.ceil(max(label_map.shape) / _COMPARED_MAP_SIDE)
        return np.array(label_map[::step, ::step])


class Segmenter(ImageTask[Segmentation]):
    """Gives each pixel of a picture a class."""

    task = "segment"
    Options = SegmentOptions
    conventions = SegmenterConventions()
    tuning = SegmenterTuning()

    def __init__(self, plan: Plan) -> None:
        options = plan.parse_options(SegmentOptions)
        signature = plan.graphs.signature(MAIN)
        export = ultralytics.read_export_if_any(ultralytics.metadata_in(plan.folder) or signature.metadata)
        if export:
            export.require_kind([ultralytics.LABEL_MAP])
        steps = export.letterbox_steps(signature.inputs[0].shape or (), any_size=not plan.shapes) if export else None
        super().__init__(plan, find_preprocessor(plan, steps), options)

        names = find_labels(plan, export.labels if export else None)
        if export and names and len(names) == 1:  # Such a model's label map has 1 for its class, and 0 elsewhere.
            names = ["background", *names]
        self._labels = Labels(names)

    def _postprocess(self, outputs: list[Array], placement: Placement) -> Segmentation:
        if len(outputs) > 1 and outputs[0].ndim == 2 and outputs[1].ndim == 3 and not _holds_labels(outputs[0]):
            raise ModelError("this model gives a list of objects and their masks, which `task: detect` reads")
        output = self._channels_first(outputs[0])
        grid = label_maps.PixelGrid.of(placement, output)
        if _holds_labels(output):
            label_map = label_maps.resize_labels(output[0], grid)
            score_map = np.ones(label_map.shape, np.float32)
        else:
            label_map, score_map = self._best_classes(output.astype(np.float32, copy=False), grid)
        grid.fill_cropped(label_map, label_maps.NO_LABEL)
        grid.fill_cropped(score_map, 0)

        class_ids = label_maps.classes_by_area(label_map)
        names = dict(zip(class_ids, self._labels.names_of(class_ids), strict=True))
        return Segmentation(label_map, score_map, names, self.options.channel_order)

    def _channels_first(self, output: Array) -> Array:
        """Return one picture's output as [channels, height, width]. Labels have a single channel."""
        if output.ndim == 2:
            return output[None]

        if output.ndim == 3 and not _holds_labels(output):
            # Scores are taken to be laid out as the input is.
            is_channels_last = self._preprocessor.layout.axes == "nhwc"
            return output.transpose(2, 0, 1) if is_channels_last else output
        if output.ndim == 3 and output.shape[0] == 1:
            return output
        if output.ndim == 3 and output.shape[2] == 1:
            return output.transpose(2, 0, 1)
        raise ModelError(f"a segmenter gives [batch, classes, height, width] or labels, got {self._outputs[0]}")

    def _best_classes(self, scores: Array, grid: label_maps.PixelGrid) -> tuple[Array, Array]:
        """Return the label map and the score map, from scores of [classes, height, width]."""
        self._refuse_nan(scores)
        activation = self.options.activation
        if activation == "auto":
            activation = "none" if _are_probabilities(scores) else "softmax"
        softmax = activation == "softmax"

        if len(scores) == 1:
            # A single channel scores the foreground. A softmax of it against zero is its sigmoid.
            background = np.zeros_like(scores) if softmax else 1 - scores
            scores = np.concatenate([background, scores])
        self._labels.check(len(scores))
        return label_maps.best_classes(scores, grid, softmax)


def _holds_labels(output: Array) -> bool:
    """Tell whether the model has chosen each pixel's class itself, rather than giving scores."""
    return dtype_kind(output.dtype) != "float"


def _are_probabilities(scores: Array) -> bool:
    """Tell whether scores of [classes, height, width] have been through a softmax or a sigmoid."""
    if scores.min() < 0:
        return False
    if len(scores) == 1:
        return bool(scores.max() <= 1)
    return np.allclose(scores.sum(0), 1, rtol=_PROBABILITY_SUM_TOLERANCE)
