"""Image classification."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pydantic
from PIL import Image

from ultra_infer.core.errors import InferenceError, InputError, ModelError
from ultra_infer.core.settings import SettingError, StrictModel
from ultra_infer.core.tensor import Array, TensorInfo
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.runtime.task import MAIN, Task
from ultra_infer.vision.drawing import caption
from ultra_infer.vision.image import ChannelOrder, ImageLike, read_image
from ultra_infer.vision.preprocess import Preprocessor


class ClassifyOptions(StrictModel):
    top_k: pydantic.PositiveInt = 5
    channel_order: ChannelOrder = "bgr"
    """The order of an image that is given as an array."""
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


class Classifier(Task[ImageLike, Classification]):
    task = "classify"
    takes = "image"

    def __init__(
        self,
        graphs: GraphSet,
        preprocess: Preprocessor,
        labels: Sequence[str] | None,
        options: ClassifyOptions,
        batch_size: int,
    ) -> None:
        runtime = graphs.runtime(MAIN)
        self._input = image_input(runtime.inputs, preprocess)
        self._fixed_batch = max((self._input.shape or (-1,))[0], 0)
        super().__init__(graphs, self._fixed_batch or batch_size)
        self._preprocess, self._labels, self._options = preprocess, labels, options
        if (shape := runtime.outputs[0].shape) and -1 not in shape[1:]:
            self._check_labels(int(np.prod(shape[1:])))

    def predict(self, image: ImageLike, /) -> Classification:
        return self._rank(self.raw_outputs(image)[0])

    def example(self) -> ImageLike:
        return example_image()

    def raw_outputs(self, image: ImageLike, /) -> list[Array]:
        return list(self._run([self._pixels(image)]))

    def _predict_batch(self, items: Sequence[ImageLike]) -> Iterable[Classification | Exception]:
        if self._preprocess.size is None:  # Pictures of different sizes cannot share a batch.
            yield from super()._predict_batch(items)
            return
        prepared: list[Array | InputError] = []
        for image in items:
            try:
                prepared.append(self._pixels(image))
            except InputError as error:
                prepared.append(error)
        good = [pixels for pixels in prepared if not isinstance(pixels, InputError)]
        rows = iter(self._run(good) if good else ())
        for pixels in prepared:
            yield pixels if isinstance(pixels, InputError) else self._rank(next(rows))

    def _pixels(self, image: ImageLike) -> Array:
        return self._preprocess(read_image(image, self._options.channel_order))

    def _run(self, pixels: list[Array]) -> Array:
        rows = pixels + pixels[-1:] * (self._fixed_batch - len(pixels))
        batch = rows[0][None] if len(rows) == 1 else np.stack(rows)
        return self._graphs.run(MAIN, {self._input.name: batch})[0].reshape(len(rows), -1)[: len(pixels)]

    def _rank(self, values: Array) -> Classification:
        self._check_labels(len(values))
        if np.isnan(values).any():
            raise InferenceError(f"the model gave NaN on {self.backend_name} in {self.precision}")
        scores = _activate(values.astype(np.float64), self._options.activation)
        ids = np.argsort(-scores, kind="stable")[: self._options.top_k].tolist()
        labels = [self._labels[index] if self._labels else str(index) for index in ids]
        return Classification(ids, scores[ids].tolist(), labels, self._options.channel_order)

    def _check_labels(self, classes: int) -> None:
        if self._labels is not None and len(self._labels) != classes:
            raise SettingError(("labels",), f"there are {len(self._labels)} labels for {classes} classes")


def image_input(inputs: Sequence[TensorInfo], preprocess: Preprocessor) -> TensorInfo:
    """The model's one input, checked against what preprocessing makes."""
    shape = inputs[0].shape or (-1,) * 4 if len(inputs) == 1 else ()
    if len(shape) != 4 or shape[1] not in (3, -1):
        raise ModelError(
            f"this task needs one input of shape [batch, 3, height, width], got {', '.join(map(str, inputs))}"
        )
    if (size := preprocess.size) and not inputs[0].accepts((shape[0], 3, *size)):
        raise SettingError(("preprocess",), f"the steps give {list(size)}, and the model takes {inputs[0]}")
    return inputs[0]


def example_image() -> Image.Image:
    """Smooth patches of colour, which move a network's outputs as a photo would."""
    patches = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    return Image.fromarray(patches).resize((640, 480), Image.Resampling.BICUBIC)


def _activate(values: Array, activation: str) -> Array:
    # The allowance covers a softmax that was computed in 16 bits.
    if activation == "none" or (activation == "auto" and values.min() >= 0 and abs(values.sum() - 1) < 0.02):
        return values
    if activation == "sigmoid" or (activation == "auto" and len(values) == 1):
        return np.asarray(0.5 * (1 + np.tanh(values / 2)))
    raised = np.exp(values - values.max())
    scores: Array = raised / raised.sum()
    return scores
