"""ONNX tools that know no engine. Backends may use them."""

from ultra_infer.core.graph import subgraphs
from ultra_infer.core.weights import WeightFile, is_external
from ultra_infer.graph.builder import GraphBuilder
from ultra_infer.graph.floats import convert_floats, float_precision, is_quantised

__all__ = [
    "GraphBuilder",
    "WeightFile",
    "convert_floats",
    "float_precision",
    "is_external",
    "is_quantised",
    "subgraphs",
]
