"""int8 from the engine's own quantiser, as Q/DQ nodes that any engine reads alike."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import lacks_vnni
from ultra_infer_ort import engine

_PER_CHANNEL_OPSET = 13
_WEIGHTED = ["Conv", "Gemm", "MatMul"]
_BETWEEN_CONVOLUTIONS = ["Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat"]
"""Left in floats, each costs two conversions. In a transformer they carry values that 8 bits cannot hold."""


class _Samples:
    def __init__(self, samples: Sequence[Mapping[str, NDArray[Any]]]) -> None:
        self._left = iter(samples)

    def get_next(self) -> Mapping[str, NDArray[Any]] | None:
        return next(self._left, None)


def calibrate(
    graph: ui.Graph, samples: Sequence[Mapping[str, NDArray[Any]]], spared: Collection[str], path: Path
) -> None:
    engine.module()
    from onnxruntime import quantization

    model, operators = _prepared(graph), [node.op_type for node in graph.nodes()]
    convolutional = operators.count("Conv") > operators.count("MatMul")
    logging.getLogger().addHandler(logging.NullHandler())  # Else the tool's advice is printed.
    quantization.quantize_static(
        model,
        path,
        _Samples(samples),
        op_types_to_quantize=_WEIGHTED + _BETWEEN_CONVOLUTIONS * convolutional,
        nodes_to_exclude=[node.name for node in model.graph.node if node.output[0] in spared],
        per_channel=True,
        reduce_range=lacks_vnni(),  # There, the fast kernels are exact only for weights of 7 bits.
        activation_type=quantization.QuantType.QUInt8,
        extra_options={
            "MatMulConstBOnly": True,
            "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
        },
    )
    onnx.save(_with_even_zero_points(onnx.load(path)), path)


def _prepared(graph: ui.Graph) -> onnx.ModelProto:
    """The tool takes weights only from initialisers, and some exporters write Constant nodes."""
    model = onnx.load(graph.file())
    if graph.opset < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    model.ir_version = max(model.ir_version, 7)
    for node in [node for node in model.graph.node if node.op_type == "Constant" and node.attribute[0].name == "value"]:
        model.graph.initializer.append(node.attribute[0].t)
        model.graph.initializer[-1].name = node.output[0]
        model.graph.node.remove(node)
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}.{index}"
    return model


def _with_even_zero_points(model: onnx.ModelProto) -> onnx.ModelProto:
    """Some engines add the zero point before they round. With an even one, ties still go the same way."""
    names = {node.input[2] for node in model.graph.node if node.op_type == "QuantizeLinear" and len(node.input) > 2}
    for tensor in model.graph.initializer:
        if tensor.name in names:
            zero = onnx.numpy_helper.to_array(tensor)
            tensor.CopyFrom(onnx.numpy_helper.from_array(zero - zero % 2, tensor.name))
    return model
