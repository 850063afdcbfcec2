"""Recipes for subgraphs and sequences. The bodies are small, and read tensors of the graph around them."""

from collections.abc import Sequence
from typing import Any

import onnx

from ultra_infer.conformance.random_graphs.case import declare
from ultra_infer.conformance.random_graphs.draft import Draft, Operand, as_size, require
from ultra_infer.conformance.random_graphs.recipes.registry import operator

_TYPES = ("float32", "int64", "int32")


def _declared(tensor: Operand) -> onnx.ValueInfoProto:
    return declare(tensor.name, tensor.dtype, [None] * tensor.rank)


def _node(op_type: str, inputs: Sequence[Operand], outputs: Sequence[Operand], **attributes: Any) -> onnx.NodeProto:
    return onnx.helper.make_node(op_type, [each.name for each in inputs], [each.name for each in outputs], **attributes)


def _body(nodes: Sequence[onnx.NodeProto], inputs: Sequence[Operand], outputs: Sequence[Operand]) -> onnx.GraphProto:
    return onnx.helper.make_graph(nodes, "body", list(map(_declared, inputs)), list(map(_declared, outputs)))


def _combine(draft: Draft, first: Operand, second: Operand) -> tuple[onnx.NodeProto, Operand]:
    """Return a node for a body, and its result, which has the shape of `first`."""
    result = draft.new_operand(first.dtype, first.shape)
    return _node(draft.pick("Add", "Sub", "Mul"), [first, second], [result]), result


@operator(2)
def branch(draft: Draft) -> None:
    x = draft.operand(_TYPES, may_be_empty=True)
    branches = {}
    for name in ("then_branch", "else_branch"):
        node, result = _combine(draft, x, draft.weight(x.dtype, draft.broadcastable(x.shape, may_grow=False)))
        branches[name] = _body([node], [], [result])
    y = draft.new_operand(x.dtype, x.shape)
    draft.add_nodes([_node("If", [draft.tensor("bool", [], constant=0.3)], [y], **branches)], [y])


@operator(2)
def loop(draft: Draft) -> None:
    x = draft.operand(_TYPES, range(4))
    trips = draft.between(0, 3)
    counter, state = draft.new_operand("int64", []), draft.new_operand(x.dtype, x.shape)
    goes_on, still_goes_on = draft.new_operand("bool", []), draft.new_operand("bool", [])
    step, next_state = _combine(draft, state, draft.pick(x, draft.weight(x.dtype, [])))
    nodes = [step, _node("Identity", [goes_on], [still_goes_on])]
    results = [still_goes_on, next_state]
    outputs = [draft.new_operand(x.dtype, x.shape)]
    if trips and draft.chance(0.5):  # With no trip, the shape of what is collected is undefined.
        results.append(draft.new_operand(x.dtype, x.shape))
        nodes.append(_node("Neg", [state], results[-1:]))
        outputs.append(draft.new_operand(x.dtype, [trips, *x.shape]))
    inputs = [draft.literal(trips, constant=0.6), draft.literal(True, "bool"), x]
    draft.add_nodes([_node("Loop", inputs, outputs, body=_body(nodes, [counter, goes_on, state], results))], outputs)


@operator(1)
def scan(draft: Draft) -> None:
    x = draft.operand(["float32"], range(1, 4))
    input_axis, output_axis = draft.several(2, 0, x.rank - 1)
    require(max(x.shape[input_axis]) <= 6)
    shape = [size for axis, size in enumerate(x.shape) if axis != input_axis]
    state, item, collected, final = (draft.new_operand(x.dtype, shape) for _ in range(4))
    step, next_state = _combine(draft, state, item)
    stacked = draft.new_operand(x.dtype, [*shape[:output_axis], x.shape[input_axis], *shape[output_axis:]])
    node = _node(
        "Scan",
        [draft.weight(x.dtype, shape), x],
        [final, stacked],
        body=_body([step, _node("Neg", [next_state], [collected])], [state, item], [next_state, collected]),
        num_scan_inputs=1,
        scan_input_axes=[input_axis],
        scan_output_axes=[output_axis],
        scan_input_directions=[draft.pick(0, 1)],
        scan_output_directions=[draft.pick(0, 1)],
    )
    draft.add_nodes([node], [final, stacked])


@operator(1)
def through_a_sequence(draft: Draft) -> None:
    x = draft.operand(_TYPES, range(1, 5))
    axis = draft.between(0, x.rank - 1)
    keeps_axis = draft.pick(0, 1)
    sequence = draft.new_operand(x.dtype, [])
    split = _node("SplitToSequence", [x], [sequence], axis=axis, keepdims=keeps_axis)
    item_shape = [*x.shape[:axis], *[as_size(1)] * keeps_axis, *x.shape[axis + 1 :]]
    if draft.chance(0.5):
        y = draft.new_operand(x.dtype, item_shape)
        read = _node("SequenceAt", [sequence, draft.indices([], x.shape[axis])], [y])
    else:
        new_axis = draft.between(0, len(item_shape))
        y = draft.new_operand(x.dtype, [*item_shape[:new_axis], x.shape[axis], *item_shape[new_axis:]])
        read = _node("ConcatFromSequence", [sequence], [y], axis=new_axis, new_axis=1)
    draft.add_nodes([split, read], [y])
