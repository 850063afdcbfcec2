"""The three ways in which a compiled model takes its input shapes.

They may be static, or be one of a list of "gears" (ACL's word for the shapes that a model was compiled for), or lie
within ranges. Each way has its own ACL calls for setting the shapes of a run, and for reading those of the outputs.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

import ultra_infer as ui
from ultra_infer_ascend.buffers import Npu
from ultra_infer_ascend.constants import ACL_FORMAT_ND
from ultra_infer_ascend.dtypes import DTYPES

Shape = tuple[int, ...]
Gear = tuple[Shape, ...]
"""The shape of every input, in the model's order."""

_RESERVED_INDEX = -1
"""ACL's queries about gears have an index parameter that is reserved, and always gets this value."""


@dataclass(frozen=True)
class ModelHandles:
    """What ACL needs to be told in a call about a loaded model, together with that model's inputs and outputs."""

    npu: Npu
    model_id: int
    description: int
    inputs: Sequence[ui.TensorInfo]
    """These do not include the input that selects a gear."""
    outputs: Sequence[ui.TensorInfo]


class ShapeMode(Protocol):
    """The steps of a run that depend on how the model takes its shapes. `shapes` are the inputs', in order."""

    def check_input_shapes(self, shapes: Sequence[Shape]) -> None:
        """Raise `InputError` if the model was not compiled for these shapes."""

    def set_input_shapes(self, dataset: int, shapes: Sequence[Shape], cleanup: ExitStack) -> None:
        """Set the shapes on the dataset of a run's inputs. `cleanup` is closed after the run."""

    def output_shape(self, dataset: int, index: int) -> Shape:
        """Return the shape that an output had in the last run, whose dataset of outputs is given."""


def detect_shape_mode(model: ModelHandles, has_gears: bool) -> ShapeMode:
    """Return the mode that the model was compiled in."""
    if has_gears:
        return _read_batch_gears(model) or _read_image_size_gears(model) or _read_dim_gears(model)
    if all(info.is_static for info in (*model.inputs, *model.outputs)):
        return StaticShapes(model)
    return RangedShapes(model)


class StaticShapes:
    """The `ShapeMode` of a model whose inputs and outputs each have one shape."""

    def __init__(self, model: ModelHandles) -> None:
        self._model = model

    def check_input_shapes(self, shapes: Sequence[Shape]) -> None:
        """Refuse any shape but the compiled one."""
        for info, shape in zip(self._model.inputs, shapes, strict=True):
            if not info.accepts(shape):
                raise ui.InputError(f"the model was compiled for {info}, got {list(shape)}")

    def set_input_shapes(self, dataset: int, shapes: Sequence[Shape], cleanup: ExitStack) -> None:
        """Do nothing, because ACL knows the shapes."""

    def output_shape(self, dataset: int, index: int) -> Shape:
        """Return the compiled shape."""
        return self._model.outputs[index].shape or ()


class GearedShapes:
    """The `ShapeMode` of a model that was compiled for a list of gears."""

    def __init__(
        self, model: ModelHandles, select_function: str, arguments_by_gear: Mapping[Gear, tuple[object, ...]]
    ) -> None:
        """`select_function` names the ACL call that selects a gear. Its last arguments differ from gear to gear."""
        self._model = model
        self._select_function = select_function
        self._arguments_by_gear = arguments_by_gear

    def check_input_shapes(self, shapes: Sequence[Shape]) -> None:
        """Refuse shapes that are not a gear, and list the gears."""
        if tuple(shapes) not in self._arguments_by_gear:
            gears = "; ".join(self._format_dynamic_inputs(gear) for gear in self._arguments_by_gear)
            raise ui.InputError(
                f"the model has no gear for {self._format_dynamic_inputs(shapes)}. Its gears are: {gears}"
            )

    def set_input_shapes(self, dataset: int, shapes: Sequence[Shape], cleanup: ExitStack) -> None:
        """Select the gear, through the extra input that follows the caller's."""
        gear_input_index = len(self._model.inputs)
        arguments = self._arguments_by_gear[tuple(shapes)]
        self._model.npu.call(self._select_function, self._model.model_id, dataset, gear_input_index, *arguments)

    def output_shape(self, dataset: int, index: int) -> Shape:
        """Return the output's shape in the gear that was last selected."""
        answer = self._model.npu.call("mdl.get_cur_output_dims", self._model.description, index)
        return tuple(answer["dims"])

    def _format_dynamic_inputs(self, shapes: Sequence[Shape]) -> str:
        inputs = zip(self._model.inputs, shapes, strict=True)
        return ", ".join(f"{info.name} {list(shape)}" for info, shape in inputs if not info.is_static)


class RangedShapes:
    """The `ShapeMode` of a model whose dynamic dimensions each take any size within a range."""

    def __init__(self, model: ModelHandles) -> None:
        self._model = model
        self._library = model.npu.library
        self._input_ranges = [self._read_ranges(index) for index in range(len(model.inputs))]

    def check_input_shapes(self, shapes: Sequence[Shape]) -> None:
        """Refuse a shape that lies outside its input's range."""
        for info, shape, ranges in zip(self._model.inputs, shapes, self._input_ranges, strict=True):
            for size, (low, high) in zip(shape, ranges, strict=False):
                is_bounded = high >= 0  # ACL gives -1 for an open upper end.
                if is_bounded and not low <= size <= high:
                    raise ui.InputError(
                        f"the input {info.name!r} has shape {list(shape)}, "
                        f"outside the model's range of {_format_ranges(ranges)}"
                    )

    def set_input_shapes(self, dataset: int, shapes: Sequence[Shape], cleanup: ExitStack) -> None:
        """Attach a tensor description with its shape to each input."""
        for index, (info, shape) in enumerate(zip(self._model.inputs, shapes, strict=True)):
            acl_dtype = DTYPES[info.dtype.name]
            tensor_desc = self._library.call_for_handle("create_tensor_desc", acl_dtype, list(shape), ACL_FORMAT_ND)
            cleanup.callback(self._library.acl.destroy_tensor_desc, tensor_desc)
            self._library.call("mdl.set_dataset_tensor_desc", dataset, tensor_desc, index)

    def output_shape(self, dataset: int, index: int) -> Shape:
        """Read the shape from the tensor description that the run has attached to the output."""
        tensor_desc = self._library.call_for_handle("mdl.get_dataset_tensor_desc", dataset, index)
        rank = self._library.acl.get_tensor_desc_num_dims(tensor_desc)
        return tuple(self._library.call("get_tensor_desc_dim_v2", tensor_desc, axis) for axis in range(rank))

    def _read_ranges(self, input_index: int) -> Sequence[Sequence[int]]:
        """Return the lower and upper end for each axis of an input.

        Not every release of ACL has the query. Without it nothing is checked here, and ACL refuses the shape itself.
        """
        if not hasattr(self._library.acl.mdl, "get_input_dims_range"):
            return ()
        answer = self._model.npu.call("mdl.get_input_dims_range", self._model.description, input_index)
        ranges: Sequence[Sequence[int]] = answer["range"]
        return ranges


def _format_ranges(ranges: Sequence[Sequence[int]]) -> str:
    lows = [low for low, _ in ranges]
    highs = [high for _, high in ranges]
    return f"{lows} to {highs}"


def _read_batch_gears(model: ModelHandles) -> GearedShapes | None:
    """Return the gears of a model that was compiled with --dynamic_batch_size, or None for another model."""
    answer = model.npu.call("mdl.get_dynamic_batch", model.description)
    if not answer["batchCount"]:
        return None
    arguments_by_gear = {_gear_with_sizes(model, [batch]): (batch,) for batch in answer["batch"]}
    return GearedShapes(model, "mdl.set_dynamic_batch_size", arguments_by_gear)


def _read_image_size_gears(model: ModelHandles) -> GearedShapes | None:
    """Return the gears of a model that was compiled with --dynamic_image_size, or None for another model."""
    answer = model.npu.call("mdl.get_dynamic_hw", model.description, _RESERVED_INDEX)
    if not answer["hwCount"]:
        return None
    arguments_by_gear = {_gear_with_sizes(model, image_size): tuple(image_size) for image_size in answer["hw"]}
    return GearedShapes(model, "mdl.set_dynamic_hw_size", arguments_by_gear)


def _read_dim_gears(model: ModelHandles) -> GearedShapes:
    """Return the gears of a model that was compiled with --dynamic_dims."""
    count = model.npu.call("mdl.get_input_dynamic_gear_count", model.description, _RESERVED_INDEX)
    answers = model.npu.call("mdl.get_input_dynamic_dims", model.description, _RESERVED_INDEX, count)
    arguments_by_gear = {_split_by_input(model, answer["dims"]): (answer,) for answer in answers}
    return GearedShapes(model, "mdl.set_input_dynamic_dims", arguments_by_gear)


def _gear_with_sizes(model: ModelHandles, sizes: Sequence[int]) -> Gear:
    """Return the gear in which the dynamic dimensions of each input have these same sizes."""
    shapes = []
    for info in model.inputs:
        remaining = iter(sizes)
        shapes.append(tuple(next(remaining) if size < 0 else size for size in info.shape or ()))
    return tuple(shapes)


def _split_by_input(model: ModelHandles, dims: Sequence[int]) -> Gear:
    """Return the gear that ACL gives as one list, with every dimension of every input."""
    remaining = iter(dims)
    shapes = []
    for info in model.inputs:
        rank = len(info.shape or ())
        shapes.append(tuple(next(remaining) for _ in range(rank)))
    return tuple(shapes)
