"""Requests, each with its own tensors, and sharing a caller's memory with them.

OpenVINO's Python API reaches every device through host memory, so `HostBuffer` is its buffer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import pack, unpack
from ultra_infer_openvino import engine
from ultra_infer_openvino.dtypes import AS_BYTES
from ultra_infer_openvino.integers import Guard


class Requests:
    """One request for each concurrent call: two calls on one request would mix their tensors."""

    def __init__(
        self, compiled: Any, inputs: Sequence[ui.TensorInfo], outputs: Sequence[ui.TensorInfo], guards: Sequence[Guard]
    ) -> None:
        ov = engine.module()
        self._outputs = outputs
        self._ports, self._guards = ports_of(compiled, [info.name for info in inputs]), guards
        self._as_bytes = any(info.dtype.name in AS_BYTES for info in (*inputs, *outputs))
        self._compiled, self._tensor = compiled, ov.Tensor
        self._idle = [compiled.create_infer_request()]
        # The method under the Python wrapper, whose dispatch takes longer than a small model does.
        self._infer = ov._pyopenvino.InferRequest.infer

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Returns copies: the request reuses its own on the next call."""
        shared, request = self._share(inputs), self._take()
        outputs = list(self._infer(request, shared, False, True).values())
        if self._as_bytes or len(outputs) != len(self._outputs):  # Outputs that are one tensor share a key.
            outputs = [np.array(self._output(request, port)) for port in range(len(self._outputs))]
        self._idle.append(request)  # One that failed is not used again.
        return outputs

    def run_into(self, inputs: Mapping[str, ui.Buffer], bound: Mapping[str, ui.Buffer]) -> None:
        shared = self._share({name: _on_host(buffer).array for name, buffer in inputs.items()})
        outputs = [(i, _on_host(bound[info.name])) for i, info in enumerate(self._outputs) if info.name in bound]
        request = self._take()
        own = {}
        for port, buffer in outputs:
            shape = self._compiled.output(port).get_partial_shape()
            # Given a shape that depends on the run, it would resize the tensor and leave the array behind.
            if buffer.array.size and not self._as_bytes and shape.is_static and tuple(shape.to_shape()) == buffer.shape:
                own[port] = request.get_output_tensor(port)
                request.set_output_tensor(port, self._tensor(buffer.array, True))
        self._infer(request, shared, True, True)
        for port, buffer in outputs:
            if port in own:
                request.set_output_tensor(port, own[port])
            else:
                buffer.write(self._output(request, port))
        self._idle.append(request)

    def _output(self, request: Any, port: int) -> NDArray[Any]:
        tensor, dtype = request.get_output_tensor(port), self._outputs[port].dtype
        if dtype.name in AS_BYTES:
            return unpack(tensor.data.tobytes(), dtype, list(tensor.shape))
        return tensor.data  # type: ignore[no-any-return]

    def _take(self) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            return self._compiled.create_infer_request()

    def _share(self, inputs: Mapping[str, NDArray[Any]]) -> dict[int, Any]:
        """By port. It writes to no input, but shares only C-ordered arrays that it could write to."""
        if self._guards:
            inputs = {**inputs, **{guard.name: guard(inputs[guard.name]) for guard in self._guards}}
        shared = {}
        for name, port in self._ports.items():
            array = inputs[name]
            if self._as_bytes and array.dtype.name in AS_BYTES:
                ov = engine.module()
                shared[port] = self._tensor(getattr(ov.Type, AS_BYTES[array.dtype.name]), ov.Shape(array.shape))
                shared[port].data.reshape(-1).view(np.uint8)[:] = pack(array)
            else:
                shared[port] = self._tensor(array if array.flags.carray else array.copy(), True)
        return shared


def ports_of(compiled: Any, names: Sequence[str]) -> dict[str, int]:
    """It drops an input that no node reads, and renames one that only an Identity or a Dropout reads."""
    if len(compiled.inputs) == len(names):
        return {name: index for index, name in enumerate(names)}
    ports = {}
    for index, port in enumerate(compiled.inputs):
        known = {*port.get_names(), port.get_node().get_friendly_name()}.intersection(names)
        if len(known) != 1:
            raise ui.UnsupportedError(f"it has lost the name of its input {index}")
        ports[known.pop()] = index
    return ports


def _on_host(buffer: ui.Buffer) -> ui.HostBuffer:
    if not isinstance(buffer, ui.HostBuffer):
        raise ui.InputError(f"a {type(buffer).__name__} belongs to another backend. Allocate it from this runtime.")
    return buffer
