"""These rules cover the operators that scale values by a statistic of their neighbours."""

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node, expand
from ultra_infer_openvino.defects.neighbours import depends_on_the_call
from ultra_infer_openvino.defects.writer import NewNodes, Writer, keep_apart

_CHANNEL_AXIS = 1


def divide_by_plain_norm(node: Node) -> NewNodes:
    """Repair LpNormalization, by writing it out. A vector of zeros stays as it is."""
    new = Writer(node)
    values, zero = node.proto.input[0], new.number(0)
    axes = [node.attribute("axis")]
    if node.attribute("p") == 1:
        norm = new.reduce("ReduceSum", new.op("Abs", values), axes)
    else:
        norm = new.op("Sqrt", new.reduce("ReduceSum", new.op("Mul", values, values), axes))
    divisor = new.op("Where", new.op("Equal", norm, zero), new.number(1), norm)
    return new.giving(new.op("Div", values, divisor))


def sum_squares_of_channels(node: Node) -> NewNodes:
    """Repair LRN, by adding up shifted copies of the squares."""
    shape = node.shape()
    if shape is None or node.opset < 11:
        return None
    new = Writer(node)
    values, size = node.proto.input[0], node.attribute("size")
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, _CHANNEL_AXIS] = (size - 1) // 2, size // 2
    squares = new.op("Pad", new.op("Mul", values, values), pads.ravel())
    channels = new.sizes(values, [_CHANNEL_AXIS])
    shifted = [
        new.op("Slice", squares, [start], new.op("Add", channels, start), [_CHANNEL_AXIS]) for start in range(size)
    ]
    scaled_sum = new.op("Mul", new.op("Sum", *shifted), new.number(node.attribute("alpha") / size))
    base = new.op("Add", scaled_sum, new.number(node.attribute("bias")))
    return new.giving(new.op("Div", values, new.op("Pow", base, new.number(node.attribute("beta")))))


def _meets_a_smaller_computed_operand(node: Node) -> bool:
    return any(
        position == 0
        and reader.op_type in ("Add", "Clip", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub", "Sum")
        and depends_on_the_call(reader, operand)
        and reader.shape(operand) != reader.shape(0)
        for reader, position in node.consumers()
        for operand in range(1, len(reader.proto.input))
    )


RULES = (
    ui.Defect(
        "LpNormalization", "it adds an epsilon to the norm, which shrinks small vectors", repair=divide_by_plain_norm
    ),
    ui.Defect(
        "LRN",
        "it misplaces a window of even size",
        when=lambda node: node.attribute("size") % 2 == 0,
        repair=sum_squares_of_channels,
    ),
    ui.Defect(
        "HammingWindow MeanVarianceNormalization",
        "it keeps the constants of the operator's earlier version",
        when=lambda node: node.schema is not None and node.schema.since_version >= 29,
        repair=expand,
    ),
    ui.Defect(
        "GroupNormalization",
        "it crashes on fusing a normalisation with an operand that is broadcast and not stored",
        when=_meets_a_smaller_computed_operand,
        repair=keep_apart,
    ),
)
