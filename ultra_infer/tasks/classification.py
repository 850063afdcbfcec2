"""What classifying a picture and classifying a text share: the result, its scores, and how two are compared."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from ultra_infer.ir.tensor import Array
from ultra_infer.media.drawing import caption
from ultra_infer.media.image import ChannelOrder, ImageLike, read_image
from ultra_infer.tasks.tuning import Metric, Tally

_CONFIDENT_SCORE = 0.5
_PROBABILITY_SUM_TOLERANCE = 0.02
"""This covers a softmax that the model has computed in 16 bits."""


@dataclass(frozen=True)
class Classification:
    """The most likely classes, best first."""

    label_ids: list[int]
    scores: list[float]
    labels: list[str]
    _channel_order: ChannelOrder = field(default="bgr", repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {"label_ids": self.label_ids, "scores": self.scores, "labels": self.labels}

    def draw(self, image: ImageLike) -> Image.Image:
        """Return a copy of the image with the classes written in its corner."""
        return caption(read_image(image, self._channel_order), str(self).splitlines())

    def __str__(self) -> str:
        return "\n".join(f"{score:.4f}  {label}" for score, label in zip(self.scores, self.labels, strict=True))


def changed_labels(items: str) -> Metric:
    """Return the metric by which `tune` judges a classifier. `items` is what it calls the inputs."""
    return Metric(
        description="the share of changed labels, plus its standard error",
        limit=0.02,
        unit=f"{items} that score above {_CONFIDENT_SCORE}",
        compare=_compare_labels,
        aggregate="mean_with_margin",
    )


def _compare_labels(got: Classification, expected: Classification) -> Tally:
    """Count a changed label only where the reference is confident. Elsewhere any rounding changes it."""
    is_confident = expected.scores[0] > _CONFIDENT_SCORE
    if len(expected.scores) == 1:  # With one output, the answer is the side of 0.5 that its score falls on.
        return float((got.scores[0] > _CONFIDENT_SCORE) != is_confident), 1
    if not is_confident:
        return 0.0, 0
    return float(got.label_ids[0] != expected.label_ids[0]), 1


def scores_of(values: Array, activation: str) -> Array:
    """Return the scores for a model's output, by the activation auto, softmax, sigmoid or none."""
    if activation == "auto":
        activation = _guess_activation(values)
    if activation == "none":
        return values
    if activation == "sigmoid":
        return np.asarray(0.5 * (1 + np.tanh(values / 2)))  # This form cannot overflow.
    exponentials = np.exp(values - values.max())
    return np.asarray(exponentials / exponentials.sum())


def _guess_activation(values: Array) -> str:
    if values.min() >= 0 and abs(values.sum() - 1) < _PROBABILITY_SUM_TOLERANCE:
        return "none"
    return "sigmoid" if len(values) == 1 else "softmax"
