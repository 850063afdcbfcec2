"""Image classification."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pydantic
from PIL import Image

from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array
from ultra_infer.media.drawing import caption
from ultra_infer.media.image import ChannelOrder, ImageLike, read_image
from ultra_infer.media.preprocess import Placement, Preprocessor
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.tasks.image_task import ImageOptions, ImageTask, Labels


class ClassifyOptions(ImageOptions):
    top_k: pydantic.PositiveInt = 5
    reduce_jpeg: bool = True
    activation: Literal["auto", "softmax", "sigmoid", "none"] = "auto"
    """What makes scores of the model's output. auto is softmax, unless they are probabilities already."""


@dataclass(frozen=True)
class Classification:
    """Best first."""

    label_ids: list[int]
    scores: list[float]
    labels: list[str]
    _channel_order: ChannelOrder = field(default="bgr", repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {"label_ids": self.label_ids, "scores": self.scores, "labels": self.labels}

    def draw(self, image: ImageLike) -> Image.Image:
        return caption(read_image(image, self._channel_order), str(self).splitlines())

    def __str__(self) -> str:
        return "\n".join(f"{score:.4f}  {label}" for score, label in zip(self.scores, self.labels, strict=True))


class Classifier(ImageTask[Classification]):
    task = "classify"

    def __init__(
        self,
        graphs: GraphSet,
        preprocess: Preprocessor,
        labels: Labels,
        options: ClassifyOptions,
        batch_size: int | None,
        shapes: Mapping[str, ShapeRange],
    ) -> None:
        super().__init__(graphs, preprocess, options, batch_size, shapes)
        self._labels, self._options = labels, options
        if (shape := self._outputs[0].shape) and -1 not in shape[1:]:
            labels.check(int(np.prod(shape[1:])))

    def _finish(self, outputs: list[Array], placed: Placement) -> Classification:
        values = outputs[0].ravel()
        self._labels.check(len(values))
        self._check_finite(values)
        scores = _activate(values.astype(np.float64), self._options.activation)
        ids = np.argsort(-scores, kind="stable")[: self._options.top_k].tolist()
        return Classification(ids, scores[ids].tolist(), self._labels.of(ids), self._options.channel_order)


def _activate(values: Array, activation: str) -> Array:
    # The allowance covers a softmax that was computed in 16 bits.
    if activation == "none" or (activation == "auto" and values.min() >= 0 and abs(values.sum() - 1) < 0.02):
        return values
    if activation == "sigmoid" or (activation == "auto" and len(values) == 1):
        return np.asarray(0.5 * (1 + np.tanh(values / 2)))
    raised = np.exp(values - values.max())
    scores: Array = raised / raised.sum()
    return scores
