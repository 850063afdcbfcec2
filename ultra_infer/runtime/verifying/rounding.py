"""Tests whether rounding explains a disagreement, by shaking the judge's tensors and watching its outputs move.

A threshold, a tie in a ranking or a sum that cancels can turn the last bit of a value into a large difference. If a
little noise moves the judge's own outputs about as far as the suspect's are away, the suspect is not at fault.
"""

import itertools
from collections.abc import Callable, Collection, Mapping

import numpy as np
import onnx
from onnx import TensorProto
from onnx.helper import make_node, np_dtype_to_tensor_dtype

from ultra_infer.graph.cutting import reads, with_renamed_inputs
from ultra_infer.graph.dataflow import inferred_tensors
from ultra_infer.ir.graph import Graph, subgraphs
from ultra_infer.ir.tensor import Array, TensorInfo, dtype_kind
from ultra_infer.runtime.verifying.opinion import FAILURES
from ultra_infer.runtime.verifying.tolerance import (
    differing,
    distance,
    is_measured,
    is_reduced,
    lowest_precision,
    precision_of_dtype,
    wrong_values,
)

_NOISE = {"fp64": 1e-5, "fp32": 1e-5, "fp16": 2e-3, "bf16": 1.6e-2, "int8": 1.6e-2, "int4": 1.6e-2}
"""How far each value is moved at most, as a share of itself."""
_TIE_BREAKING_SHARE = 0.01
"""A ranking's input is also shifted by this share of the noise, since no factor separates equal zeros."""
_ALLOWED_MULTIPLE = 4
_SEEDS = (1, 2, 3)

RANKING_OPERATORS = frozenset(("ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK"))
_EXACT_OPERATOR_NAMES = """
    Abs Add And Cast CastLike Ceil Clip Compress Concat Constant ConstantOfShape DepthToSpace Div Equal Expand EyeLike
    Flatten Floor Gather GatherElements GatherND Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual Max Min
    Mod Mul Neg NonZero Not OneHot Or Pad Range Relu Reshape ReverseSequence Round Shape Sign Size Slice SpaceToDepth
    Split Squeeze Sub Tile Transpose Trilu Unsqueeze Where Xor
"""
_EXACT_OPERATORS = frozenset(_EXACT_OPERATOR_NAMES.split())
"""These move values, or round them in the one way that IEEE 754 allows. In its own types, an engine has no leeway."""
_OPERATORS_WITH_EXACT_SETTINGS = ("Resize", "Upsample", "QuantizeLinear", "DequantizeLinear")
"""Only the first input of these is data. The others are scales, which decide shapes or are not computed."""


def data_tensors(graph: Graph) -> set[str]:
    """Return the tensors that depend on the inputs' values. Noise in any other could change a shape."""
    names = {info.name for info in graph.inputs}
    for node in graph.model.graph.node:
        if node.op_type not in ("Shape", "Size") and names.intersection(reads(node)):
            names.update(node.output)
    return names


def is_rounding(
    graph: Graph,
    answer: Mapping[str, Array],
    expected: Mapping[str, Array],
    *,
    run_on_judge: Callable[[Graph], Mapping[str, Array]],
    data: Collection[str],
    precision: str,
) -> bool:
    """Return whether noise of the precision's size, in the tensors `data`, accounts for every differing output."""
    if any(array.dtype != expected[name].dtype for name, array in answer.items() if name in expected):
        return False
    spreads = [
        _Spread(name, answer[name], expected[name], precision) for name in differing(answer, expected, precision)
    ]
    tensors = _tensors_that_round(graph, data, precision)
    if not spreads or not tensors:
        return not spreads

    # Each noise is applied in both directions, so a value that is near a threshold crosses it in one of the two.
    for seed, is_reversed in itertools.product(_SEEDS, (False, True)):
        try:
            shaken = run_on_judge(_with_noise(graph, tensors, precision, seed, is_reversed))
        except FAILURES:
            continue
        for spread in spreads:
            spread.add(shaken[spread.name])
        if all(spread.covers_the_error() for spread in spreads):
            return True
    return False


class _Spread:
    """How far one output has moved under noise, at the places where the suspect's differs."""

    def __init__(self, name: str, got: Array, expected: Array, precision: str) -> None:
        self.name = name
        self._expected = expected
        self._is_measured = is_measured(expected.dtype, precision)
        self._shape_has_moved = False
        self._places = wrong_values(got, expected, precision) if got.shape == expected.shape else None
        self._error = self._distances(got)
        self._largest_move = np.zeros_like(self._error)

    def add(self, shaken: Array) -> None:
        """Take in the output of one more run with noise."""
        if shaken.shape != self._expected.shape:
            self._shape_has_moved = True
        else:
            self._largest_move = np.maximum(self._largest_move, self._distances(shaken))

    def covers_the_error(self) -> bool:
        """Return whether the moves so far are about as large as the suspect's error."""
        if self._shape_has_moved or self._places is None:
            return self._shape_has_moved
        # Infinite distances are counted apart, since a single one would decide any sum.
        is_infinite = np.isinf(self._error)
        moved_infinitely = np.isinf(self._largest_move)
        if is_infinite.sum() > _ALLOWED_MULTIPLE * (is_infinite & moved_infinitely).sum():
            return False
        finite = ~is_infinite & ~moved_infinitely
        return bool(self._error[finite].sum() <= _ALLOWED_MULTIPLE * self._largest_move[finite].sum())

    def _distances(self, array: Array) -> Array:
        if self._places is None:
            return np.zeros(0)
        values = array[self._places]
        expected = self._expected[self._places]
        distances = distance(values, expected) if self._is_measured else values != expected
        return np.asarray(distances, np.float64)


def _tensors_that_round(graph: Graph, data: Collection[str], precision: str) -> dict[str, TensorInfo]:
    """Return the float tensors that an engine may round otherwise than the judge does."""
    infos = inferred_tensors(graph) | {info.name: info for info in graph.inputs}
    floats = {name: info for name, info in infos.items() if name in data and dtype_kind(info.dtype) == "float"}
    if is_reduced(precision):
        return floats

    # An engine may compute narrow types in float32, and so skip any rounding of theirs.
    names = {name for name, info in floats.items() if is_reduced(precision_of_dtype(info.dtype))}
    for node in graph.model.graph.node:
        if node.op_type in _OPERATORS_WITH_EXACT_SETTINGS:
            names.update((node.input[0], *node.output))
        elif node.op_type not in _EXACT_OPERATORS:
            names.update((*reads(node), *node.output))
    return {name: info for name, info in floats.items() if name in names}


def _with_noise(graph: Graph, tensors: Mapping[str, TensorInfo], precision: str, seed: int, is_reversed: bool) -> Graph:
    """Return the graph with noise in each of `tensors`. The same seed gives the same noise."""
    ranked = {
        name
        for node in graph.model.graph.node
        if node.op_type in RANKING_OPERATORS or any(subgraphs(node))
        for name in reads(node)
    }
    seeds = itertools.count(seed * 100_000, 2)

    def shake(name: str, source: str, target: str) -> list[onnx.NodeProto]:
        info = tensors[name]
        size = _NOISE[lowest_precision(precision, precision_of_dtype(info.dtype))]
        return _noise_nodes(source, target, info, size, next(seeds), is_reversed, breaks_ties=name in ranked)

    shaken_inputs = {info.name: f"{info.name}/shaken" for info in graph.inputs if info.name in tensors}
    nodes = [node for name, target in shaken_inputs.items() for node in shake(name, name, target)]
    for node in graph.model.graph.node:
        copy = with_renamed_inputs(node, shaken_inputs)
        nodes.append(copy)
        for index, name in enumerate(node.output):
            if name in tensors:
                copy.output[index] = f"{name}/exact"
                nodes += shake(name, copy.output[index], name)

    model = graph.copy_model()
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return graph.with_model(model)


def _noise_nodes(
    source: str, target: str, info: TensorInfo, size: float, seed: int, is_reversed: bool, *, breaks_ties: bool
) -> list[onnx.NodeProto]:
    """Return nodes that compute `target` from `source`, with each value changed by up to `size` of itself."""
    wide_type = TensorProto.DOUBLE if info.dtype == np.float64 else TensorProto.FLOAT
    wide, factor, scaled, shift, shifted = (f"{target}/{role}" for role in ("wide", "factor", "scaled", "shift", "sum"))
    nodes = [
        make_node("Cast", [source], [wide], to=wide_type),
        make_node("RandomUniformLike", [wide], [factor], low=1 - size, high=1 + size, seed=float(seed)),
        make_node("Div" if is_reversed else "Mul", [wide, factor], [scaled]),
    ]
    if breaks_ties:
        limit = _TIE_BREAKING_SHARE * size
        nodes.append(make_node("RandomUniformLike", [wide], [shift], low=-limit, high=limit, seed=float(seed + 1)))
        nodes.append(make_node("Sub" if is_reversed else "Add", [scaled, shift], [shifted]))
    return [*nodes, make_node("Cast", nodes[-1].output, [target], to=np_dtype_to_tensor_dtype(info.dtype))]
