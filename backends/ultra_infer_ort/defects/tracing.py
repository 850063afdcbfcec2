"""These functions look at a node's neighbours as ONNX Runtime's optimiser will see them.

Before it fuses nodes, the optimiser drops those that change nothing and folds constants. A rule that looked only at
direct neighbours would miss the patterns that this brings together.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any

from numpy.typing import NDArray

from ultra_infer.graph import Node

_COPIES = ("Identity", "Cast", "CastLike", "Dropout", "Expand", "Slice")
"""The optimiser drops these where they change nothing."""
_NEUTRAL_OPERANDS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
"""It also drops these, if an operand is this stored number."""

_RANK_KEEPING_OPERATORS = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Softmax", "Transpose")
_BROADCASTING_OPERATORS = ("Div", "Mul")


def source(node: Node | None, index: int, *op_types: str) -> Node | None:
    """Return the node that makes an input, past any that the optimiser may drop.

    If `op_types` are given, return None for any other operator. Calls nest, since None gives None.
    """
    producer = node.producer(index) if node else None
    while producer is not None and producer.op_type not in op_types:
        position = _passed_input(producer)
        if position is None:
            return None if op_types else producer
        producer = producer.producer(position)
    return producer


def readers(node: Node, *op_types: str) -> Iterator[tuple[Node, int]]:
    """Yield the nodes of these operators that read a node's result, past any that the optimiser may drop.

    Each comes with the position at which it reads.
    """
    for consumer, position in node.consumers():
        if consumer.op_type in op_types:
            yield consumer, position
        elif _passed_input(consumer) == position:
            yield from readers(consumer, *op_types)


def _passed_input(node: Node) -> int | None:
    """Return the position of the input that the node may pass on unchanged."""
    if node.op_type in _COPIES:
        return 0
    if node.op_type in _NEUTRAL_OPERANDS:
        for position in (1, 0):
            shape = node.stored_shape(position)
            operand = node.constant(position) if shape is not None and math.prod(shape) == 1 else None
            if operand is not None and operand.item() == _NEUTRAL_OPERANDS[node.op_type]:
                return 1 - position
    return None


def stored(node: Node, index: int) -> NDArray[Any] | None:
    """Return an input's values if the model stores them. Exporters put an Identity before a weight that is shared."""
    producer = node.producer(index)
    if producer is not None and producer.op_type == "Identity":
        return stored(producer, 0)
    return node.constant(index)


def stored_shape(node: Node, index: int) -> tuple[int, ...] | None:
    """Return an input's shape if the model stores its values, as for `stored`."""
    producer = node.producer(index)
    if producer is not None and producer.op_type == "Identity":
        return stored_shape(producer, 0)
    return node.stored_shape(index)


def stored_number(node: Node, index: int) -> float | None:
    """Return an input's value, if it is one stored number that adds no axis to a tensor that it is combined with."""
    value = stored(node, index)
    if value is None or value.size != 1 or value.ndim > 1:
        return None
    return float(value.item())


def has_several_axes(node: Node, index: int) -> bool:
    """Return whether an input is known to have two axes or more. Shapes are inferred only if nothing nearer tells."""
    producer = node.producer(index)
    if producer is not None and producer.op_type in _RANK_KEEPING_OPERATORS:
        permutation = producer.attribute("perm", ())
        return len(permutation) > 1 if permutation else has_several_axes(producer, 0)
    if producer is not None and producer.op_type in _BROADCASTING_OPERATORS and has_several_axes(producer, 0):
        return True
    shape = stored_shape(node, index) or node.shape(index)
    return shape is not None and len(shape) > 1


def may_be_empty(node: Node, index: int, axis: int | None = None) -> bool:
    """Return whether an input may have a length of zero: along one axis, or else along any."""
    shape = node.shape(index)
    if shape is None:
        return True
    lengths = shape if axis is None else shape[axis:][:1]
    return any(length < 1 for length in lengths)


def upstream(node: Node, index: int, through: Collection[str]) -> tuple[Node, int]:
    """Follow an input back through these operators. Return the last node on the way, and the position that it reads."""
    while (producer := node.producer(index)) is not None and producer.op_type in through:
        node, index = producer, 0
    return node, index


def is_size(node: Node, index: int) -> bool:
    """Return whether an input holds sizes of a tensor, which are never negative."""
    node, index = upstream(node, index, ("Cast", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze"))
    producer = node.producer(index)
    return producer is not None and producer.op_type in ("Shape", "Size")
