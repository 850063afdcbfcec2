"""These functions write operators whose `axes` were an attribute in old operator sets, and are an input in new ones."""

from collections.abc import Sequence
from typing import Any

from ultra_infer.graph import Node, Replacement

_OPSET_OF_AXES_INPUT = {"ReduceMean": 18, "ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}


def along_axes(new: Replacement, node: Node, op_type: str, value: str, axes: Sequence[int], **attributes: Any) -> str:
    """Add an operator that works along `axes`, in the operator set of the node that is being replaced."""
    if node.opset >= _OPSET_OF_AXES_INPUT[op_type]:
        return new.op(op_type, value, list(axes), **attributes)
    return new.op(op_type, value, axes=list(axes), **attributes)
