"""This module asks a judge for the value of every tensor inside a graph."""

from dataclasses import dataclass

import onnx

from ultra_infer.conformance.random_graphs.case import GraphCase
from ultra_infer.conformance.random_graphs.engines import Engines
from ultra_infer.conformance.results import split_backends
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.tensor import Array

Tensors = dict[str, Array]
"""The inputs, the constants and the nodes' results in one call, by name."""


@dataclass(frozen=True)
class GraphTrace:
    """The tensors of each call of a case, and the judge that computed them."""

    judge: RuntimeOption
    calls: list[Tensors]


def trace_case(case: GraphCase, engines: Engines, suspect: str) -> GraphTrace | None:
    """Return the trace of the first judge that answers, or None. The backend `suspect` is asked last."""
    model = _with_every_tensor_as_output(case)
    exposed = GraphCase(model.SerializeToString(), case.feeds)
    names = [info.name for info in model.graph.output]
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for judge in sorted(engines.judges, key=lambda option: option.backend in split_backends(suspect)):
        run = engines.run(exposed, judge)
        if run.status == "answered":
            results = [dict(zip(names, outputs, strict=True)) for outputs in run.outputs]
            return GraphTrace(judge, [constants | feed | each for feed, each in zip(case.feeds, results, strict=True)])
    return None


def _with_every_tensor_as_output(case: GraphCase) -> onnx.ModelProto:
    model = case.parse()
    for info in onnx.shape_inference.infer_shapes(model).graph.value_info:
        is_output = any(output.name == info.name for output in model.graph.output)
        if info.type.HasField("tensor_type") and not is_output:
            for dim in info.type.tensor_type.shape.dim:
                dim.Clear()
            model.graph.output.append(info)
    return model
