"""From a graph or an IR file to OpenVINO's own model, without a copy of the weights."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import is_external
from ultra_infer_openvino import engine
from ultra_infer_openvino.dtypes import DTYPES

_SMALL = 1024


def read_ir(path: Path) -> Any:
    weights = path.with_suffix(".bin")
    if not weights.is_file() and b'type="Const"' in path.read_bytes():
        raise ui.ModelError(f"the weights file {weights} is missing. Keep it beside the model.")
    return engine.core().read_model(path)


def read_graph(graph: ui.Graph, kept: list[NDArray[Any]]) -> Any:
    """OpenVINO finds external weights only beside a file. So they go in as inputs, and become constants.

    A constant does not keep its memory alive: `kept` gets what must outlive the compiled model.
    """
    if not graph.weight_files:
        return engine.core().read_model(graph.serialize())
    rest = graph.with_model(graph.copy_model())
    body = rest.model.graph
    mapped = {tensor.name: tensor for tensor in graph.model.graph.initializer if _is_mappable(tensor)}
    stored = [tensor for tensor in body.initializer if tensor.name not in mapped]
    inputs = [value for value in body.input if value.name not in mapped]
    inputs += [onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in mapped.values()]
    body.ClearField("initializer")
    body.ClearField("input")
    body.initializer.extend(stored)
    body.input.extend(inputs)
    for tensor in rest.tensors():
        if is_external(tensor):
            tensor.CopyFrom(onnx.numpy_helper.from_array(graph.array(tensor), tensor.name))
    model = engine.core().read_model(rest.serialize())
    for parameter in model.get_parameters():
        if name := next((name for name in parameter.output(0).get_names() if name in mapped), None):
            kept.append(graph.raw(mapped[name]))
            constant = _constant(kept[-1], mapped[name])
            constant.set_friendly_name(name)
            parameter.output(0).replace(constant.output(0))
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    return model


def _is_mappable(tensor: onnx.TensorProto) -> bool:
    """A small tensor may be a shape or a list of axes, whose values the converter must see."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return is_external(tensor) and dtype.name in DTYPES and int(np.prod(tensor.dims)) >= _SMALL // 8


def _constant(data: NDArray[Any], tensor: onnx.TensorProto) -> Any:
    ov = engine.module()
    kind = getattr(ov.Type, DTYPES[onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name])
    return ov.op.Constant(ov.Tensor(data, ov.Shape(list(tensor.dims)), kind), True)


def describe(port: Any) -> ui.TensorInfo:
    """An input or output of an IR model."""
    names = {theirs: ours for ours, theirs in DTYPES.items()}
    name = port.get_any_name() if port.get_names() else port.get_node().get_friendly_name()
    kind, shape = port.get_element_type().to_string(), port.get_partial_shape()
    if kind not in names:
        raise ui.UnsupportedError(f"it cannot pass {kind} in or out, which {name!r} needs")
    dims = [dim.get_length() if dim.is_static else -1 for dim in shape] if shape.rank.is_static else None
    return ui.TensorInfo(name, dims, names[kind])
