"""This module rewrites the layers of an encoder into the CPU kernels that are fastest on many tokens."""

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement, integer_projection, replace_nodes
from ultra_infer_ort import engine
from ultra_infer_ort.lowering import NewNodes, finish_fusion

_ZERO_POINT = np.uint8(128)
_LARGEST_LEVEL = 127
_SMALLEST_SCALE = 1e-20
"""This keeps a token whose features are all zero from being divided by zero."""
_OPSET_WITH_AXES_AS_INPUT = 18


def lower_encoder(graph: ui.Graph, round_activations: bool) -> ui.Graph:
    """Return the graph with flash attention where that applies, and with `round_activations` integer products."""
    operators = {node.op_type for node in graph.model.graph.node}
    lowered = graph
    if "Attention" in operators:
        lowered = replace_nodes(lowered, _use_flash_attention)
    if round_activations and "DequantizeLinear" in operators:
        lowered = _use_integer_products(lowered)
    return graph if lowered is graph else finish_fusion(lowered)


def _use_flash_attention(node: Node) -> NewNodes:
    """Turn an Attention without a mask into MultiHeadAttention, which never holds all the scores at once."""
    if node.op_type != "Attention" or node.domain or len(node.proto.input) != 3 or len(node.proto.output) != 1:
        return None
    attributes = {attribute.name for attribute in node.proto.attribute}
    if attributes != {"q_num_heads", "kv_num_heads"} or node.dtype(0) != "float32":
        return None
    heads = node.attribute("q_num_heads")
    if heads != node.attribute("kv_num_heads") or any(len(node.shape(index) or ()) != 3 for index in range(3)):
        return None
    new = Replacement(node)
    return new.giving(new.op("MultiHeadAttention", *node.proto.input, domain=engine.OWN_DOMAIN, num_heads=heads))


def _use_integer_products(graph: ui.Graph) -> ui.Graph:
    """Multiply by int8 weights in integers. Each token has its own scale, so no other text of a batch changes it."""
    main_nodes = {node.output[0] for node in graph.model.graph.node if node.output}
    rounded_inputs: dict[str | None, tuple[str, str]] = {}

    def rewrite(node: Node) -> NewNodes:
        projection = integer_projection(node)
        if projection is None or node.stem not in main_nodes or node.opset < _OPSET_WITH_AXES_AS_INPUT:
            return None
        new = Replacement(node)
        if node.input(0) not in rounded_inputs:
            rounded_inputs[node.input(0)] = _round_by_token(new, node.input(0))
        levels, token_scales = rounded_inputs[node.input(0)]
        operands = [levels, projection.weight, np.float32(1), projection.scale, _ZERO_POINT]
        product = new.op("MatMulIntegerToFloat", *operands, domain=engine.OWN_DOMAIN)  # type: ignore[arg-type]
        return new.giving(new.op("Mul", product, token_scales))

    return replace_nodes(graph, rewrite)


def _round_by_token(new: Replacement, x: str | None) -> tuple[str, str]:
    """Write and return the activations as bytes around `_ZERO_POINT`, and the scale of each token."""
    largest = new.op("ReduceMax", new.op("Abs", x), [-1])
    scales = new.op("Add", new.op("Mul", largest, 1 / _LARGEST_LEVEL), _SMALLEST_SCALE)
    scaled = new.op("Mul", x, new.op("Reciprocal", scales))
    return new.op("QuantizeLinear", scaled, np.float32(1), _ZERO_POINT), scales
