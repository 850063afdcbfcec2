"""The four calls on ONNX's own evaluator."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import pydantic
import threadpoolctl
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import convert_floats, is_external
from ultra_infer_reference.dtypes import DTYPES


class Settings(pydantic.BaseModel):
    """There are none."""


class ReferenceBackend(ui.Backend):
    @classmethod
    def probe(cls, option: ui.RuntimeOption) -> ui.Probe:
        support = ui.DeviceSupport(precisions=("fp32", "fp16", "int8", "int4"), dtypes=DTYPES)
        return ui.Probe(onnx.__version__, {"cpu": support})

    @classmethod
    def lower(cls, graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
        return convert_floats(graph, option.precision) if option.precision in ("fp32", "fp16") else graph

    def init(self, option: ui.RuntimeOption) -> None:
        from onnx.reference import ReferenceEvaluator

        option.settings("reference", Settings)
        graph = option.graph()
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._threads, self._blas = option.threads, threadpoolctl.ThreadpoolController()
        # External weights are fed like inputs, so that they stay mapped and no protobuf has to hold them.
        self._weights = {t.name: graph.array(t) for t in graph.model.graph.initializer if is_external(t)}
        rest = graph.with_model(graph.copy_model())
        inline = [tensor for tensor in rest.model.graph.initializer if not is_external(tensor)]
        rest.model.graph.ClearField("initializer")
        rest.model.graph.initializer.extend(inline)
        for tensor in rest.tensors():
            if is_external(tensor):
                tensor.CopyFrom(onnx.numpy_helper.from_array(graph.array(tensor), tensor.name))
        self._evaluator: Any = ReferenceEvaluator(rest.model)

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        # Its operators may write to an input, or return a view of an input or a weight.
        feed = self._weights | {name: array.copy() for name, array in inputs.items()}
        with self._blas.limit(limits=self._threads), np.errstate(all="ignore"):
            results = self._evaluator.run(None, feed)
        return [np.array(r, info.dtype, order="C") for r, info in zip(results, self._outputs, strict=True)]

    def get_input_infos(self) -> list[ui.TensorInfo]:
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        return self._outputs

    def close(self) -> None:
        self._evaluator, self._weights = None, {}
