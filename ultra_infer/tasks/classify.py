"""Image classification."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pydantic
from PIL import Image

from ultra_infer.ir.tensor import Array
from ultra_infer.media.drawing import caption
from ultra_infer.media.image import ChannelOrder, ImageLike, read_image
from ultra_infer.media.preprocess import Placement
from ultra_infer.models.recipes import ImageModel
from ultra_infer.sources import huggingface, paddlex
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.conventions import Conventions
from ultra_infer.tasks.image_settings import Labels, find_labels, find_preprocessor
from ultra_infer.tasks.image_task import ImageOptions, ImageTask, ImageTuning
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.tuning import Metric, Tally

_CONFIDENT_SCORE = 0.5
_PROBABILITY_SUM_TOLERANCE = 0.02
"""This covers a softmax that the model has computed in 16 bits."""


class ClassifyOptions(ImageOptions):
    top_k: pydantic.PositiveInt = 5
    reduce_jpeg: bool = True
    activation: Literal["auto", "softmax", "sigmoid", "none"] = "auto"
    """What turns the model's output into scores. auto is softmax, unless the output is probabilities already."""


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


class ClassifierConventions(Conventions):
    export_recipe = ImageModel("AutoModelForImageClassification", ("logits",), dynamic_size="never")

    def recognises_folder(self, folder: ModelFolder) -> bool:
        return huggingface.has_head(folder, "ForImageClassification") or paddlex.kind_of(folder) == "classifier"


def _compare_labels(got: Classification, expected: Classification) -> Tally:
    """Count a changed label only where the reference is confident. Elsewhere any rounding changes it."""
    is_confident = expected.scores[0] > _CONFIDENT_SCORE
    if len(expected.scores) == 1:  # With one output, the answer is the side of 0.5 that its score falls on.
        return float((got.scores[0] > _CONFIDENT_SCORE) != is_confident), 1
    if not is_confident:
        return 0.0, 0
    return float(got.label_ids[0] != expected.label_ids[0]), 1


class ClassifierTuning(ImageTuning):
    metric = Metric(
        description="the share of changed labels, plus its standard error",
        limit=0.02,
        unit=f"pictures that score above {_CONFIDENT_SCORE}",
        compare=_compare_labels,
        aggregate="mean_with_margin",
    )
    judging_options = {"top_k": 2}  # noqa: RUF012 - One score alone would look like a model with one output.


class Classifier(ImageTask[Classification]):
    """Names what a picture shows."""

    task = "classify"
    Options = ClassifyOptions
    conventions = ClassifierConventions()
    tuning = ClassifierTuning()

    def __init__(self, plan: Plan) -> None:
        problem_type = plan.config(huggingface.CONFIG_FILE).get("problem_type")
        defaults = {"activation": "sigmoid"} if problem_type == "multi_label_classification" else {}
        self._options = plan.parse_options(ClassifyOptions, defaults)
        super().__init__(plan, find_preprocessor(plan), self._options)

        self._labels = Labels(find_labels(plan))
        shape = self._outputs[0].shape
        if shape and -1 not in shape[1:]:
            self._labels.check(math.prod(shape[1:]))

    def _postprocess(self, outputs: list[Array], placement: Placement) -> Classification:
        values = outputs[0].ravel()
        self._labels.check(len(values))
        self._refuse_nan(values)

        scores = _scores(values.astype(np.float64), self._options.activation)
        ids = np.argsort(-scores, kind="stable")[: self._options.top_k].tolist()
        return Classification(ids, scores[ids].tolist(), self._labels.names_of(ids), self._options.channel_order)


def _scores(values: Array, activation: str) -> Array:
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
