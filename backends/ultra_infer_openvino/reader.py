"""This module turns an ONNX graph or an IR file into OpenVINO's own `Model`, without copying large weights."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import is_external
from ultra_infer_openvino import engine
from ultra_infer_openvino.control_flow import protect_results_of_branches
from ultra_infer_openvino.dtypes import DTYPES
from ultra_infer_openvino.true_division import keep_true_divisions

_MIN_MAPPED_ELEMENTS = 128
"""A smaller tensor may be a shape or a list of axes, whose values OpenVINO's converter must see."""

_NUMPY_NAMES = {openvino_name: numpy_name for numpy_name, openvino_name in DTYPES.items()}


def read_ir(path: Path) -> Any:
    """Return the model in an `.xml` file, whose weights are in the `.bin` file beside it."""
    weights_path = path.with_suffix(".bin")
    if not weights_path.is_file() and b'type="Const"' in path.read_bytes():
        raise ui.ModelError(f"the weights file {weights_path} is missing. Keep it beside the model.")
    return engine.core().read_model(path)


def port_info(port: Any) -> ui.TensorInfo:
    """Return the name, shape and type of an input or output of an IR model."""
    name = port.get_any_name() if port.get_names() else port.get_node().get_friendly_name()
    type_name = port.get_element_type().to_string()
    if type_name not in _NUMPY_NAMES:
        raise ui.UnsupportedError(f"it cannot pass {type_name} in or out, which {name!r} needs")
    shape = port.get_partial_shape()
    dims = None
    if shape.rank.is_static:
        dims = [dim.get_length() if dim.is_static else -1 for dim in shape]
    return ui.TensorInfo(name, dims, _NUMPY_NAMES[type_name])


def read_graph(graph: ui.Graph, mapped_weights: list[NDArray[Any]]) -> Any:
    """Return the graph as an OpenVINO model, whose large external weights stay memory-mapped.

    OpenVINO finds external weights only beside a model file, and this graph may have none. So the weights are
    declared as inputs for the conversion, and those inputs are then replaced by constants.

    Such a constant does not keep its memory alive. Each array is appended to `mapped_weights`, which the caller must
    keep for longer than the compiled model.
    """
    if graph.weight_files:
        model = _read_with_mapped_weights(graph, mapped_weights)
    else:
        model = engine.core().read_model(graph.serialize())
    keep_true_divisions(model, graph)
    protect_results_of_branches(model, graph)
    return model


def _read_with_mapped_weights(graph: ui.Graph, mapped_weights: list[NDArray[Any]]) -> Any:
    weights = {tensor.name: tensor for tensor in graph.model.graph.initializer if _should_be_mapped(tensor)}
    model = engine.core().read_model(_with_weights_as_inputs(graph, weights).serialize())
    for parameter in model.get_parameters():
        weight_names = [name for name in parameter.output(0).get_names() if name in weights]
        if not weight_names:
            continue
        weight = weights[weight_names[0]]
        data = graph.raw(weight)
        mapped_weights.append(data)
        parameter.output(0).replace(_shared_constant(weight, data).output(0))
        model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()
    return model


def _should_be_mapped(tensor: onnx.TensorProto) -> bool:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return is_external(tensor) and dtype.name in DTYPES and math.prod(tensor.dims) >= _MIN_MAPPED_ELEMENTS


def _with_weights_as_inputs(graph: ui.Graph, weights: Mapping[str, onnx.TensorProto]) -> ui.Graph:
    """Return a copy of the graph that refers to no file: `weights` become inputs, and other tensors are read in."""
    copy = graph.with_model(graph.copy_model())
    main_graph = copy.model.graph
    initialisers = [tensor for tensor in main_graph.initializer if tensor.name not in weights]
    inputs = [value for value in main_graph.input if value.name not in weights]
    for weight in weights.values():
        inputs.append(onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
    main_graph.ClearField("initializer")
    main_graph.ClearField("input")
    main_graph.initializer.extend(initialisers)
    main_graph.input.extend(inputs)
    for tensor in copy.tensors():
        if is_external(tensor):
            tensor.CopyFrom(onnx.numpy_helper.from_array(graph.array(tensor), tensor.name))
    return copy


def _shared_constant(weight: onnx.TensorProto, data: NDArray[Any]) -> Any:
    """Return a Constant node with the weight's name, shape and type, over `data` and not a copy of it."""
    ov = engine.module()
    numpy_name = onnx.helper.tensor_dtype_to_np_dtype(weight.data_type).name
    tensor = ov.Tensor(data, ov.Shape(list(weight.dims)), getattr(ov.Type, DTYPES[numpy_name]))
    constant = ov.op.Constant(tensor, shared_memory=True)
    constant.set_friendly_name(weight.name)
    return constant


def apply_shape_ranges(model: Any, option: ui.RuntimeOption) -> Any:
    """Reshape the model's inputs as `option.shapes` says, and return the model.

    A dimension of one size becomes static, which gives it faster kernels. Any other is left unbounded, except on an
    NPU, the only device that gains from bounds.
    """
    ov = engine.module()
    shapes = {}
    for name, shape_range in option.shapes.items():
        if not any(name in port.get_names() for port in model.inputs):
            continue
        dims = []
        for smallest, largest in zip(shape_range.min, shape_range.max, strict=True):
            is_bounded = smallest == largest or option.device_kind == "npu"
            dims.append(ov.Dimension(smallest, largest) if is_bounded else ov.Dimension())
        shapes[name] = ov.PartialShape(dims)
    if shapes:
        model.reshape(shapes)
    return model
