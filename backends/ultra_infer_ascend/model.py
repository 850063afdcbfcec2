"""A model on the NPU, and running it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_ascend.buffers import Npu
from ultra_infer_ascend.constants import GEAR_INPUT
from ultra_infer_ascend.dtypes import NAMES
from ultra_infer_ascend.modes import Described, mode_of

Value = NDArray[Any] | ui.DeviceBuffer

_NODE_AND_INDEX = re.compile(r".*?:[0-9]+:")
"""What atc puts before an output's name."""


class Model:
    """What it holds is freed with `stack`. Datasets last for one run, so a failed run leaves nothing behind."""

    def __init__(self, npu: Npu, path: Path, stack: ExitStack) -> None:
        self._npu, self._library = npu, npu.library
        self._id = npu.call("mdl.load_from_file", str(path))
        stack.callback(npu.call, "mdl.unload", self._id)
        description = self._library.make("mdl.create_desc")
        stack.callback(self._library.call, "mdl.destroy_desc", description)
        npu.call("mdl.get_desc", description, self._id)
        inputs, self._input_sizes = self._describe(description, "input")
        self.outputs, self._output_sizes = self._describe(description, "output")
        self.inputs = [info for info in inputs if info.name != GEAR_INPUT]
        self._mode = mode_of(Described(npu, self._id, description, self.inputs, self.outputs), inputs != self.inputs)
        self._staged = [stack.enter_context(ui.DeviceBuffer(npu, np.uint8, [size])) for size in self._input_sizes]
        self._results = [stack.enter_context(ui.DeviceBuffer(npu, np.uint8, [size])) for size in self._output_sizes]

    def run(self, inputs: Sequence[Value], targets: Mapping[int, ui.DeviceBuffer | None]) -> dict[int, NDArray[Any]]:
        """By an output's position: fills the buffers in `targets`, and returns a new array for each None."""
        shapes = [value.shape for value in inputs]
        self._mode.check(shapes)
        sent = [self._send(index, value) for index, value in enumerate(inputs)]
        sent += [(hidden.address, hidden.nbytes) for hidden in self._staged[len(inputs) :]]
        # Where it does not know an output's size, a null buffer has it allocate one during the run.
        room = [(own.address if size else 0, size) for own, size in zip(self._results, self._output_sizes, strict=True)]
        with ExitStack() as stack:
            (given, _), (taken, buffers) = self._dataset(sent, stack), self._dataset(room, stack)
            self._mode.apply(given, shapes, stack)
            try:
                self._npu.call("mdl.execute_async", self._id, given, taken, self._npu.stream)
                self._npu.call("rt.synchronize_stream", self._npu.stream)
            finally:
                addresses = [self._library.acl.get_data_buffer_addr(buffer) for buffer in buffers]
                for address, size in zip(addresses, self._output_sizes, strict=True):
                    if address and not size:
                        stack.callback(self._npu.free, self._npu.adopt(address))
            arrays = {}
            for index, target in targets.items():
                shape = self._mode.output_shape(taken, index)
                result = ui.DeviceBuffer(self._npu, self.outputs[index].dtype, shape, addresses[index], owner=self)
                if target is None:
                    arrays[index] = result.read()
                else:
                    target.resize(shape)
                    self._npu.copy(target.address, result.address, result.nbytes)
            return arrays

    def _send(self, index: int, value: Value) -> tuple[int, int]:
        """A model with gears wants room for its largest, whichever is used."""
        size, own = max(value.nbytes, self._input_sizes[index]), self._staged[index]
        if isinstance(value, ui.DeviceBuffer) and value.capacity >= size:
            return value.address, size
        own.resize([size])
        if isinstance(value, ui.DeviceBuffer):
            self._npu.copy(own.address, value.address, value.nbytes)
        else:
            own.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        return own.address, size

    def _dataset(self, memory: Sequence[tuple[int, int]], stack: ExitStack) -> tuple[int, list[int]]:
        dataset, buffers = self._library.make("mdl.create_dataset"), []
        stack.callback(self._library.call, "mdl.destroy_dataset", dataset)
        for address, size in memory:
            buffers.append(self._library.make("create_data_buffer", address, size))
            stack.callback(self._library.call, "destroy_data_buffer", buffers[-1])
            self._library.call("mdl.add_dataset_buffer", dataset, buffers[-1])
        return dataset, buffers

    def _describe(self, description: int, side: str) -> tuple[list[ui.TensorInfo], list[int]]:
        def get(what: str, *index: int) -> Any:
            return getattr(self._library.acl.mdl, f"get_{what}")(description, *index)

        infos, sizes = [], []
        for index in range(get(f"num_{side}s")):
            name, kind = get(f"{side}_name_by_index", index), get(f"{side}_data_type", index)
            if side == "output" and (prefix := _NODE_AND_INDEX.match(name)):
                name = name[prefix.end() :]
            if kind not in NAMES:
                raise ui.UnsupportedError(f"it cannot pass ACL's data type {kind} in or out, which {name!r} needs")
            dims = self._library.call(f"mdl.get_{side}_dims", description, index)["dims"]
            infos.append(ui.TensorInfo(name, None if -2 in dims else dims, NAMES[kind]))  # -2 is an unknown rank.
            sizes.append(get(f"{side}_size_by_index", index))
        return infos, sizes
