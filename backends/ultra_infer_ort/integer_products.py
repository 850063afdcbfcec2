"""This module multiplies by weights that have one scale for each output in integers, which is fastest on a CPU.

Each token is rounded by itself, so no other token of a step, and no other text of a batch, changes its result.
"""

import numpy as np
import onnx

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement, integer_projection, replace_nodes, row_projection
from ultra_infer_ort import engine
from ultra_infer_ort.lowering import NewNodes, finish_fusion, viewed_as_bytes

_ZERO_POINT = np.uint8(128)
_LARGEST_LEVEL = 127
_LEVEL = np.float32(1 / _LARGEST_LEVEL)
_STANDARD_SCALE = np.float32(4 / _LARGEST_LEVEL)
"""Rounding normally distributed values to a byte loses least if they are clipped at about four standard deviations."""
_WIDENING_FOR_A_FIXED_SCALE = 3
"""A normalised input gets `_STANDARD_SCALE` only if the product has more than this many outputs for each input.

A scale for each token is more exact, but applying it is a pass over the outputs. That costs most in a product that
widens its input this much, which is usually an MLP's first.
"""
_OPSET_WITH_AXES_AS_INPUT = 18


def use_integer_products(graph: ui.Graph) -> ui.Graph:
    """Return the graph with its activations rounded to bytes wherever they meet such weights."""
    if not any(node.op_type == "DequantizeLinear" for node in graph.model.graph.node):
        return graph
    rewriter = _ProductRewriter(graph)
    rewritten = replace_nodes(graph, rewriter.rewrite)
    if rewritten is graph:
        return graph
    rewritten.model.graph.initializer.extend(rewriter.views.values())
    return finish_fusion(rewritten)


class _ProductRewriter:
    """Rewrites the products of one graph. Those that read one tensor share its rounding."""

    def __init__(self, graph: ui.Graph) -> None:
        self.views: dict[str, onnx.TensorProto] = {}
        """The weights that the new nodes need."""
        self._initialisers = {tensor.name: tensor for tensor in graph.model.graph.initializer}
        self._main_nodes = {node.output[0] for node in graph.model.graph.node if node.output}
        self._rounded_inputs: dict[str | None, tuple[str, str]] = {}

    def rewrite(self, node: Node) -> NewNodes:
        if node.op_type != "MatMul" or node.stem not in self._main_nodes or node.opset < _OPSET_WITH_AXES_AS_INPUT:
            return None
        new = Replacement(node)
        if by_channel := integer_projection(node):
            return new.giving(self._multiply_by_token(new, node.input(0), by_channel.weight, by_channel.scale, None))

        by_row = row_projection(node)
        if by_row is None or by_row.weight not in self._initialisers or self._initialisers[by_row.weight].int32_data:
            return None
        weight = by_row.weight
        if not by_row.is_transposed:
            # The engine frees this view once it has packed it, while an embedding's look-up goes on reading the table.
            view = viewed_as_bytes(self._initialisers[weight], by_row.shape)
            self.views[view.name] = view
            weight = new.op("Transpose", view.name, perm=[1, 0])
        outputs, inputs = by_row.shape
        if by_row.has_standard_input and outputs > _WIDENING_FOR_A_FIXED_SCALE * inputs:
            levels = new.op("QuantizeLinear", node.input(0), _STANDARD_SCALE, _ZERO_POINT)
            return new.giving(_multiply(new, levels, _STANDARD_SCALE, weight, by_row.scale, _ZERO_POINT))
        return new.giving(self._multiply_by_token(new, node.input(0), weight, by_row.scale, _ZERO_POINT))

    def _multiply_by_token(
        self, new: Replacement, x: str | None, weight: str, weight_scale: str, weight_zero: np.uint8 | None
    ) -> str:
        """Write the product with a scale for each token. The constant factor goes into the weights' scales."""
        levels, largest = self._rounded_by_token(new, x)
        return _multiply(new, levels, largest, weight, new.op("Mul", weight_scale, _LEVEL), weight_zero)

    def _rounded_by_token(self, new: Replacement, x: str | None) -> tuple[str, str]:
        """Return the activations as bytes around `_ZERO_POINT`, and the largest magnitude in each token.

        A token of zeros gets arbitrary bytes, whose product is then multiplied by zero.
        """
        if x not in self._rounded_inputs:
            largest = new.op("ReduceMax", new.op("Abs", x), [-1])
            levels = new.op("QuantizeLinear", new.op("Div", x, largest), _LEVEL, _ZERO_POINT)
            self._rounded_inputs[x] = levels, largest
        return self._rounded_inputs[x]


def _multiply(
    new: Replacement, levels: str, scale: str | np.float32, weight: str, weight_scale: str, weight_zero: np.uint8 | None
) -> str:
    """Write the integer product, whose result is in floats. `scale` is one for all tokens, or one for each."""
    operands = [levels, weight, scale, weight_scale, _ZERO_POINT, weight_zero]
    return new.op("MatMulIntegerToFloat", *operands, domain=engine.OWN_DOMAIN)
