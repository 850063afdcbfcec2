"""A decoder's attention over its cache: written in standard operators, and found again by the backends that fuse it."""

from dataclasses import dataclass

from ultra_infer.contract.state import StateSpec
from ultra_infer.graph.builder import GraphBuilder
from ultra_infer.ir.node import Node

NOWHERE = 2**30
"""The position of a key that no query may see."""


def write_positions(g: GraphBuilder, tokens: str, lengths: str, past: str) -> tuple[str, str]:
    """Those of the new tokens, [batch, new], and of all keys, [batch, past + new]. Pasts are padded at the end."""

    def counting(tensor: str, axis: int) -> str:
        return g.op("Unsqueeze", g.op("Range", 0, g.op("Gather", g.op("Shape", tensor), axis), 1), [0])

    before, old = g.op("Unsqueeze", lengths, [1]), counting(past, 2)
    new = g.op("Add", before, counting(tokens, 1))
    return new, g.op("Concat", g.op("Where", g.op("Less", old, before), old, NOWHERE), new, axis=1)


def write_mask(g: GraphBuilder, positions: str, key_positions: str, window: int | None) -> str:
    distance = g.op("Sub", g.op("Unsqueeze", positions, [1, 3]), g.op("Unsqueeze", key_positions, [1, 2]))
    causal = g.op("GreaterOrEqual", distance, 0)
    return causal if window is None else g.op("And", causal, g.op("Less", distance, window))


@dataclass(frozen=True)
class CachedAttention:
    """Causal attention over a state's keys and values, with rotary positions."""

    query: Node
    """Its RotaryEmbedding."""
    key: Node
    positions: str
    key_positions: str
    window: int | None
    """How many keys a query sees, its own included."""


def cached_attention(node: Node, spec: StateSpec) -> CachedAttention | None:
    """What an Attention node does, if it is written as above."""
    pairs = {(tensor.input, tensor.output) for tensor in spec.tensors if tensor.axis == 2}
    if node.op_type != "Attention" or not {(node.input(4), node.output(1)), (node.input(5), node.output(2))} <= pairs:
        return None
    if {attribute.name for attribute in node.proto.attribute} != {"q_num_heads", "kv_num_heads"} or node.output(3):
        return None
    mask, window = node.producer(3), None
    if mask and mask.op_type == "And" and (limit := _made_by(mask, 1, "Less")):
        size, mask = limit.constant(1), mask.producer(0)
        if size is None or mask is None or limit.input(0) != mask.input(0):
            return None
        window = int(size)
    if mask is None or mask.op_type != "GreaterOrEqual" or (least := mask.constant(1)) is None or least.any():
        return None
    distance = _made_by(mask, 0, "Sub")
    new, keys = (
        _made_by(_made_by(distance, 0, "Unsqueeze"), 0, "Add"),
        _made_by(_made_by(distance, 1, "Unsqueeze"), 0, "Concat"),
    )
    before, query, key = (
        _made_by(new, 0, "Unsqueeze"),
        _made_by(node, 0, "RotaryEmbedding"),
        _made_by(node, 1, "RotaryEmbedding"),
    )
    if not (new and keys and before and query and key) or before.input(0) != spec.lengths:
        return None
    plain = all({attribute.name for attribute in one.proto.attribute} == {"num_heads"} for one in (query, key))
    if not plain or query.proto.input[1:] != key.proto.input[1:] or not query.input(3) == keys.input(1) == new.stem:
        return None
    return CachedAttention(query, key, new.stem, keys.stem, window)


def _made_by(node: Node | None, index: int, op_type: str) -> Node | None:
    maker = node.producer(index) if node else None
    return maker if maker and maker.op_type == op_type else None
