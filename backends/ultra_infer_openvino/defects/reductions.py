"""These rules cover the Reduce operators."""

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement
from ultra_infer_openvino.defects.neighbours import depends_on_the_call, post_operations, producer_type
from ultra_infer_openvino.defects.writer import NewNodes, Writer, keep_apart, keep_apart_from_input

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


def _is_scaled_by_channel_outside_an_image(node: Node) -> bool:
    is_image = len(node.shape() or ()) in (4, 5)
    if is_image:
        return False
    if any(reader.op_type == "BatchNormalization" for reader, _ in node.consumers()):
        return True
    for operation in post_operations(node):
        operand_shapes = [operation.shape(position) for position in range(len(operation.proto.input))]
        is_stored = [not depends_on_the_call(operation, position) for position in range(len(operand_shapes))]
        if any(stored and max(shape or [1]) > 1 for stored, shape in zip(is_stored, operand_shapes, strict=True)):
            return True
    return False


def _has_integer_result_that_is_divided(node: Node) -> bool:
    is_integer = "int" in (node.output_dtype() or "")
    return is_integer and any(operation.op_type == "Div" for operation in post_operations(node))


def _has_integer_result_with_post_operations(node: Node) -> bool:
    if "int" not in (node.output_dtype() or "") or not any(post_operations(node)):
        return False
    # The engine is right for a vector or a matrix, so the common sums of masks and shapes need no repair.
    shape = node.shape()
    return not shape or len(shape) > 2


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
    ui.Defect(
        f"Einsum GlobalAveragePool GlobalLpPool GlobalMaxPool {_REDUCTIONS}",
        "it fuses a value for each channel into a reduction, and finds the channels only in an image or a volume",
        when=_is_scaled_by_channel_outside_an_image,
        repair=keep_apart,
    ),
    ui.Defect(
        f"{_REDUCTIONS} Size",
        "it fuses the division of an integer into a reduction, and rounds the quotient",
        when=_has_integer_result_that_is_divided,
        repair=keep_apart,
    ),
    ui.Defect(
        _REDUCTIONS,
        "it fuses arithmetic into a reduction of integers, and applies it to the wrong values",
        when=_has_integer_result_with_post_operations,
        repair=keep_apart,
    ),
)
