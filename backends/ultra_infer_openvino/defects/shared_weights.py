"""This rule covers weights that one matrix product reads as they are, and another reads transposed."""

from collections.abc import Iterator

import ultra_infer as ui
from ultra_infer.graph import Node
from ultra_infer_openvino.defects.neighbours import FLOATS
from ultra_infer_openvino.defects.writer import NewNodes, Writer

_PRODUCTS = ("Gemm", "MatMul")

_CONVERSIONS = ("Cast", "DequantizeLinear", "Identity", "Mul", "Sub", "Transpose")
"""The operators that may lie between stored weights and a product. The weights are their first input."""


def _transposes(node: Node, position: int) -> bool:
    if node.op_type == "Gemm":
        return bool(node.attribute(("transA", "transB")[position]))
    return node.op_type == "Transpose"


def _orientations(readers: list[tuple[Node, int]], is_transposed: bool) -> Iterator[bool]:
    """Yield, for each product that these readers of some weights lead to, whether it gets them transposed."""
    for reader, position in readers:
        if reader.op_type in _PRODUCTS and position < 2:
            yield is_transposed != _transposes(reader, position)
        elif reader.op_type in _CONVERSIONS and position == 0:
            yield from _orientations(reader.consumers(), is_transposed != _transposes(reader, position))


def _transposes_shared_weights(product: Node, position: int) -> bool:
    """Return whether this operand is stored weights, transposed, that another product reads as they are."""
    node = product
    is_transposed = _transposes(node, position)
    while not node.stored_type(position):
        producer = node.producer(position)
        if producer is None or producer.op_type not in _CONVERSIONS:
            return False
        node, position = producer, 0
        is_transposed ^= _transposes(node, position)
    return is_transposed and not all(_orientations(node.readers(position), is_transposed=False))


def _has_operand_to_copy(node: Node) -> bool:
    return any(_transposes_shared_weights(node, position) for position in (0, 1)) and node.dtype() in FLOATS


def negate_both_operands(node: Node) -> NewNodes:
    """Repair a matrix product, by negating both operands. The result is the same, and the weights are new ones."""
    new = Writer(node)
    first, second, *bias = node.proto.input
    return new.giving(*new.again([new.op("Neg", first), new.op("Neg", second), *bias]))


RULES = (
    ui.Defect(
        " ".join(_PRODUCTS),
        "it mixes up shared weights and their transpose",
        when=_has_operand_to_copy,
        repair=negate_both_operands,
    ),
)
