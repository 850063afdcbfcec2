"""This module measures how far rounding alone can move each output value of a graph.

A judge runs the graph many times, with noise of a few rounding errors on what each inexact node reads and writes. A
value that moves, as Floor does after Exp or ArgMax does at a near tie, gets that much more tolerance. An exact result,
such as 21 / 7, gets no noise, so a tie between exact values must still be broken as the specification says.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ultra_infer.conformance.random_graphs.case import GraphCase, declare
from ultra_infer.conformance.random_graphs.engines import Engines
from ultra_infer.conformance.random_graphs.tracing import GraphTrace, Tensors
from ultra_infer.ir.tensor import Array

Spread = Sequence[Array | None]
"""For each output of a call, how far each value moved. It is None for an output whose shape changed."""

MOVES = {
    *("Identity", "Constant", "ConstantOfShape", "Dropout", "Shape", "Size", "EyeLike", "Where", "Reshape", "Flatten"),
    *("Squeeze", "Unsqueeze", "Transpose", "Concat", "Split", "Slice", "Pad", "Tile", "Expand", "CenterCropPad"),
    *("DepthToSpace", "SpaceToDepth", "Gather", "GatherElements", "GatherND", "Compress", "ReverseSequence", "Trilu"),
    *("SplitToSequence", "SequenceAt", "ConcatFromSequence"),
}
"""The operators that compute nothing from the values that they are given."""

_EXACT = MOVES | {
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Relu", "ThresholdedRelu", "Clip", "Min", "Max", "Mod", "Range"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "IsNaN", "IsInf", "NonZero", "Unique", "OneHot"),
    *("ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "Hardmax", "TopK", "MaxPool", "GlobalMaxPool"),
}
_CORRECTLY_ROUNDED: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Cast": lambda x: x,
    "CastLike": lambda x, _: x,
}
"""These get noise only where the result had to be rounded."""
_APPROXIMATED = {
    *("Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "Mish", "Swish", "SwiGLU", "GeGLU", "Elu", "Selu", "Celu"),
    *("Sin", "Cos", "Log", "Log1p", "Expm1", "Sinh", "Asinh", "Acosh", "Atanh", "Acos", "HardSigmoid", "HardSwish"),
    *("LogSoftmax", "ReduceLogSumExp", "SoftmaxCrossEntropyLoss", "RNN", "GRU", "LSTM"),
}
"""The usual kernels for these have a small absolute error, which is a large relative one near zero."""
_MIXING = {"Resize", "GridSample", "RoiAlign", "DFT", "AffineGrid", "RNN", "GRU", "LSTM"}
"""In these, the rounding of a weight or a gate near zero brings in a little of the input's largest value."""
_NOISY_INPUTS = {"Resize": [0], "Pow": [0], "QuantizeLinear": [1], "DequantizeLinear": [], "Range": [], "OneHot": []}
"""The inputs that get noise, for the operators where that is not each one."""

_NOISE = {"fp32": 2.0**-20, "fp16": 2.0**-9, "bf16": 2.0**-6}
"""The largest relative noise. It is eight steps of float32, and two of the short types."""
_SHORT_PRECISIONS = ("fp16", "bf16")
"""At these, every tensor is rounded, the inputs and the constants too."""
_DEFAULT_EPSILON = 1e-5
_TRIALS = 64
_SHARE_FLUSHED = 0.25
"""In this share of the trials, a result within its absolute error of zero becomes exactly zero."""


@dataclass(frozen=True)
class _NoisyTensor:
    """A tensor that is replaced by `tensor * factor + offset`, both of which are new inputs of the graph."""

    name: str
    node: onnx.NodeProto
    is_result: bool
    """Whether the node writes it, or reads it."""
    label: str


def measure_spread(case: GraphCase, trace: GraphTrace, engines: Engines, precision: str | None) -> list[Spread] | None:
    """Return the spread of each call's outputs, or None if the judge cannot run the graph with noise."""
    model = case.parse()
    noisy_tensors = _insert_noise(model, trace.calls[0], precision)
    random = np.random.RandomState(0)
    feeds = []
    for feed, tensors in zip(case.feeds, trace.calls, strict=True):
        for _ in range(_TRIALS):
            noisy_feed = dict(feed)
            for noisy in noisy_tensors:
                with np.errstate(all="ignore"):
                    noisy_feed |= _draw_noise(noisy, tensors, precision, random)
            feeds.append(noisy_feed)

    noisy_case = GraphCase(model.SerializeToString(), feeds)
    for judge in (trace.judge, *engines.judges):
        run = engines.run(noisy_case, judge)
        if run.status == "answered":
            break
    else:
        return None
    spreads: list[Spread] = []
    for call, tensors in enumerate(trace.calls):
        trials = run.outputs[call * _TRIALS : (call + 1) * _TRIALS]
        outputs = enumerate(model.graph.output)
        spreads.append([_spread(tensors[info.name], [trial[place] for trial in trials]) for place, info in outputs])
    return spreads


def _insert_noise(model: onnx.ModelProto, tensors: Tensors, precision: str | None) -> list[_NoisyTensor]:
    """Change the model so that it takes noise for its float tensors, and return those."""
    noisy_tensors: list[_NoisyTensor] = []

    def takes_noise(name: str) -> bool:
        return name in tensors and tensors[name].dtype.kind == "f"

    def noise_nodes(noisy: _NoisyTensor, source: str, target: str) -> list[onnx.NodeProto]:
        noisy_tensors.append(noisy)
        array = tensors[noisy.name]
        factor, offset, scaled = (f"{noisy.label}_{part}" for part in ("factor", "offset", "scaled"))
        model.graph.input.extend(declare(name, array.dtype, [None] * array.ndim) for name in (factor, offset))
        return [
            onnx.helper.make_node("Mul", [source, factor], [scaled]),
            onnx.helper.make_node("Add", [scaled, offset], [target]),
        ]

    nodes = []
    for original in model.graph.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        if precision in _SHORT_PRECISIONS or not (_is_exact(node) or node.op_type in _CORRECTLY_ROUNDED):
            for position in _NOISY_INPUTS.get(node.op_type, range(len(node.input))):
                name = node.input[position]
                if takes_noise(name):
                    label = f"{original.output[0]}_input{position}"
                    nodes += noise_nodes(_NoisyTensor(name, original, False, label), name, label)
                    node.input[position] = label
        nodes.append(node)
        if node.op_type == "Unique":
            continue  # Noise before it changes the shape of its result, which noise after it would then not fit.
        for position, name in enumerate(original.output):
            if takes_noise(name) and node.op_type not in MOVES:
                node.output[position] = f"{name}_clean"
                nodes += noise_nodes(_NoisyTensor(name, original, True, name), f"{name}_clean", name)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return noisy_tensors


def _is_exact(node: onnx.NodeProto) -> bool:
    if node.op_type == "Resize":
        return not any(each.name == "mode" and each.s != b"nearest" for each in node.attribute)
    return node.op_type in _EXACT


def _draw_noise(noisy: _NoisyTensor, tensors: Tensors, precision: str | None, random: np.random.RandomState) -> Tensors:
    array = tensors[noisy.name]
    is_half = array.dtype == np.float16 or precision == "fp16"
    level = max(_NOISE["fp16" if is_half else "fp32"], _NOISE.get(precision or "", 0))
    factor = 1 + level * random.uniform(-1, 1, array.shape) * _was_rounded(noisy, tensors, precision)
    offset = np.full(array.shape, -0.0)
    if noisy.is_result or precision in _SHORT_PRECISIONS:
        # The sign of a zero is not specified, and a subnormal number may be flushed to zero.
        smallest = np.finfo(np.float16 if is_half else np.float32).tiny
        factor = np.where(np.abs(array) < smallest, random.choice([-1, 0, 1], array.shape), factor)
    if noisy.is_result and not _is_exact(noisy.node):
        error = level * _absolute_error_scale(noisy.node, tensors)
        if random.random_sample() < _SHARE_FLUSHED:
            factor = np.where(np.abs(array) < error, 0, factor)
        elif error:
            offset = error * random.uniform(-1, 1, array.shape)
    return {
        f"{noisy.label}_factor": np.asarray(factor, array.dtype),
        f"{noisy.label}_offset": np.asarray(offset, array.dtype),
    }


def _absolute_error_scale(node: onnx.NodeProto, tensors: Tensors) -> float:
    """Return the size of the values inside a kernel whose rounding reaches even a result near zero."""
    scale = 0.5 if node.op_type in _APPROXIMATED else 0.0
    if node.op_type in _MIXING:
        scale += float(np.abs(tensors[node.input[0]]).max(initial=0))
    if node.op_type == "InstanceNormalization":
        # A lone value is its own mean, so noise on it cancels. A kernel scales both before it subtracts them.
        x = tensors[node.input[0]]
        if math.prod(x.shape[2:]) == 1:
            epsilon = next((each.f for each in node.attribute if each.name == "epsilon"), _DEFAULT_EPSILON)
            scale += float(np.abs(x).max(initial=0)) / math.sqrt(epsilon)
    return scale


def _was_rounded(noisy: _NoisyTensor, tensors: Tensors, precision: str | None) -> Array | bool:
    """Return which of the tensor's values may carry a rounding error."""
    node, array = noisy.node, tensors[noisy.name]
    if precision in _SHORT_PRECISIONS:
        return True
    if node.op_type in _CORRECTLY_ROUNDED:
        exact = _CORRECTLY_ROUNDED[node.op_type](*(tensors[name].astype(np.longdouble) for name in node.input))
        return np.asarray(exact != array)
    if node.op_type == "QuantizeLinear":
        return np.asarray(np.frexp(array)[0] != 0.5)  # Dividing by a power of two is exact.
    return not _is_exact(node)


def _spread(clean: Array, trials: Sequence[Array]) -> Array | None:
    """Return how far each value moved. That is infinite for one that became, or stopped being, NaN or infinite."""
    if any(trial.shape != clean.shape for trial in trials):
        return None
    stacked = np.stack(trials)
    with np.errstate(all="ignore"):
        is_same = (stacked == clean) | ((stacked != stacked) & (clean != clean))
        distance = np.abs(stacked.astype(np.float64) - clean.astype(np.float64))
    return np.asarray(np.where(is_same, 0, np.where(np.isnan(distance), np.inf, distance)).max(0))
