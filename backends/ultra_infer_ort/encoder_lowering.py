"""This module rewrites the attention of an encoder into the CPU kernel that is fastest on many tokens."""

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement, replace_nodes
from ultra_infer_ort import engine
from ultra_infer_ort.lowering import NewNodes, finish_fusion


def lower_encoder(graph: ui.Graph) -> ui.Graph:
    """Return the graph with flash attention where that applies."""
    if not any(node.op_type == "Attention" for node in graph.model.graph.node):
        return graph
    lowered = replace_nodes(graph, _use_flash_attention)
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
