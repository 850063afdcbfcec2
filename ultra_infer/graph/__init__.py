"""Tools that build, inspect and rewrite ONNX graphs, whichever engine will run them.

The names listed here are public. A backend uses them to lower a graph and to repair its engine's defects.
"""

from ultra_infer.base.files import replacing
from ultra_infer.graph.attention import cached_attention
from ultra_infer.graph.builder import GraphBuilder
from ultra_infer.graph.channel_quantisation import integer_projection
from ultra_infer.graph.cutting import pruned
from ultra_infer.graph.floats import convert_floats
from ultra_infer.graph.functions import expand
from ultra_infer.graph.opsets import lower_opset
from ultra_infer.graph.packing import pack, unpack
from ultra_infer.graph.precision import float_precision, is_quantised
from ultra_infer.graph.quantising import quantised_projection
from ultra_infer.graph.rewriting import Replacement, computing_in, inline_functions, nodes_of, replace_nodes
from ultra_infer.graph.row_quantisation import row_projection
from ultra_infer.graph.saturation import SATURATION, lacks_vnni
from ultra_infer.ir.graph import subgraphs
from ultra_infer.ir.node import Node
from ultra_infer.ir.weights import WeightFile, is_external

__all__ = [
    "SATURATION",
    "GraphBuilder",
    "Node",
    "Replacement",
    "WeightFile",
    "cached_attention",
    "computing_in",
    "convert_floats",
    "expand",
    "float_precision",
    "inline_functions",
    "integer_projection",
    "is_external",
    "is_quantised",
    "lacks_vnni",
    "lower_opset",
    "nodes_of",
    "pack",
    "pruned",
    "quantised_projection",
    "replace_nodes",
    "replacing",
    "row_projection",
    "subgraphs",
    "unpack",
]
