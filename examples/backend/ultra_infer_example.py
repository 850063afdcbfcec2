"""This is the smallest complete backend: the four required methods, here on a plain ONNX Runtime session.

The entry point in pyproject.toml makes it available as `backend="example"`.
"""

import os
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class ExampleBackend(ui.Backend):
    """Runs one model on the CPU."""

    def init(self, option: ui.RuntimeOption) -> None:
        """Load the option's graph into the engine."""
        import onnxruntime  # It is imported here, so that this module also imports where the engine is missing.

        graph = option.graph()
        self._inputs = graph.inputs
        self._outputs = graph.outputs

        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads = option.threads
        self._session = onnxruntime.InferenceSession(graph.file(), session_options)

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Run the model, and return new arrays in the order of its outputs."""
        return list(self._session.run(None, dict(inputs)))

    def get_input_infos(self) -> list[ui.TensorInfo]:
        """Return the model's inputs, in order."""
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        """Return the model's outputs, in order."""
        return self._outputs
