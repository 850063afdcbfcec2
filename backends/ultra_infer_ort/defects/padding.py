"""These rules cover the SAME padding of convolutions and poolings. Their repair pads the input with a Pad node."""

import numpy as np
import onnx
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement
from ultra_infer_ort.defects.tracing import stored_shape

_FIRST_OPSET_WITH_COMPUTED_PADS = 11


def _has_same_padding(node: Node) -> bool:
    return bool(node.attribute("auto_pad").startswith("SAME"))


def _is_dilated(node: Node) -> bool:
    return any(dilation > 1 for dilation in node.attribute("dilations", ()))


def _windows(node: Node) -> NDArray[np.int64] | None:
    """Return how many elements the kernel spans along each spatial axis, if that is known."""
    kernel = node.attribute("kernel_shape") or (stored_shape(node, 1) or node.shape(1) or ())[2:]
    if min(kernel, default=-1) < 1:
        return None
    return np.asarray((np.array(kernel) - 1) * node.attribute("dilations", 1) + 1, np.int64)


def _may_need_negative_padding(node: Node) -> bool:
    """Return whether the last window may end before the input does, which takes a stride that is longer than it."""
    windows = _windows(node) if _has_same_padding(node) else None
    strides = np.array(node.attribute("strides", 1))
    if windows is None or (strides <= windows).all():
        return False
    lengths = np.array((node.shape(0) or (0, 0, -1))[2:])
    longest_remainders = np.where(lengths < 0, strides, (lengths - 1) % strides + 1)
    return bool((longest_remainders > windows).any())


def _padding_first(node: Node) -> list[onnx.NodeProto] | None:
    """Return the node with no padding of its own, behind a Pad. MaxPool's indices would then count the padding."""
    windows, dtype = _windows(node), node.dtype()
    if windows is None or dtype is None or node.output(1) or node.opset < _FIRST_OPSET_WITH_COMPUTED_PADS:
        return None
    new = Replacement(node)
    x, *other_inputs = node.proto.input
    pads = _write_pads(new, node, windows)

    def run_on(values: str, filler: float) -> str:
        padded = new.op("Pad", values, pads, np.array(filler, dtype))
        return new.again([padded, *other_inputs], auto_pad=None, ceil_mode=None)[0]

    if node.op_type == "MaxPool":
        return new.giving(run_on(x, np.iinfo(dtype).min if "int" in dtype else -np.inf))
    result = run_on(x, 0)
    if node.op_type == "AveragePool" and not node.attribute("count_include_pad"):
        share_inside = run_on(new.op("Expand", np.ones((), dtype), new.op("Shape", x)), 0)
        result = new.op("Div", result, share_inside)
    return new.giving(result)


def _write_pads(new: Replacement, node: Node, windows: NDArray[np.int64]) -> str:
    """Write the pads with which the last window is whole. If a total is odd, SAME_UPPER has more at the end."""
    lengths = new.op("Gather", new.op("Shape", node.input(0)), range(2, 2 + len(windows)))
    strides = np.array(node.attribute("strides", 1), np.int64)
    remainders = new.op("Add", new.op("Mod", new.op("Sub", lengths, 1), strides), 1)
    lacking = new.op("Sub", windows, remainders)
    totals = new.op("Where", new.op("Less", lacking, 0), 0, lacking)
    smaller = new.op("Div", totals, 2)
    larger = new.op("Sub", totals, smaller)
    before, after = (smaller, larger) if node.attribute("auto_pad") == "SAME_UPPER" else (larger, smaller)
    return new.op("Concat", [0, 0], before, [0, 0], after, axis=0)


def _counts_padding_in_overhanging_dilated_window(node: Node) -> bool:
    return _is_dilated(node) and bool(node.attribute("ceil_mode") and node.attribute("count_include_pad"))


DEFECTS = (
    ui.Defect(
        "AveragePool Conv LpPool MaxPool",
        "its SAME padding ignores the dilations, or fails on them",
        when=lambda node: _is_dilated(node) and _has_same_padding(node),
        repair=_padding_first,
    ),
    ui.Defect(
        "AveragePool LpPool MaxPool",
        "its SAME padding shifts the windows if the stride is longer than they are",
        when=_may_need_negative_padding,
        repair=_padding_first,
    ),
    ui.Defect(
        "AveragePool",
        "it divides by the wrong count where a dilated window overhangs the padding",
        when=_counts_padding_in_overhanging_dilated_window,
    ),
)
