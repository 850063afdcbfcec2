"""These rules cover the operators that rank values, and so must break ties."""

import ultra_infer as ui
from ultra_infer.graph import Node, computing_in
from ultra_infer_openvino.defects.writer import NewNodes, Writer

_UNIQUE_OUTPUT_COUNT = 4
_FIRST_OPSET_WITH_ONE_AXIS = 13
"""Before it, Hardmax takes all axes from `axis` on as one."""


def _is_unsorted_and_omits_an_output(node: Node) -> bool:
    has_every_output = all(node.output(index) for index in range(_UNIQUE_OUTPUT_COUNT))
    return not node.attribute("sorted") and not has_every_output


def _uses_indices(node: Node) -> bool:
    """The order of equal values shows only in the indices, which are the second output of TopK."""
    return bool(node.consumers(1)) or node.is_result(1)


def mark_first_maximum(node: Node) -> NewNodes:
    """Repair Hardmax with ArgMax, which does give the first of equal values."""
    shape = node.shape()
    if shape is None:
        return None
    new = Writer(node)
    values = node.proto.input[0]

    def mark(rows: str, axis: int, rank: int) -> str:
        positions = new.along(new.op("Range", 0, new.sizes(rows, axis), 1), axis, rank)
        return new.cast(new.op("Equal", new.op("ArgMax", rows, axis=axis), positions), new.dtype)

    axis = node.attribute("axis") % len(shape)
    if node.opset >= _FIRST_OPSET_WITH_ONE_AXIS:
        return new.giving(mark(values, axis, len(shape)))
    marks = mark(new.op("Flatten", values, axis=axis), axis=1, rank=2)
    return new.giving(new.reshape(marks, new.op("Shape", values)))


RULES = (
    ui.Defect("Hardmax", "it marks any one of equal maxima, and not the first", repair=mark_first_maximum),
    ui.Defect(
        "Unique",
        "it sorts the values when they are the only output",
        when=_is_unsorted_and_omits_an_output,
    ),
    ui.Defect(
        "TopK",
        "it gives equal values in another order",
        when=_uses_indices,
        warn=True,
    ),
    ui.Defect("NonMaxSuppression", "it drops a box whose overlap equals the threshold", warn=True),
    ui.Defect(
        "Unique",
        "it misorders slices of bytes along an axis",
        when=lambda node: node.attribute("axis") is not None and node.dtype() in ("int8", "uint8"),
        repair=computing_in(int8="float32", uint8="float32"),
    ),
)
