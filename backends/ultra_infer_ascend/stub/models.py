"""acl.mdl."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import ultra_infer as ui
from ultra_infer_ascend.constants import GEAR_INPUT
from ultra_infer_ascend.dtypes import DTYPES
from ultra_infer_ascend.stub.compiled import Compiled, Shape, size_of
from ultra_infer_ascend.stub.machine import Calls, MisuseError, handle, status, value_and_status

_HIDDEN = ui.TensorInfo(GEAR_INPUT, (1,), np.int64)


@dataclass
class DataBuffer:
    address: int
    size: int


@dataclass
class TensorDescription:
    shape: Shape


@dataclass
class Dataset:
    buffers: list[int] = field(default_factory=list)
    shapes: dict[int, Shape] = field(default_factory=dict)
    gear: list[Shape] | None = None
    descriptions: list[int] = field(default_factory=list)
    """Those that it has handed out, and that die with it."""


@dataclass
class Description:
    model: Compiled | None = None


@dataclass
class Stream:
    pass


class Models(Calls):
    @value_and_status
    def load_from_file(self, path: str) -> int:
        self._machine.context()
        return self._machine.add(Compiled(path), owned=True)

    @status
    def unload(self, model: int) -> None:
        self._machine.remove(model, Compiled).runtime.close()

    @handle
    def create_desc(self) -> int:
        return self._machine.add(Description())

    @status
    def destroy_desc(self, description: int) -> None:
        self._machine.remove(description, Description)

    @status
    def get_desc(self, description: int, model: int) -> None:
        self._machine.get(description, Description).model = self._machine.get(model, Compiled)

    def get_num_inputs(self, description: int) -> int:
        return len(self._inputs(description))

    def get_num_outputs(self, description: int) -> int:
        return len(self._model(description).outputs)

    def get_input_name_by_index(self, description: int, index: int) -> str:
        return self._inputs(description)[index].name

    def get_output_name_by_index(self, description: int, index: int) -> str:
        return f"node:0:{self._model(description).outputs[index].name}"

    def get_input_data_type(self, description: int, index: int) -> int:
        return DTYPES.get(self._inputs(description)[index].dtype.name, -1)

    def get_output_data_type(self, description: int, index: int) -> int:
        return DTYPES.get(self._model(description).outputs[index].dtype.name, -1)

    def get_input_size_by_index(self, description: int, index: int) -> int:
        model = self._model(description)
        return model.input_size(index) if index < len(model.inputs) else size_of(_HIDDEN)

    def get_output_size_by_index(self, description: int, index: int) -> int:
        return size_of(self._model(description).outputs[index])

    @value_and_status
    def get_input_dims(self, description: int, index: int) -> dict[str, Any]:
        return _dims(self._inputs(description)[index].shape)

    @value_and_status
    def get_output_dims(self, description: int, index: int) -> dict[str, Any]:
        return _dims(self._model(description).outputs[index].shape)

    @value_and_status
    def get_cur_output_dims(self, description: int, index: int) -> dict[str, Any]:
        return _dims(self._model(description).last_shapes[index])

    @value_and_status
    def get_input_dims_range(self, description: int, index: int) -> dict[str, Any]:
        ranges = self._model(description).ranges[index]
        return {"rangeCount": len(ranges), "range": [list(ends) for ends in ranges]}

    @value_and_status
    def get_dynamic_batch(self, description: int) -> dict[str, Any]:
        return {"batchCount": len(batches := self._model(description).batches), "batch": batches}

    @value_and_status
    def get_dynamic_hw(self, description: int, reserved: int) -> dict[str, Any]:
        return {"hwCount": len(sizes := self._model(description).sizes), "hw": sizes}

    @value_and_status
    def get_input_dynamic_gear_count(self, description: int, reserved: int) -> int:
        return len(self._model(description).dims)

    @value_and_status
    def get_input_dynamic_dims(self, description: int, reserved: int, count: int) -> list[dict[str, Any]]:
        return [_dims(sum(gear, ())) for gear in self._model(description).gears[:count]]

    @handle
    def create_dataset(self) -> int:
        return self._machine.add(Dataset())

    @status
    def destroy_dataset(self, dataset: int) -> None:
        for description in self._machine.remove(dataset, Dataset).descriptions:
            self._machine.remove(description, TensorDescription)

    @value_and_status
    def add_dataset_buffer(self, dataset: int, buffer: int) -> int:
        self._machine.get(buffer, DataBuffer)
        self._machine.get(dataset, Dataset).buffers.append(buffer)
        return dataset

    @value_and_status
    def set_dataset_tensor_desc(self, dataset: int, description: int, index: int) -> int:
        self._machine.get(dataset, Dataset).shapes[index] = self._machine.get(description, TensorDescription).shape
        return dataset

    @handle
    def get_dataset_tensor_desc(self, dataset: int, index: int) -> int:
        found = self._machine.get(dataset, Dataset)
        found.descriptions.append(self._machine.add(TensorDescription(found.shapes[index])))
        return found.descriptions[-1]

    @status
    def set_dynamic_batch_size(self, model: int, dataset: int, index: int, batch: int) -> None:
        compiled = self._machine.get(model, Compiled)
        self._select(compiled, dataset, index, compiled.filled([batch]) if batch in compiled.batches else None)

    @status
    def set_dynamic_hw_size(self, model: int, dataset: int, index: int, height: int, width: int) -> None:
        compiled, size = self._machine.get(model, Compiled), [height, width]
        self._select(compiled, dataset, index, compiled.filled(size) if size in compiled.sizes else None)

    @status
    def set_input_dynamic_dims(self, model: int, dataset: int, index: int, dims: dict[str, Any]) -> None:
        compiled = self._machine.get(model, Compiled)
        matching = (gear for gear in compiled.gears if compiled.dims and _dims(sum(gear, ())) == dims)
        self._select(compiled, dataset, index, next(matching, None))

    @status
    def execute_async(self, model: int, inputs: int, outputs: int, stream: int) -> None:
        machine = self._machine
        compiled, given, taken = (
            machine.get(model, Compiled),
            machine.get(inputs, Dataset),
            machine.get(outputs, Dataset),
        )
        machine.get(stream, Stream)
        if (len(given.buffers), len(taken.buffers)) != (
            len(compiled.inputs) + bool(compiled.gears),
            len(compiled.outputs),
        ):
            raise MisuseError("a dataset does not have one buffer for each of the model's tensors")
        try:
            results = compiled.runtime.infer(
                {info.name: self._read(compiled, given, i) for i, info in enumerate(compiled.inputs)}
            )
        except ui.UltraInferError as error:
            raise MisuseError(str(error)) from error
        for number, info, result in zip(taken.buffers, compiled.outputs, results, strict=True):
            buffer = machine.get(number, DataBuffer)
            if not buffer.address and not size_of(info):
                buffer.address, buffer.size = machine.malloc(max(result.nbytes, 1)), result.nbytes
            if buffer.size < max(result.nbytes, size_of(info)):
                raise MisuseError(f"an overrun: the buffer of {info.name!r} has only {buffer.size} bytes")
            machine.view(buffer.address, buffer.size)[: result.nbytes] = result.tobytes()
        compiled.last_shapes = [result.shape for result in results]
        taken.shapes = dict(enumerate(compiled.last_shapes))

    def _read(self, compiled: Compiled, given: Dataset, index: int) -> Any:
        info, buffer = compiled.inputs[index], self._machine.get(given.buffers[index], DataBuffer)
        shape = given.gear[index] if given.gear else info.shape if info.is_static else given.shapes.get(index)
        if shape is None or (compiled.gears and not given.gear):
            raise MisuseError(f"neither a gear nor a shape was set for {info.name!r}")
        if not all(
            high < 0 or low <= size <= high for size, (low, high) in zip(shape, compiled.ranges[index], strict=False)
        ):
            raise MisuseError(f"the shape of {info.name!r} is out of range")
        size = math.prod(shape) * info.dtype.itemsize
        if buffer.size < max(size, compiled.input_size(index)):
            raise MisuseError(f"an overrun: the buffer of {info.name!r} has only {buffer.size} bytes")
        return np.frombuffer(self._machine.view(buffer.address, buffer.size)[:size].tobytes(), info.dtype).reshape(
            shape
        )

    def _select(self, compiled: Compiled, dataset: int, index: int, gear: list[Shape] | None) -> None:
        if gear is None or index != len(compiled.inputs):
            raise MisuseError(f"the model has no such gear, or {index} is not the index of {GEAR_INPUT}")
        self._machine.get(dataset, Dataset).gear = gear

    def _model(self, description: int) -> Compiled:
        if (model := self._machine.get(description, Description).model) is None:
            raise MisuseError("this description has not been filled")
        return model

    def _inputs(self, description: int) -> list[ui.TensorInfo]:
        model = self._model(description)
        return [*model.inputs, _HIDDEN] if model.gears else model.inputs


def _dims(shape: Shape | None) -> dict[str, Any]:
    dims = [-2] if shape is None else list(shape)
    return {"name": "", "dimCount": len(dims), "dims": dims}
