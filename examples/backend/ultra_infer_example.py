"""The least that a backend needs: the four calls, here on a plain ONNX Runtime session."""

import os
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class ExampleBackend(ui.Backend):
    def init(self, option: ui.RuntimeOption) -> None:
        import onnxruntime  # Here, so that the module imports where the engine is missing.

        graph, settings = option.graph(), onnxruntime.SessionOptions()
        settings.intra_op_num_threads = option.threads
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._session = onnxruntime.InferenceSession(graph.file(), settings)

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        return list(self._session.run(None, dict(inputs)))

    def get_input_infos(self) -> list[ui.TensorInfo]:
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        return self._outputs
