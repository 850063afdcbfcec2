"""Requests, each with its own tensors, and sharing a caller's memory with them.

OpenVINO's Python API reaches every device through host memory, so `HostBuffer` is its buffer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_openvino import engine
from ultra_infer_openvino.defects import NARROWED, check_fits


class Requests:
    """One request for each concurrent call: two calls on one request would mix their tensors."""

    def __init__(
        self, compiled: Any, inputs: Sequence[ui.TensorInfo], outputs: Sequence[ui.TensorInfo], option: ui.RuntimeOption
    ) -> None:
        ov = engine.module()
        self._outputs = outputs
        self._ports = {info.name: index for index, info in enumerate(inputs)}
        if option.model_format == ".onnx":  # It drops an input that no node reads.
            names = set(self._ports)
            self._ports = {n: i for i, port in enumerate(compiled.inputs) for n in port.get_names() & names}
        narrowed = [info.name for info in inputs if info.dtype.name in NARROWED]
        self._narrowed = [] if option.defects == "ignore" else narrowed
        self._compiled, self._tensor = compiled, ov.Tensor
        self._idle = [compiled.create_infer_request()]
        # The method under the Python wrapper, whose dispatch takes longer than a small model does.
        self._infer = ov._pyopenvino.InferRequest.infer

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Returns copies: the request reuses its own on the next call."""
        shared, request = self._share(inputs), self._take()
        results = self._infer(request, shared, False, True)
        outputs = list(results.values())
        if len(outputs) != len(request.model_outputs):
            outputs = [tensor.data.copy() for tensor in request.output_tensors]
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
            if buffer.array.size and shape.is_static and tuple(shape.to_shape()) == buffer.shape:
                own[port] = request.get_output_tensor(port)
                request.set_output_tensor(port, self._tensor(buffer.array, True))
        self._infer(request, shared, True, True)
        for port, buffer in outputs:
            if port in own:
                request.set_output_tensor(port, own[port])
            else:
                buffer.write(request.get_output_tensor(port).data)
        self._idle.append(request)

    def _take(self) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            return self._compiled.create_infer_request()

    def _share(self, inputs: Mapping[str, NDArray[Any]]) -> dict[int, Any]:
        """By port. It writes to no input, but shares only arrays that it could write to."""
        for name in self._narrowed:
            check_fits(name, inputs[name])
        shared = {}
        for name, port in self._ports.items():
            array = inputs[name]
            shared[port] = self._tensor(array if array.flags.writeable else array.copy(), True)
        return shared


def _on_host(buffer: ui.Buffer) -> ui.HostBuffer:
    if not isinstance(buffer, ui.HostBuffer):
        raise ui.InputError(f"a {type(buffer).__name__} belongs to another backend. Allocate it from this runtime.")
    return buffer
