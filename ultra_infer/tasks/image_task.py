"""What the tasks that take a picture share: reading ahead, and batching."""

import itertools
from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from PIL import Image

from ultra_infer.base.errors import InferenceError, InputError, ModelError
from ultra_infer.base.settings import SettingError, StrictModel
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array, TensorInfo, dtype_kind
from ultra_infer.media.image import ChannelOrder, ImageLike, read_image
from ultra_infer.media.preprocess import Placement, Preprocessor
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.tasks.task import MAIN, ItemError, Result, Task

Ready = TypeVar("Ready")
Prepared = tuple[Array, Placement]

DEFAULT_BATCH_SIZE = 8
_PIXELS_IN_A_BATCH = 2**21
"""Without a `batch_size`, large inputs go in smaller batches, as the engine's memory grows with their area."""
_BESIDE_THE_PICTURE: dict[str, Callable[[Placement], object]] = {
    "scale_factor": lambda placed: placed.scale[::-1],
    "im_shape": lambda placed: np.rint(placed.scale * placed.picture)[::-1],
    "pixel_mask": lambda placed: np.ones(placed.input[::-1]),
}


class ImageOptions(StrictModel):
    channel_order: ChannelOrder = "bgr"
    """The order of an image that is given as an array."""
    reduce_jpeg: bool = False
    """Whether a JPEG that is far larger than the model's input is decoded at a half, a quarter or an eighth."""


def read_ahead(
    read: Callable[[ImageLike], Ready], images: Iterable[ImageLike], ahead: int
) -> Iterator[Ready | Exception]:
    """In order. Another thread decodes the next ones while the caller works."""
    remaining = iter(images)
    pool, waiting = ThreadPoolExecutor(1, "ultra-infer-decode"), deque[Future[Ready]]()
    try:
        while True:
            waiting.extend(pool.submit(read, image) for image in itertools.islice(remaining, ahead + 1 - len(waiting)))
            if not waiting:
                return
            try:
                yield waiting.popleft().result()
            except InputError as error:
                yield error
    finally:
        pool.shutdown(cancel_futures=True)


def example_image() -> Image.Image:
    """Smooth patches of colour, which move a network's outputs as a photo would."""
    patches = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    return Image.fromarray(patches).resize((640, 480), Image.Resampling.BICUBIC)


class ImageTask(Task[ImageLike, Result]):
    """One graph, which takes preprocessed pictures."""

    takes = "image"

    def __init__(
        self,
        graphs: GraphSet,
        preprocess: Preprocessor,
        options: ImageOptions,
        batch_size: int | None,
        shapes: Mapping[str, ShapeRange],
    ) -> None:
        signature = graphs.signature(MAIN)
        self._outputs, self._preprocess, self._reading = signature.outputs, preprocess, options
        self._extras = [info for info in signature.inputs if info.name in _BESIDE_THE_PICTURE]
        own = [i for i in signature.inputs if i not in self._extras and i.name not in graphs.host_tensors]
        self._input = _image_input(own, preprocess)
        allowed, stated = shapes.get(self._input.name), (self._input.shape or (-1,))[0]
        self._least_rows = max(stated, allowed.min[0] if allowed else 1)
        height, width = preprocess.size or (1024, 1024)
        usual = min(max(_PIXELS_IN_A_BATCH // (height * width), 1), DEFAULT_BATCH_SIZE)
        most = stated if stated > 0 else allowed.max[0] if allowed else batch_size or usual
        super().__init__(graphs, max(min(batch_size or usual, most), self._least_rows))
        self._trial_rows = allowed.opt[0] if allowed else 1

    def load(self) -> None:
        self._graphs.load({MAIN: self._feed([self._prepare(example_image())] * self._trial_rows)})

    def predict(self, image: ImageLike, /) -> Result:
        prepared = self._prepare(image)
        return self._finish(self._run([prepared])[0], prepared[1])

    def example(self) -> ImageLike:
        return example_image()

    def raw_outputs(self, image: ImageLike, /) -> list[Array]:
        return self._run([self._prepare(image)])[0]

    @abstractmethod
    def _finish(self, outputs: list[Array], placed: Placement) -> Result:
        """`outputs` are one picture's."""

    def _rows(self, outputs: list[Array], count: int) -> list[list[Array]]:
        for info, output in zip(self._outputs, outputs, strict=True):
            if output.shape[:1] != (count,) and count > 1:
                raise ModelError(f"the output {info.name!r} has no row for each picture. Set batch_size to 1.")
        return [[out[row] if out.shape[:1] == (count,) else out for out in outputs] for row in range(count)]

    def _predict_all(self, items: Iterable[ImageLike]) -> Generator[Result | Exception]:
        ready = read_ahead(self._prepare, items, self.batch_size)
        with self._graphs.loop(MAIN):
            while batch := list(itertools.islice(ready, self.batch_size)):
                results: list[Result | Exception | Prepared] = list(batch)
                alike = defaultdict[object, dict[int, Prepared]](dict)
                for index, one in enumerate(batch):
                    if not isinstance(one, Exception):
                        alike[one[0].shape][index] = one
                for group in alike.values():
                    for index, result in zip(group, self._finish_all(list(group.values())), strict=True):
                        results[index] = result
                yield from results  # type: ignore[misc]

    def _finish_all(self, group: list[Prepared]) -> list[Result | Exception]:
        try:
            return [self._finish(row, placed) for row, (_, placed) in zip(self._run(group), group, strict=True)]
        except ItemError as error:
            return [error] if len(group) == 1 else [self._finish_all([one])[0] for one in group]

    def _prepare(self, image: ImageLike) -> Prepared:
        needed = self._preprocess.needed if self._reading.reduce_jpeg else None
        return self._preprocess(read_image(image, self._reading.channel_order, needed))

    def _feed(self, group: Sequence[Prepared]) -> dict[str, Array]:
        rows = [*group, *[group[-1]] * (self._least_rows - len(group))]
        pixels = rows[0][0][None] if len(rows) == 1 else np.stack([pixels for pixels, _ in rows])
        feed = {self._input.name: pixels.astype(self._input.dtype, copy=False)}
        for info in self._extras:
            feed[info.name] = np.array([_BESIDE_THE_PICTURE[info.name](placed) for _, placed in rows], info.dtype)
        return feed

    def _run(self, group: Sequence[Prepared]) -> list[list[Array]]:
        outputs = self._graphs.run(MAIN, self._feed(group))
        return self._rows(outputs, max(len(group), self._least_rows))[: len(group)]

    def _check_finite(self, values: Array) -> None:
        if np.isnan(values).any():
            raise InferenceError(f"the model gave NaN on {self.backend_name} in {self.precision}")


def _image_input(inputs: Sequence[TensorInfo], preprocess: Preprocessor) -> TensorInfo:
    """The model's picture input, checked against what preprocessing makes."""
    shape = list(inputs[0].shape or (-1,) * 4) if len(inputs) == 1 else []
    last = preprocess.layout.axes == "nhwc"
    if len(shape) != 4 or shape[3 if last else 1] not in (3, -1):
        wanted, other = ("height, width, 3", "nchw") if last else ("3, height, width", "nhwc")
        mend = f" Add the step `layout: {{axes: {other}}}`." if len(shape) == 4 and 3 in shape[1::2] else ""
        raise ModelError(
            f"this task needs one input of shape [batch, {wanted}], got {', '.join(map(str, inputs))}.{mend}"
        )
    if (size := preprocess.size) and not inputs[0].accepts((shape[0], *size, 3) if last else (shape[0], 3, *size)):
        raise SettingError(("preprocess",), f"the steps give {list(size)}, and the model takes {inputs[0]}")
    if preprocess.normalizes and dtype_kind(inputs[0].dtype) != "float":
        raise SettingError(("preprocess",), f"normalize gives floats, and the model takes {inputs[0]}. Remove it.")
    return inputs[0]


class Labels:
    """Class names. Without them, a class is called by its number."""

    def __init__(self, names: Sequence[str] | None) -> None:
        self.names = names

    def check(self, classes: int) -> None:
        if self.names is not None and len(self.names) != classes:
            raise SettingError(("labels",), f"there are {len(self.names)} labels for {classes} classes")

    def of(self, ids: Sequence[int]) -> list[str]:
        if self.names is not None and max(ids, default=0) >= len(self.names):
            raise SettingError(("labels",), f"there are {len(self.names)} labels, and the model gave class {max(ids)}")
        return [self.names[index] if self.names else str(index) for index in ids]
