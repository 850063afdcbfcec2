"""This module quantises a graph to int8 with ONNX Runtime's own tool, as Q/DQ nodes that every engine reads alike."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import lacks_vnni
from ultra_infer_ort import engine
from ultra_infer_ort.bias_correction import correct_biases

_PER_CHANNEL_OPSET = 13
"""The first operator set in which Q/DQ nodes take a scale for each channel."""
_PER_CHANNEL_IR_VERSION = 7
"""The IR version that came with that operator set."""

_LARGEST_OF_7_BITS, _LARGEST_OF_8_BITS = 64, 127
"""The largest level that the tool gives a weight."""

_OPERATORS_WITH_WEIGHTS = ("Conv", "Gemm", "MatMul")
_OPERATORS_BETWEEN_CONVOLUTIONS = ("Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat")


class _SampleReader:
    """Hands the samples to the tool, with the interface of its `CalibrationDataReader`."""

    def __init__(self, samples: Sequence[Mapping[str, NDArray[Any]]]) -> None:
        self._remaining = iter(samples)

    def get_next(self) -> Mapping[str, NDArray[Any]] | None:
        """Return the next sample, or None after the last."""
        return next(self._remaining, None)


def quantise_to_int8(
    graph: ui.Graph, samples: Sequence[Mapping[str, NDArray[Any]]], spared: Collection[str], path: Path
) -> None:
    """Write the graph to `path` in int8, with ranges measured on `samples`.

    The nodes that make the tensors named in `spared` stay in floats.
    """
    engine.module()
    from onnxruntime import quantization

    model = _model_for_quantiser(graph)
    has_seven_bits = lacks_vnni()  # Without VNNI, the fast kernels are exact only for weights of 7 bits.
    correct_biases(model, samples, spared, _LARGEST_OF_7_BITS if has_seven_bits else _LARGEST_OF_8_BITS)
    with _advice_unprinted():
        quantization.quantize_static(
            model,
            path,
            _SampleReader(samples),
            op_types_to_quantize=_operators_to_quantise(graph, spared),
            nodes_to_exclude=[node.name for node in model.graph.node if node.output[0] in spared],
            per_channel=True,
            reduce_range=has_seven_bits,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={
                "MatMulConstBOnly": True,
                "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
            },
        )
    quantised = onnx.load(path)
    _make_zero_points_even(quantised)
    onnx.save(quantised, path)


@contextlib.contextmanager
def _advice_unprinted() -> Iterator[None]:
    """The tool logs its advice to the root logger. If that has no handler, Python gives it one that prints."""
    handler = logging.NullHandler()
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


def _operators_to_quantise(graph: ui.Graph, spared: Collection[str]) -> list[str]:
    """Return the operators with weights and, for a convolutional network, the ones between them too.

    Left in floats, each operator between two convolutions would cost two conversions. In a transformer, the same
    operators carry values that 8 bits cannot hold.
    """
    operators = [node.op_type for node in graph.nodes() if not any(name in spared for name in node.output)]
    is_convolutional = operators.count("Conv") > operators.count("MatMul")
    if is_convolutional:
        return [*_OPERATORS_WITH_WEIGHTS, *_OPERATORS_BETWEEN_CONVOLUTIONS]
    return list(_OPERATORS_WITH_WEIGHTS)


def _model_for_quantiser(graph: ui.Graph) -> onnx.ModelProto:
    """Return the whole model in a form that the tool can quantise per channel, with a name on every node."""
    model = onnx.load(graph.file())
    if graph.opset < _PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
    model.ir_version = max(model.ir_version, _PER_CHANNEL_IR_VERSION)
    _move_constants_to_initialisers(model.graph)
    for index, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}.{index}"
    return model


def _move_constants_to_initialisers(graph: onnx.GraphProto) -> None:
    """The tool takes weights only from initialisers, and some exporters write them as Constant nodes."""
    constants = [node for node in graph.node if node.op_type == "Constant" and node.attribute[0].name == "value"]
    for node in constants:
        graph.initializer.append(node.attribute[0].t)
        graph.initializer[-1].name = node.output[0]
        graph.node.remove(node)


def _make_zero_points_even(model: onnx.ModelProto) -> None:
    """Some engines add the zero point before they round. If it is even, ties still go the same way on all of them."""
    quantisers = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    zero_point_names = {node.input[2] for node in quantisers if len(node.input) > 2}
    for tensor in model.graph.initializer:
        if tensor.name in zero_point_names:
            zero_point = onnx.numpy_helper.to_array(tensor)
            tensor.CopyFrom(onnx.numpy_helper.from_array(zero_point - zero_point % 2, tensor.name))
