"""Requests, each with its own tensors, and sharing a caller's memory with them.

OpenVINO's Python API reaches every device through host memory, so `HostBuffer` is its buffer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_openvino import engine


class Requests:
    """One request for each concurrent call: two calls on one request would mix their tensors."""

    def __init__(self, compiled: Any) -> None:
        ov = engine.module()
        self._compiled, self._tensor = compiled, ov.Tensor
        self._idle = [compiled.create_infer_request()]
        # The method under the Python wrapper, whose dispatch takes longer than a small model does.
        self._infer = ov._pyopenvino.InferRequest.infer

    def run(self, inputs: Mapping[int, NDArray[Any]]) -> list[NDArray[Any]]:
        """Takes arrays by port, and returns copies: the request reuses its own on the next call."""
        request = self._take()
        results = self._infer(request, self._share(inputs), False, True)
        outputs = list(results.values())
        if len(outputs) != len(request.model_outputs):
            outputs = [tensor.data.copy() for tensor in request.output_tensors]
        self._idle.append(request)  # One that failed is not used again.
        return outputs

    def run_into(self, inputs: Mapping[int, NDArray[Any]], outputs: Sequence[tuple[int, ui.HostBuffer]]) -> None:
        request = self._take()
        own = {}
        for port, buffer in outputs:
            shape = self._compiled.output(port).get_partial_shape()
            # Given a shape that depends on the run, it would resize the tensor and leave the array behind.
            if buffer.array.size and shape.is_static and tuple(shape.to_shape()) == buffer.shape:
                own[port] = request.get_output_tensor(port)
                request.set_output_tensor(port, self._tensor(buffer.array, True))
        self._infer(request, self._share(inputs), True, True)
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

    def _share(self, inputs: Mapping[int, NDArray[Any]]) -> dict[int, Any]:
        """It writes to no input, but shares only arrays that it could write to."""
        return {port: self._tensor(x if x.flags.writeable else x.copy(), True) for port, x in inputs.items()}
