"""`ModelTask`: a user's own pre- and post-processing around one graph."""

import itertools
import logging
from collections.abc import Generator, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ultra_infer.base.errors import ConfigError, InputError, suggest
from ultra_infer.base.settings import SettingError
from ultra_infer.base.user_code import UserCodeError, failing_the_item, failing_the_load
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array, TensorInfo, dtype_kind
from ultra_infer.media.preprocess import Preprocessor
from ultra_infer.runtime.inputs import sample_inputs
from ultra_infer.tasks.batch_axis import outputs_follow_the_batch
from ultra_infer.tasks.batching import Tensors, read_ahead, row_count, row_layout, run_in_groups, run_stacked
from ultra_infer.tasks.conventions import MAIN
from ultra_infer.tasks.custom_task import CustomTask, needs_no_guard
from ultra_infer.tasks.image_settings import find_labels, find_preprocessor
from ultra_infer.tasks.input_ranges import Axis, Between, axes_of, image_axes, input_ranges
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.task import ItemError

logger = logging.getLogger(__name__)

DEFAULT_BATCH_SIZE = 8


@dataclass(frozen=True)
class _Prepared:
    """A decoded item, and the inputs that `preprocess` has made of it."""

    item: Any
    feed: Tensors


class ModelTask(CustomTask):
    """A task around one graph. Set `takes`, and write `preprocess` and `postprocess`.

    Batching, errors and closing come with it, and so does every command.
    """

    deployment_keys = ("options", "labels", "preprocess")

    inputs: list[TensorInfo]
    """What the model takes."""
    outputs: list[TensorInfo]
    """What the model gives."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._graphs = plan.graphs
        self._shapes = plan.shapes
        self.labels = find_labels(plan)

        signature = plan.graphs.signature(MAIN)
        self.inputs = [info for info in signature.inputs if info.name not in plan.graphs.host_tensors]
        self.outputs = list(signature.outputs)

        self._has_own_preprocess = type(self).preprocess is not ModelTask.preprocess
        self._image_steps = self._find_image_steps(plan)

        self._min_rows, max_rows = self._row_limits()
        takes_several_rows = max_rows != 1
        self._stacks_items = takes_several_rows and self._outputs_have_batch_axis(plan)
        batch_size = max(plan.batch_size or DEFAULT_BATCH_SIZE, self._min_rows)
        self.batch_size = min(batch_size, max_rows or batch_size)

        self._item_ranges = self._checked_expected_shapes()
        plan.graphs.expect_shapes(MAIN, self._batch_ranges())
        plan.graphs.load()

    def preprocess(self, item: Any) -> Mapping[str, Array]:
        """Return the model's inputs for one item, by name, each with a batch axis of length 1.

        By default an image goes through the deployment's `preprocess` steps, and arrays go in as they are.
        """
        if self.takes == "arrays":
            return self._with_integers_as_floats(item)
        if self._image_steps is None or self._has_own_preprocess:
            raise NotImplementedError("a task's own `preprocess` must make the model's inputs itself")
        pixels, _ = self._image_steps(item)
        return {self.inputs[0].name: pixels[None].astype(self.inputs[0].dtype, copy=False)}

    def postprocess(self, outputs: dict[str, Array], item: Any) -> Any:
        """Return one item's result from its outputs, which keep their batch axis. By default it is the outputs."""
        return outputs

    def expected_shapes(self) -> Mapping[str, Any]:
        """Return the shapes of what `preprocess` gives for one item, by name, for engines that compile for shapes.

        Each is one shape, or a range in any form that the deployment's `shapes` takes. This runs before `setup`.
        """
        return {}

    @needs_no_guard
    def predict(self, item: Any, /, **options: Any) -> Any:
        """Return the result for one item. Keywords replace the deployment's options for this call."""
        with self.using_options(options):
            prepared = self._prepare(self.decode_item(item))
            return self._finish(self._run([prepared])[0], prepared)

    def example(self) -> Any:
        """Return a made-up item, for warming up and timing. Override it if the usual one does not suit the task."""
        if self.takes == "arrays" and not self._has_own_preprocess:
            return sample_inputs(self.inputs, self._shapes) or super().example()
        return super().example()

    def raw_outputs(self, item: Any, /) -> list[Array]:
        prepared = self._prepare(self.decode_item(item))
        return list(self._run([prepared])[0].values())

    def _predict_all(self, items: Iterable[Any]) -> Generator[Any]:
        decoded = read_ahead(self.decode_item, items, self.batch_size)
        with self._graphs.loop(MAIN):
            while batch := list(itertools.islice(decoded, self.batch_size)):
                prepared = [_attempt(self._prepare, item) for item in batch]
                outputs = run_in_groups(self._run, prepared, self._batch_key)
                for item_outputs, item in zip(outputs, prepared, strict=True):
                    yield _attempt(self._finish, item_outputs, item)

    def _with_integers_as_floats(self, arrays: Tensors) -> Tensors:
        """Convert the integer arrays that are given for float inputs, since JSON cannot tell 3 from 3.0."""
        converted = dict(arrays)
        for info in self.inputs:
            array = arrays.get(info.name)
            if array is not None and array.dtype.kind in "iu" and dtype_kind(info.dtype) == "float":
                converted[info.name] = array.astype(info.dtype)
        return converted

    def _prepare(self, item: Any) -> _Prepared:
        name = f"{type(self).__name__}.preprocess"
        transformed = item
        if self._image_steps and self._has_own_preprocess:
            transformed = self._image_steps.transform(item)

        with failing_the_item(name):
            feed: object = self.preprocess(transformed)
            if not isinstance(feed, Mapping):
                names = ", ".join(info.name for info in self.inputs)
                raise UserCodeError(f"{name} must return a dict with the arrays {names}, got {type(feed).__name__}")
            # The arrays are copied, because user code may reuse one buffer for the next item of the batch.
            arrays = {input_name: np.array(value) for input_name, value in feed.items()}
        self._check_within_expected_shapes(arrays)
        return _Prepared(item, arrays)

    def _check_within_expected_shapes(self, feed: Tensors) -> None:
        """Fail an item that breaks the task's word, on every engine, so that the fault shows without an NPU too."""
        for name, allowed in self._item_ranges.items():
            if name in feed and name not in self._shapes and feed[name].shape not in allowed:
                raise InputError(
                    f"{type(self).__name__}.preprocess gave {name!r} the shape {list(feed[name].shape)}, "
                    f"and its expected_shapes allows {allowed}"
                )

    def _finish(self, outputs: Tensors, prepared: _Prepared) -> Any:
        with failing_the_item(f"{type(self).__name__}.postprocess"):
            return self.postprocess(dict(outputs), prepared.item)

    def _batch_key(self, prepared: _Prepared) -> Hashable:
        """Group items of one layout. A first axis that is longer than 1 may not be a batch axis, so those run alone."""
        return row_layout(prepared.feed) if row_count(prepared.feed) == 1 else id(prepared)

    def _run(self, group: list[_Prepared]) -> list[Tensors]:
        """Return each item's outputs. A model with a fixed batch size gets the last item again as padding."""
        feeds = [prepared.feed for prepared in group]
        padded = feeds + [feeds[-1]] * (self._min_rows - len(feeds))
        if self._stacks_items and len(padded) > 1 and row_count(feeds[0]) == 1:
            outputs = run_stacked(self._run_graph, padded)
            if outputs is not None:
                return outputs[: len(feeds)]
            # The model's declared shapes were wrong, so the outputs cannot be split between the items.
            self._stacks_items = False
        return [self._run_graph(feed) for feed in feeds]

    def _run_graph(self, feed: Tensors) -> Tensors:
        try:
            outputs = self._graphs.run(MAIN, feed)
        except InputError as error:
            if self._has_own_preprocess:
                raise InputError(f"what {type(self).__name__}.preprocess returned does not fit: {error}") from None
            raise
        return {info.name: output for info, output in zip(self.outputs, outputs, strict=True)}

    def _find_image_steps(self, plan: Plan) -> Preprocessor | None:
        """Return the steps that make the model's input, or that come before the task's own `preprocess`."""
        name = type(self).__name__
        if self.takes != "image":
            if plan.preprocess is not None:
                raise SettingError(("preprocess",), f"these steps work on images, and {name} takes {self.takes}")
            if not self._has_own_preprocess and self.takes != "arrays":
                raise ConfigError(f"{name} must define preprocess(self, item), which returns the model's inputs")
            return None

        if not self._has_own_preprocess:
            return find_preprocessor(plan)
        if plan.preprocess is None:
            return None
        steps = Preprocessor(plan.preprocess)
        if steps.makes_tensor:
            raise SettingError(
                ("preprocess",),
                f"{name}.preprocess takes the image that these steps give, so they cannot normalize it or set its "
                "layout. Remove those steps, or remove that method.",
            )
        return steps

    def _checked_expected_shapes(self) -> dict[str, ShapeRange]:
        """Return what `expected_shapes` says, as ranges, after checking it against the model."""
        method = f"{type(self).__name__}.expected_shapes"
        with failing_the_load(method):
            stated = dict(self.expected_shapes())

        inputs = {info.name: info for info in self.inputs}
        ranges = {}
        for name, value in stated.items():
            if name not in inputs:
                raise ConfigError(f"{method}: the model has no input {name!r}. {suggest(name, inputs)}")
            try:
                allowed = ShapeRange.parse(value)
            except ConfigError as error:
                raise ConfigError(f"{method}: {name}: {error}") from None
            if allowed.min[:1] != allowed.max[:1]:
                raise ConfigError(f"{method}: {name}: one item's first axis has one size. batch_size sets a batch's.")
            declared = inputs[name].shape
            batch_axis = declared[:1] if declared else allowed.min[:1]  # A fixed batch size is reached by padding.
            if not all(inputs[name].accepts((*batch_axis, *shape[1:])) for shape in (allowed.min, allowed.max)):
                raise ConfigError(f"{method}: {allowed} does not fit the model's input {inputs[name]}")
            ranges[name] = allowed
        return ranges

    def _batch_ranges(self) -> dict[str, ShapeRange]:
        """Return the ranges that a run's inputs stay in, as far as the task or its image steps tell them."""
        item_axes: dict[str, list[Axis]] = {name: axes_of(allowed) for name, allowed in self._item_ranges.items()}
        if self._image_steps is not None and not self._has_own_preprocess:
            item_axes.setdefault(self.inputs[0].name, [Between(1, 1, 1), *image_axes(self._image_steps)])

        has_one_row = all(axes[:1] == [Between(1, 1, 1)] for axes in item_axes.values())
        if not (self._stacks_items and has_one_row):
            return input_ranges(self.inputs, item_axes)
        rows = Between(self._min_rows, self._min_rows, self.batch_size)
        return input_ranges(self.inputs, {name: [rows, *axes[1:]] for name, axes in item_axes.items()})

    def _outputs_have_batch_axis(self, plan: Plan) -> bool:
        """Tell whether a batch's outputs can be split between its items, and log it if they cannot."""
        if outputs_follow_the_batch(plan.runtime_options.values(), self.inputs, self.outputs):
            return True
        logger.info("%s runs items one by one: its outputs are not known to have the batch axis", self.task)
        return False

    def _row_limits(self) -> tuple[int, int | None]:
        """Return the fewest and the most rows that the model takes in a run. The most is None if it is unlimited."""
        min_rows = 1
        limits = []
        for info in self.inputs:
            allowed = self._shapes.get(info.name)
            if info.shape == ():
                limits.append(1)
            elif info.shape and info.shape[0] > 0:
                min_rows = max(min_rows, info.shape[0])
                limits.append(info.shape[0])
            elif allowed and allowed.max:
                min_rows = max(min_rows, allowed.min[0])
                limits.append(max(allowed.max[0], 1))
        return min_rows, min(limits, default=None)


def _attempt(step: Any, value: Any, *arguments: Any) -> Any:
    """Return `step(value, *arguments)`, or the error of an item that fails here or has failed before."""
    if isinstance(value, Exception):
        return value
    try:
        return step(value, *arguments)
    except ItemError as error:
        return error
