"""These rules cover activations and comparisons."""

import math

import ml_dtypes
import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement
from ultra_infer_openvino.defects.neighbours import reads_floats
from ultra_infer_openvino.defects.writer import NewNodes, Writer


def compare_with_less(node: Node) -> NewNodes:
    """Repair Greater or GreaterOrEqual, by writing `a > b` as `b < a`, which is rightly false for NaN."""
    new = Replacement(node)
    operator = node.op_type.replace("Greater", "Less")
    return new.giving(new.op(operator, *reversed(node.proto.input)))


def select_beyond_threshold(node: Node) -> NewNodes:
    """Repair Shrink or ThresholdedRelu, by selecting the values where the engine multiplies them by 0 or 1."""
    new = Writer(node)
    values, zero = node.proto.input[0], new.number(0)
    if node.op_type == "ThresholdedRelu":
        return new.giving(new.op("Where", new.op("Less", new.number(node.attribute("alpha")), values), values, zero))
    limit, bias = new.number(node.attribute("lambd")), new.number(node.attribute("bias"))
    upper_part = new.op("Where", new.op("Less", limit, values), new.op("Sub", values, bias), zero)
    return new.giving(new.op("Where", new.op("Less", values, -limit), new.op("Add", values, bias), upper_part))


def _lacks_a_bound(node: Node) -> bool:
    """Before version 11 the bounds are attributes, which have defaults."""
    return node.opset >= 11 and not (node.input(1) and node.input(2))


def state_both_bounds(node: Node) -> NewNodes:
    """Repair a Clip that lacks a bound. For floats the default is the largest finite value, which limits infinity."""
    new = Writer(node)
    values = node.proto.input[0]
    if node.dtype() in ("float16", "bfloat16", "float32"):
        largest = new.number(ml_dtypes.finfo(new.dtype).max)
        return new.giving(*new.again([values, node.input(1) or -largest, node.input(2) or largest]))
    if lowest := node.input(1):
        return new.giving(new.op("Max", lowest, values))
    if highest := node.input(2):
        return new.giving(new.op("Min", highest, values))
    return new.giving(new.op("Identity", values))


def clip_a_line(node: Node) -> NewNodes:
    """Repair HardSigmoid, by writing it out."""
    new = Writer(node)
    scaled = new.op("Mul", node.input(0), new.number(node.attribute("alpha")))
    line = new.op("Add", scaled, new.number(node.attribute("beta")))
    return new.giving(new.op("Min", new.op("Max", line, new.number(0)), new.number(1)))


def classify_by_comparing(node: Node) -> NewNodes:
    """Repair IsNaN or IsInf, with comparisons. Only NaN differs from itself."""
    new = Writer(node)
    values = new.cast(node.input(0), np.float32)
    if node.op_type == "IsNaN":
        return new.giving(new.op("Not", new.op("Equal", values, values)))
    # Nothing equals NaN, which so stands for an infinity that is not to be detected.
    positive = math.inf if node.attribute("detect_positive") else math.nan
    negative = -math.inf if node.attribute("detect_negative") else math.nan
    return new.giving(new.op("Or", new.op("Equal", values, positive), new.op("Equal", values, negative)))


RULES = (
    ui.Defect(
        "Greater GreaterOrEqual",
        "it takes NaN to be greater than any number",
        when=reads_floats,
        repair=compare_with_less,
    ),
    ui.Defect(
        "Shrink ThresholdedRelu",
        "it masks by multiplying, which turns infinity into NaN",
        when=reads_floats,
        repair=select_beyond_threshold,
    ),
    ui.Defect(
        "Clip",
        "it crashes on a missing bound, if it could not convert an earlier node",
        when=_lacks_a_bound,
        repair=state_both_bounds,
    ),
    ui.Defect(
        "HardSigmoid",
        "it takes an attribute of zero to mean the default",
        when=lambda node: node.attribute("alpha") == 0 or node.attribute("beta") == 0,
        repair=clip_a_line,
    ),
    ui.Defect(
        "IsInf IsNaN",
        "in a fused kernel it overwrites its input, which other nodes still read",
        repair=classify_by_comparing,
    ),
)
