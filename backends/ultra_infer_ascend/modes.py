"""How a compiled model takes its shapes: fixed, from a list of gears, or within ranges."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

import ultra_infer as ui
from ultra_infer_ascend.buffers import Npu
from ultra_infer_ascend.constants import FORMAT_ND
from ultra_infer_ascend.dtypes import DTYPES

Shape = tuple[int, ...]


class Mode(Protocol):
    def check(self, shapes: Sequence[Shape]) -> None:
        """`shapes` are those of the inputs, in order."""

    def apply(self, dataset: int, shapes: Sequence[Shape], stack: ExitStack) -> None: ...

    def output_shape(self, dataset: int, index: int) -> Shape:
        """After a run."""


@dataclass(frozen=True)
class Described:
    """A loaded model."""

    npu: Npu
    model: int
    description: int
    inputs: Sequence[ui.TensorInfo]
    outputs: Sequence[ui.TensorInfo]


class Static:
    def __init__(self, loaded: Described) -> None:
        self._loaded = loaded

    def check(self, shapes: Sequence[Shape]) -> None:
        for info, shape in zip(self._loaded.inputs, shapes, strict=True):
            if not info.accepts(shape):
                raise ui.InputError(f"the model was compiled for {info}, got {list(shape)}")

    def apply(self, dataset: int, shapes: Sequence[Shape], stack: ExitStack) -> None:
        pass

    def output_shape(self, dataset: int, index: int) -> Shape:
        return self._loaded.outputs[index].shape or ()


class Gears:
    """`gears` has, for each, the shapes of all inputs and the arguments that select it."""

    def __init__(self, loaded: Described, setter: str, gears: Sequence[tuple[list[Shape], tuple[object, ...]]]) -> None:
        self._loaded, self._setter = loaded, setter
        self._gears = {tuple(shapes): arguments for shapes, arguments in gears}

    def check(self, shapes: Sequence[Shape]) -> None:
        if tuple(shapes) not in self._gears:
            allowed = "; ".join(map(self._spell, self._gears))
            raise ui.InputError(f"the model has no gear for {self._spell(shapes)}. Its gears are: {allowed}")

    def apply(self, dataset: int, shapes: Sequence[Shape], stack: ExitStack) -> None:
        loaded = self._loaded
        loaded.npu.call(self._setter, loaded.model, dataset, len(loaded.inputs), *self._gears[tuple(shapes)])

    def output_shape(self, dataset: int, index: int) -> Shape:
        return tuple(self._loaded.npu.call("mdl.get_cur_output_dims", self._loaded.description, index)["dims"])

    def _spell(self, shapes: Sequence[Shape]) -> str:
        pairs = zip(self._loaded.inputs, shapes, strict=True)
        return ", ".join(f"{info.name} {list(shape)}" for info, shape in pairs if not info.is_static)


class Ranges:
    def __init__(self, loaded: Described) -> None:
        self._loaded, self._library = loaded, loaded.npu.library
        self._ranges: list[Sequence[Sequence[int]]] = [()] * len(loaded.inputs)
        if hasattr(self._library.acl.mdl, "get_input_dims_range"):  # Without it, ACL refuses the shape itself.
            found = (
                loaded.npu.call("mdl.get_input_dims_range", loaded.description, i) for i in range(len(loaded.inputs))
            )
            self._ranges = [one["range"] for one in found]

    def check(self, shapes: Sequence[Shape]) -> None:
        for info, shape, ranges in zip(self._loaded.inputs, shapes, self._ranges, strict=True):
            # An upper end of -1 is open.
            if any(high >= 0 and not low <= size <= high for size, (low, high) in zip(shape, ranges, strict=False)):
                span = f"{[low for low, _ in ranges]} to {[high for _, high in ranges]}"
                raise ui.InputError(
                    f"the input {info.name!r} has shape {list(shape)}, outside the model's range of {span}"
                )

    def apply(self, dataset: int, shapes: Sequence[Shape], stack: ExitStack) -> None:
        for index, (info, shape) in enumerate(zip(self._loaded.inputs, shapes, strict=True)):
            described = self._library.make("create_tensor_desc", DTYPES[info.dtype.name], list(shape), FORMAT_ND)
            stack.callback(self._library.acl.destroy_tensor_desc, described)
            self._library.call("mdl.set_dataset_tensor_desc", dataset, described, index)

    def output_shape(self, dataset: int, index: int) -> Shape:
        described = self._library.make("mdl.get_dataset_tensor_desc", dataset, index)
        rank = self._library.acl.get_tensor_desc_num_dims(described)
        return tuple(self._library.call("get_tensor_desc_dim_v2", described, axis) for axis in range(rank))


def mode_of(loaded: Described, has_gears: bool) -> Mode:
    if not has_gears:
        return Static(loaded) if all(info.is_static for info in (*loaded.inputs, *loaded.outputs)) else Ranges(loaded)
    call, description = loaded.npu.call, loaded.description

    def filled(sizes: Sequence[int]) -> list[Shape]:
        """Each input's dynamic dimensions take the same sizes."""
        rest = [iter(sizes) for _ in loaded.inputs]
        return [
            tuple(next(left) if dim < 0 else dim for dim in info.shape or ())
            for info, left in zip(loaded.inputs, rest, strict=True)
        ]

    if (found := call("mdl.get_dynamic_batch", description))["batchCount"]:
        return Gears(loaded, "mdl.set_dynamic_batch_size", [(filled([n]), (n,)) for n in found["batch"]])
    if (found := call("mdl.get_dynamic_hw", description, -1))["hwCount"]:
        return Gears(loaded, "mdl.set_dynamic_hw_size", [(filled(size), tuple(size)) for size in found["hw"]])
    count, gears = call("mdl.get_input_dynamic_gear_count", description, -1), []
    for gear in call("mdl.get_input_dynamic_dims", description, -1, count):
        sizes = iter(gear["dims"])  # Every dimension of every input, in one list.
        gears.append(([tuple(next(sizes) for _ in info.shape or ()) for info in loaded.inputs], (gear,)))
    return Gears(loaded, "mdl.set_input_dynamic_dims", gears)
