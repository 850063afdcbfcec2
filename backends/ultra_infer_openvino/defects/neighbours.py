"""This module answers the questions that several families of rules ask about a node and the nodes around it."""

from collections.abc import Collection, Iterator
from weakref import WeakSet

from ultra_infer.graph import Node

FLOATS = ("float16", "bfloat16", "float32", "float64")

MOVERS = frozenset(
    {"Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"}
    | {"Pad", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"}
)
"""The operators that select or rearrange values, and compute no new ones."""

_POST_OPERATIONS = frozenset(
    {"Abs", "Add", "BatchNormalization", "Cast", "Clip", "DequantizeLinear", "Div", "Dropout", "Elu", "Gelu"}
    | {"HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Mish", "Mul", "Neg", "Pow", "PRelu", "QuantizeLinear"}
    | {"Relu", "Round", "Sigmoid", "Softplus", "Sqrt", "Sub", "Sum", "Swish", "Tanh"}
)

_KNOWN_TO_DEPEND_ON_THE_CALL: WeakSet[Node] = WeakSet()
"""The nodes for whose result `depends_on_the_call` has returned True.

A later search stops at them. Otherwise each layer of a deep model would search all the way back to the model's inputs.
"""


def reads_floats(node: Node) -> bool:
    """Return whether the node's first input has a floating-point type, of any width."""
    return "float" in (node.dtype() or "")


def output_shape(node: Node, index: int = 0) -> tuple[int, ...] | None:
    """Return the shape of an output, with -1 for a dynamic dimension, or None if its rank is not known."""
    output_type = node.type_of(node.output(index))
    if output_type is None or not output_type.tensor_type.HasField("shape"):
        return None
    return tuple(size.dim_value if size.HasField("dim_value") else -1 for size in output_type.tensor_type.shape.dim)


def producer_type(node: Node, position: int = 0) -> str | None:
    """Return the operator that computes an input, or None if no node does."""
    producer = node.producer(position)
    return producer.op_type if producer else None


def reaches(node: Node, through: Collection[str]) -> list[Node]:
    """Return the nodes that read the node's result, directly or by way of the operators in `through`."""
    found = dict.fromkeys(reader for reader, _ in node.consumers())
    pending = list(found)
    while pending:
        current = pending.pop()
        if current.op_type not in through:
            continue
        for output in range(len(current.proto.output)):
            readers = [reader for reader, _ in current.consumers(output) if reader not in found]
            found.update(dict.fromkeys(readers))
            pending += readers
    return list(found)


def other_summands(node: Node) -> list[tuple[Node, int]]:
    """Return each Add or Sub that reads the node's result, with the position of its other operand."""
    return [(reader, 1 - position) for reader, position in node.consumers() if reader.op_type in ("Add", "Sub")]


def post_operations(node: Node) -> Iterator[Node]:
    """Yield the row of elementwise nodes after this one that the engine may run inside this one's kernel.

    Each is the only reader of the one before it, and has no other input that depends on the call.
    """
    while len(readers := node.consumers()) == 1:
        node, position = readers[0]
        others = [other for other in range(len(node.proto.input)) if other != position]
        if node.op_type not in _POST_OPERATIONS or any(depends_on_the_call(node, other) for other in others):
            return
        yield node


def comes_from(node: Node, sources: Collection[str], through: Collection[str]) -> bool:
    """Return whether an input comes from one of `sources`, directly or by way of the operators in `through`."""
    pending = [node]
    visited = {node}
    while pending:
        current = pending.pop()
        for position in range(len(current.proto.input)):
            producer = current.producer(position)
            if producer is None or producer in visited:
                continue
            if producer.op_type in sources:
                return True
            visited.add(producer)
            if producer.op_type in through:
                pending.append(producer)
    return False


def depends_on_the_call(node: Node, position: int) -> bool:
    """Return whether an input is given, and is neither stored nor computed from stored values alone."""
    pending = [(node, position)]
    visited = set()
    while pending:
        reader, index = pending.pop()
        if not reader.input(index) or reader.stored_type(index):
            continue
        producer = reader.producer(index)
        if producer is None or producer.op_type in ("If", "Loop", "Scan") or producer in _KNOWN_TO_DEPEND_ON_THE_CALL:
            if asked_about := node.producer(position):
                _KNOWN_TO_DEPEND_ON_THE_CALL.add(asked_about)
            return True
        if producer not in visited:
            visited.add(producer)
            pending += [(producer, index) for index in range(len(producer.proto.input))]
    return False
