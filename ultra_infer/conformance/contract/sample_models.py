"""This module makes the small models and inputs that several of the contract's cases share."""

import numpy as np
import onnx
import onnx.parser

from ultra_infer.ir.tensor import Array

STATIC_DOUBLER = "double (float[2, 4] x) => (float[2, 4] y) { y = Add(x, x) }"
"""A graph that doubles its input, which has a fixed shape."""

DYNAMIC_DOUBLER = "double (float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }"
"""A graph that doubles its input, which may have any number of rows."""


def parse_model(text: str, opset: int = 17, **weights: Array) -> onnx.ModelProto:
    """Return the model for a graph in ONNX's text format, with `weights` as its initialisers."""
    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    opsets = [onnx.helper.make_opsetid("", opset)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=onnx.helper.find_min_ir_version_for(opsets))


def scaling_model(factor: float, size: int = 512) -> onnx.ModelProto:
    """Return a model that multiplies its input by `factor`, through a weight matrix of `size` by `size`."""
    text = f"scaling (float[1, {size}] x) => (float[1, {size}] y) {{ y = MatMul(x, w) }}"
    return parse_model(text, w=np.eye(size, dtype=np.float32) * np.float32(factor))


def exact_floats(*shape: int, seed: int = 0) -> Array:
    """Return random multiples of a quarter, from -2 to 2. Their small sums and products are exact in any precision."""
    quarters = np.random.default_rng(seed).integers(-8, 9, shape)
    return np.asarray(quarters / 4, np.float32)
