"""These rules cover the Reduce operators."""

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement
from ultra_infer_openvino.defects.neighbours import (
    producer_type,
)
from ultra_infer_openvino.defects.writer import NewNodes, Writer, keep_apart_from_input

_REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
)

_STEP_FOR_ONE_VALUE = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}
"""For each reduction that the engine wrongly skips, what it comes to for a single value."""


def _may_reduce_no_axis(node: Node) -> bool:
    if not node.attribute("noop_with_empty_axes", 0):
        return False
    return not node.input(1) or node.shape(1) == (0,)


def reduce_single_values(node: Node) -> NewNodes:
    """Repair a reduction over no axis, by applying the rest of its formula to each value."""
    new = Writer(node)
    return new.giving(new.op(_STEP_FOR_ONE_VALUE[node.op_type], node.input(0)))


def restore_infinity(node: Node) -> NewNodes:
    """Repair ReduceMax or ReduceMin, whose result must be infinite where they meet no other value.

    The maximum of nothing, or of only -inf, is -inf. A second reduction, over flags that mark every other value,
    finds those places. For ReduceMin the infinity is +inf, and the flags are negated so that a minimum finds them.
    """
    new = Replacement(node)
    is_maximum = node.op_type == "ReduceMax"
    infinity = np.array(-np.inf if is_maximum else np.inf, node.dtype())
    values, *axes = node.proto.input
    (reduced,) = new.again([values, *axes])

    other_value_flags = new.cast(new.op("Not", new.op("Equal", values, infinity)), np.float32)
    if is_maximum:
        (highest_flag,) = new.again([other_value_flags, *axes])
        has_other_value = new.op("Greater", highest_flag, 0.0)
    else:
        (lowest_flag,) = new.again([new.op("Neg", other_value_flags), *axes])
        has_other_value = new.op("Less", lowest_flag, 0.0)
    return new.giving(new.op("Where", has_other_value, reduced, infinity))


def _follows_new_axes_of_length_1(node: Node) -> bool:
    producer = node.producer(0)
    if producer is None or producer.op_type != "Reshape":
        return producer_type(node) == "Unsqueeze"
    before, after = producer.shape(), node.shape()
    return before is not None and after is not None and after.count(1) >= len(after) - len(before) > 0


RULES = (
    ui.Defect(
        "ReduceMax ReduceMin",
        "it gives the largest float in place of infinity",
        when=lambda node: node.dtype() in ("float16", "float32", "bfloat16"),
        repair=restore_infinity,
    ),
    ui.Defect(
        " ".join(_STEP_FOR_ONE_VALUE),
        "it skips the whole formula where there is no axis to reduce",
        when=_may_reduce_no_axis,
        repair=reduce_single_values,
    ),
    ui.Defect(
        _REDUCTIONS,
        "it moves a reduction before a change of shape, and mixes up the axes",
        when=_follows_new_axes_of_length_1,
        repair=keep_apart_from_input,
    ),
)
