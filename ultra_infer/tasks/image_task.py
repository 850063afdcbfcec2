"""What the built-in tasks of one graph and one image share: preprocessing, reading ahead and batching."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field

from ultra_infer.base.errors import InferenceError, ModelError
from ultra_infer.base.settings import SettingError
from ultra_infer.base.user_code import UserCodeError
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array, TensorInfo, dtype_kind
from ultra_infer.media.image import ChannelOrder, ImageLike, can_be_reduced, read_image
from ultra_infer.media.preprocess import Placement, Preprocessor
from ultra_infer.sources import ultralytics
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.batching import read_ahead, run_in_groups
from ultra_infer.tasks.conventions import MAIN, Conventions
from ultra_infer.tasks.input_ranges import Axis, Between, axes_of, image_axes, input_ranges
from ultra_infer.tasks.options import Options
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.results import PICTURE_SUFFIXES
from ultra_infer.tasks.task import Result, Task
from ultra_infer.tasks.tuning import Switch, Tuning

Share = Annotated[float, Field(ge=0, le=1)]

DEFAULT_BATCH_SIZE = 8
_PIXELS_IN_A_BATCH = 2**21
"""Without a `batch_size`, large inputs go in smaller batches, as the engine's memory grows with their area."""
_ASSUMED_SIZE = (1024, 1024)
"""What an input whose size depends on the picture counts as, for choosing a batch size."""
_EXTRA_INPUTS: dict[str, Callable[[Placement], object]] = {
    "scale_factor": lambda placement: placement.scale[::-1],
    "im_shape": lambda placement: np.rint(placement.scale * placement.picture)[::-1],
    "pixel_mask": lambda placement: np.ones(placement.input[::-1]),
}
"""The inputs that some models take beside the picture, and how one picture's row of each is made."""


class ImageOptions(Options):
    channel_order: ChannelOrder = "bgr"
    """The order of an image that is given as an array."""
    reduce_jpeg: bool = False
    """Whether a JPEG that is far larger than the model's input is decoded at a half, a quarter or an eighth."""


class ImageConventions(Conventions):
    """A folder that Ultralytics has exported keeps the model's settings in a file of their own."""

    def task_files(self, folder: ModelFolder) -> list[str]:
        return [ultralytics.FILE] if ultralytics.metadata_in(folder) else []


class ImageTuning(Tuning):
    """Adds reduced JPEG decoding and static shapes to what is tried."""

    def switches(self, items: Sequence[Any], throughput: bool, options: Mapping[str, Any]) -> list[Switch]:
        return [Switch("reduce_jpeg", lossy=True)] if any(map(can_be_reduced, items)) else []

    def has_fixed_input_size(self, task: "ImageTask[Any]") -> bool:
        return task.input_size is not None

    def answer(self, task: Any, item: Any, hint: Any) -> Any:
        return task.predict(item)


@dataclass(frozen=True)
class PreparedImage:
    """One picture's input without a batch axis, and where the picture lies in it."""

    pixels: Array
    placement: Placement


class ImageTask(Task[ImageLike, Result]):
    """A task of one graph that takes preprocessed pictures. A subclass writes `_postprocess`."""

    takes = "image"
    deployment_keys: ClassVar[tuple[str, ...]] = ("options", "labels", "preprocess")
    output_suffixes: ClassVar[tuple[str, ...]] = PICTURE_SUFFIXES

    def __init__(self, plan: Plan, preprocessor: Preprocessor, options: ImageOptions) -> None:
        signature = plan.graphs.signature(MAIN)
        self._preprocessor = preprocessor
        self.options = options
        self._outputs = signature.outputs
        self._extra_inputs = [info for info in signature.inputs if info.name in _EXTRA_INPUTS]

        supplied = {*_EXTRA_INPUTS, *plan.graphs.host_tensors}
        self._input = _image_input([info for info in signature.inputs if info.name not in supplied], preprocessor)

        fixed_rows = self._input.shape[0] if self._input.shape else -1
        allowed = plan.shapes.get(self._input.name)
        self._allowed_shapes = allowed
        self._min_rows = max(fixed_rows, allowed.min[0] if allowed else 1)
        self._trial_rows = allowed.opt[0] if allowed else 1

        batch_size = plan.batch_size or _default_batch_size(preprocessor)
        if fixed_rows > 0:
            batch_size = min(batch_size, fixed_rows)
        elif allowed:
            batch_size = min(batch_size, allowed.max[0])
        super().__init__(plan.graphs, max(batch_size, self._min_rows))

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        task = cls(plan)  # type: ignore[call-arg]  # A subclass finds its own preprocessor and options.
        task.load()
        return task

    @property
    def input_size(self) -> tuple[int, int] | None:
        """The height and width that preprocessing gives, or None if they depend on the picture."""
        return self._preprocessor.size

    def load(self) -> None:
        """Load the graph. `backend: fastest` times the backends on the example."""
        self._graphs.expect_shapes(MAIN, self._input_ranges())
        try:
            trials = {MAIN: self._feed([self._prepare(self.example())] * self._trial_rows)}
        except UserCodeError:  # A custom step may well refuse a made-up picture.
            trials = {}
        self._graphs.load(trials)

    def predict(self, image: ImageLike, /, **options: Any) -> Result:
        """Return the result for one picture. Keywords replace the deployment's options for this call."""
        with self.using_options(options):
            return self._predict_together([self._prepare(image)])[0]

    def example(self) -> ImageLike:
        image: ImageLike = self.item_reader().example()
        return image

    def raw_outputs(self, image: ImageLike, /) -> list[Array]:
        return self._run([self._prepare(image)])[0]

    @abstractmethod
    def _postprocess(self, outputs: list[Array], placement: Placement) -> Result:
        """Return one picture's result from its outputs, which have no batch axis."""

    def _split_rows(self, outputs: list[Array], count: int) -> list[list[Array]]:
        """Return the outputs of each of a batch's `count` pictures."""
        has_rows = [output.shape[:1] == (count,) for output in outputs]
        if count > 1 and not all(has_rows):
            name = self._outputs[has_rows.index(False)].name
            raise ModelError(f"the output {name!r} has no row for each picture. Set batch_size to 1.")
        return [
            [output[row] if is_batched else output for output, is_batched in zip(outputs, has_rows, strict=True)]
            for row in range(count)
        ]

    def _predict_all(self, items: Iterable[ImageLike]) -> Generator[Result | Exception]:
        prepared = read_ahead(self._prepare, items, self.batch_size)
        with self._graphs.loop(MAIN):
            while batch := list(itertools.islice(prepared, self.batch_size)):
                yield from run_in_groups(self._predict_together, batch, _input_shape)

    def _predict_together(self, images: list[PreparedImage]) -> list[Result]:
        pairs = zip(self._run(images), images, strict=True)
        return [self._postprocess(outputs, image.placement) for outputs, image in pairs]

    def _prepare(self, image: ImageLike) -> PreparedImage:
        needed = self._preprocessor.needed if self.options.reduce_jpeg else None
        picture = read_image(image, self.options.channel_order, needed)
        return PreparedImage(*self._preprocessor(picture))

    def _feed(self, images: Sequence[PreparedImage]) -> dict[str, Array]:
        """Return the model's inputs. A model that needs more rows gets the last picture again as padding."""
        padding = [images[-1]] * (self._min_rows - len(images))
        rows = [*images, *padding]
        pixels = rows[0].pixels[None] if len(rows) == 1 else np.stack([row.pixels for row in rows])

        feed = {self._input.name: pixels.astype(self._input.dtype, copy=False)}
        for info in self._extra_inputs:
            make_row = _EXTRA_INPUTS[info.name]
            feed[info.name] = np.array([make_row(row.placement) for row in rows], info.dtype)
        return feed

    def _input_ranges(self) -> dict[str, ShapeRange]:
        """Return the ranges that `_feed` stays in. The other inputs follow the picture's `shapes`, if it has any."""
        axes: list[Axis]
        if self._allowed_shapes is None:
            rows = Between(self._min_rows, self._min_rows, self.batch_size)
            axes = [rows, *image_axes(self._preprocessor)]
        else:
            axes = axes_of(self._allowed_shapes)

        rows_axis = axes[0]
        size_axes = axes[1:3] if self._preprocessor.layout.axes == "nhwc" else axes[2:]
        axes_by_name = {
            self._input.name: axes,
            "scale_factor": [rows_axis, 2],
            "im_shape": [rows_axis, 2],
            "pixel_mask": [rows_axis, *size_axes],
        }
        return input_ranges([self._input, *self._extra_inputs], axes_by_name)

    def _run(self, images: Sequence[PreparedImage]) -> list[list[Array]]:
        outputs = self._graphs.run(MAIN, self._feed(images))
        rows = self._split_rows(outputs, max(len(images), self._min_rows))
        return rows[: len(images)]

    def _refuse_nan(self, values: Array) -> None:
        if np.isnan(values).any():
            raise InferenceError(f"the model gave NaN on {self.backend_name} in {self.precision}")


def _input_shape(image: PreparedImage) -> tuple[int, ...]:
    return image.pixels.shape


def _default_batch_size(preprocessor: Preprocessor) -> int:
    height, width = preprocessor.size or _ASSUMED_SIZE
    return min(max(_PIXELS_IN_A_BATCH // (height * width), 1), DEFAULT_BATCH_SIZE)


def _image_input(inputs: Sequence[TensorInfo], preprocessor: Preprocessor) -> TensorInfo:
    """Return the model's picture input, after checking it against what preprocessing makes."""
    shape: tuple[int, ...] = ()
    if len(inputs) == 1:
        shape = inputs[0].shape or (-1, -1, -1, -1)
    channels_last = preprocessor.layout.axes == "nhwc"
    channels = preprocessor.layout.channel_count

    if len(shape) != 4 or shape[3 if channels_last else 1] not in (channels, -1):
        axes = f"height, width, {channels}" if channels_last else f"{channels}, height, width"
        other_layout = "nchw" if channels_last else "nhwc"
        message = f"this task needs one input of shape [batch, {axes}], got {', '.join(map(str, inputs))}."
        if len(shape) == 4 and channels in (shape[1], shape[3]):
            message += f" Add the step `layout: {{axes: {other_layout}}}`."
        elif len(shape) == 4 and 1 in (shape[1], shape[3]):
            message += " Add the step `layout: {channels: grey}`."
        raise ModelError(message)

    image_input = inputs[0]
    size = preprocessor.size
    if size and not image_input.accepts((shape[0], *size, channels) if channels_last else (shape[0], channels, *size)):
        raise SettingError(("preprocess",), f"the steps give {list(size)}, and the model takes {image_input}")
    if preprocessor.normalizes and dtype_kind(image_input.dtype) != "float":
        raise SettingError(("preprocess",), f"normalize gives floats, and the model takes {image_input}. Remove it.")
    return image_input
