"""These rules cover positions and counts that are known only at the call."""

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node
from ultra_infer_openvino.defects.neighbours import depends_on_the_call, producer_type
from ultra_infer_openvino.defects.writer import NewNodes, Writer, keep_apart_from_input

_AXES, _STEPS = 3, 4
"""The positions of Slice's inputs."""

_START, _LIMIT, _DELTA = range(3)
"""The positions of Range's inputs."""

_KEEP_SIGN = ("Add", "Cast", "Div", "Gather", "Mul", "Reshape", "Slice", "Squeeze", "Unsqueeze")
"""The operators with which exporters turn a shape into a count."""


def slice_every_axis(node: Node) -> NewNodes:
    """Repair Slice, by giving it bounds for all axes in order. An axis that it did not name is taken whole."""
    shape = node.shape()
    if shape is None:
        return None
    new = Writer(node)
    rank = len(shape)
    axes = new.cast(node.input(_AXES), np.int64)
    axes = new.op("Where", new.op("Less", axes, 0), new.op("Add", axes, rank), axes)
    # For each axis, this is its place in the node's lists, or -1 for the default that is appended to them.
    places = new.op("ScatterElements", [-1] * rank, axes, new.op("Range", 0, new.sizes(axes, 0), 1))

    def for_every_axis(position: int, default: int) -> str | None:
        if not node.input(position):
            return None
        given = new.cast(node.input(position), np.int64)
        return new.op("Gather", new.op("Concat", given, [default], axis=0), places)

    starts, ends, steps = for_every_axis(1, 0), for_every_axis(2, 2**31 - 1), for_every_axis(_STEPS, 1)
    return new.giving(*new.again([node.input(0), starts, ends, list(range(rank)), *([steps] if steps else [])]))


def _may_step_away_from_limit(node: Node) -> bool:
    if not any(depends_on_the_call(node, position) for position in (_START, _LIMIT, _DELTA)):
        return False
    start, delta = node.constant(_START), node.constant(_DELTA)
    counts_up_from_zero = start is not None and delta is not None and start == 0 and delta > 0
    return not (counts_up_from_zero and _is_a_size(node, _LIMIT))


def _is_a_size(node: Node, position: int) -> bool:
    """Return whether an input is computed from shapes in a way that cannot make it negative."""
    stored = node.constant(position)
    if stored is not None:
        return bool((stored >= 0).all())
    producer = node.producer(position)
    if producer is None or producer.op_type not in _KEEP_SIGN:
        return producer is not None and producer.op_type in ("Shape", "Size")
    operands = (0, 1) if producer.op_type in ("Add", "Div", "Mul") else (0,)
    return all(_is_a_size(producer, operand) for operand in operands)


def stop_at_start(node: Node) -> NewNodes:
    """Repair Range, by making the start its limit if its steps lead away from the real one."""
    new = Writer(node)
    start, limit, delta = node.proto.input
    leads_away = new.op("Xor", new.op("Less", limit, start), new.op("Less", delta, new.number(0)))
    return new.giving(*new.again([start, new.op("Where", leads_away, start, limit), delta]))


def count_from_front(node: Node) -> NewNodes:
    """Repair SequenceAt, by adding the sequence's length to a negative position."""
    new = Writer(node)
    sequence, position = node.proto.input[0], new.cast(node.input(1), np.int64)
    from_front = new.op("Add", position, new.op("SequenceLength", sequence))
    return new.giving(*new.again([sequence, new.op("Where", new.op("Less", position, 0), from_front, position)]))


def _may_count_from_the_end_of_a_slice(node: Node) -> bool:
    if producer_type(node) != "Slice":
        return False
    indices = node.constant(1)
    return indices is None or bool((indices < 0).any())


RULES = (
    ui.Defect(
        "Slice",
        "it crashes on axes that are not stored",
        when=lambda node: depends_on_the_call(node, _AXES),
        repair=slice_every_axis,
    ),
    ui.Defect(
        "Range",
        "it gives values where the steps lead away from the limit",
        when=_may_step_away_from_limit,
        repair=stop_at_start,
    ),
    ui.Defect(
        "SequenceAt",
        "it gives the last tensor for any negative position that is not stored",
        when=lambda node: depends_on_the_call(node, 1),
        repair=count_from_front,
    ),
    ui.Defect(
        "GatherElements",
        "it drops a Slice before this, so a negative index counts from the wrong end",
        when=_may_count_from_the_end_of_a_slice,
        repair=keep_apart_from_input,
    ),
)
