"""Semantic segmentation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from PIL import Image

from ultra_infer.base.errors import ModelError
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.media.drawing import caption, tint
from ultra_infer.media.image import ChannelOrder, ImageLike, read_image
from ultra_infer.media.preprocess import Placement
from ultra_infer.media.resampling import along
from ultra_infer.models.recipes import ImageModel
from ultra_infer.sources import huggingface, paddlex
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.conventions import Conventions
from ultra_infer.tasks.image_settings import Labels, find_labels, find_preprocessor
from ultra_infer.tasks.image_task import ImageOptions, ImageTask, ImageTuning
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.tuning import Metric, Tally

_COMPARED_MAP_SIDE = 256
"""`tune` keeps every input's label map, so it thins them to at most this many values a side."""
_VALUES_AT_ONCE = 2**20
"""Every class at every pixel of a large photo would take gigabytes."""


class SegmentOptions(ImageOptions):
    activation: Literal["auto", "softmax", "none"] = "auto"
    """What makes scores of the model's output. auto is softmax, unless they are probabilities already."""


@dataclass(frozen=True, eq=False)
class Segmentation:
    """Both maps are [height, width] of the upright picture. What a crop kept from the model has the label -1."""

    label_map: Array
    score_map: Array
    """All ones where the model gives only labels."""
    labels: Mapping[int, str]
    """The names of the classes that were found, the largest first."""
    _channel_order: ChannelOrder = field(default="bgr", repr=False)

    def to_dict(self) -> dict[str, Any]:
        scores = self.score_map.astype(np.float64).round(4).tolist()
        return {
            "label_map": self.label_map.tolist(),
            "score_map": scores,
            "labels": {str(k): v for k, v in self.labels.items()},
        }

    def draw(self, image: ImageLike) -> Image.Image:
        shown = list(self.labels)[:8]
        tinted = tint(read_image(image, self._channel_order), self.label_map)
        return caption(tinted, [self.labels[index] for index in shown], shown)

    def __str__(self) -> str:
        return "\n".join(f"{np.mean(self.label_map == index):7.2%}  {name}" for index, name in self.labels.items())


class SegmenterConventions(Conventions):
    export_recipe = ImageModel("AutoModelForSemanticSegmentation", ("logits",), dynamic_size="with_shortest_edge")

    def recognises_folder(self, folder: ModelFolder) -> bool:
        return huggingface.has_head(folder, "ForSemanticSegmentation") or paddlex.kind_of(folder) == "segmenter"


def _compare_label_maps(got: Array, expected: Array) -> Tally:
    return float(np.mean(got != expected)), 1


class SegmenterTuning(ImageTuning):
    metric = Metric(
        description="the share of changed pixels", limit=0.01, unit="pictures", compare=_compare_label_maps, enough=8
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
        self._options = plan.parse_options(SegmentOptions)
        super().__init__(plan, find_preprocessor(plan), self._options)
        self._labels = Labels(find_labels(plan))

    def _postprocess(self, outputs: list[Array], placement: Placement) -> Segmentation:
        values, is_labels = outputs[0], dtype_kind(outputs[0].dtype) != "float"
        values = values[None] if values.ndim == 2 else values
        if values.ndim != 3 or (is_labels and 1 not in values.shape[::2]):
            raise ModelError(f"a segmenter gives [batch, classes, height, width] or labels, got {self._outputs[0]}")
        last = values.shape[0] != 1 if is_labels else self._preprocessor.layout.axes == "nhwc" and outputs[0].ndim == 3
        values = values.transpose(2, 0, 1) if last else values
        # Where the middle of each of the picture's columns and rows falls in the output.
        spots = [
            ((np.arange(side) + 0.5) * scale + offset) * cells / extent
            for side, scale, offset, cells, extent in zip(
                placement.picture, placement.scale, placement.offset, values.shape[:0:-1], placement.input, strict=True
            )
        ]
        if is_labels:
            across, down = (s.astype(int).clip(0, n - 1) for s, n in zip(spots, values.shape[:0:-1], strict=True))
            label_map = values[0][down][:, across].astype(np.int32)
            score_map = np.ones(label_map.shape, np.float32)
        else:
            label_map, score_map = self._best(values.astype(np.float32, copy=False), spots)
        for maps, unseen in ((label_map, -1), (score_map, 0)):
            maps[:, (spots[0] < 0) | (spots[0] > values.shape[2])] = unseen
            maps[(spots[1] < 0) | (spots[1] > values.shape[1])] = unseen
        ids, counts = np.unique(label_map[label_map >= 0], return_counts=True)
        found = ids[np.argsort(-counts, kind="stable")].tolist()
        names = dict(zip(found, self._labels.names_of(found), strict=True))
        return Segmentation(label_map, score_map, names, self._options.channel_order)

    def _best(self, values: Array, spots: Sequence[Array]) -> tuple[Array, Array]:
        self._refuse_nan(values)
        activation = self._options.activation
        shares = values.min() >= 0 and (values.max() <= 1 if len(values) == 1 else np.allclose(values.sum(0), 1, 0.02))
        as_is = activation == "none" or (activation == "auto" and shares)
        if len(values) == 1:  # One channel scores the foreground.
            values = np.concatenate([1 - values if as_is else np.zeros_like(values), values])
        self._labels.check(len(values))
        across, down = (_between(one, cells) for one, cells in zip(spots, values.shape[:0:-1], strict=True))
        wide = along(values.transpose(1, 2, 0), 1, *across)
        label_map, score_map = (np.empty((len(spots[1]), len(spots[0])), kind) for kind in (np.int32, np.float32))
        step = max(_VALUES_AT_ONCE // wide[0].size, 1)
        for rows in (slice(start, start + step) for start in range(0, len(label_map), step)):
            strip = along(wide, 0, down[0][:, rows], down[1][:, rows])
            label_map[rows] = winners = strip.argmax(2)
            best = np.take_along_axis(strip, winners[..., None], 2)
            score_map[rows] = best[..., 0] if as_is else 1 / np.exp(strip - best).sum(2)
        return label_map, score_map


def _between(spots: Array, cells: int) -> tuple[Array, Array]:
    """The two cells around each spot, and their weights."""
    before, share = np.divmod(spots - 0.5, 1)
    return np.stack([before, before + 1]).clip(0, cells - 1).astype(np.intp), np.float32([1 - share, share])  # type: ignore[arg-type,return-value]
