"""Recipes for convolution and pooling."""

import math
from typing import Any

from ultra_infer.conformance.random_graphs.draft import CALLS, FLOATS, Draft, Operand, require
from ultra_infer.conformance.random_graphs.recipes.registry import operator

IMAGE_RANKS = (3, 4, 4, 5)


def window_attributes(draft: Draft, x: Operand, may_dilate: bool = True) -> dict[str, Any]:
    """Return a kernel's shape, strides, dilations and padding, such that each window has an element of `x` in it."""
    count = x.rank - 2
    require(all(min(size) > 0 for size in x.shape[1:]))
    auto_pad = draft.pick(None, None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID")
    has_pads = auto_pad is None and draft.chance(0.6)
    is_dilated = may_dilate and draft.chance(0.25)
    kernel, dilations, begins, ends = [], [], [], []
    for size in x.shape[2:]:
        length = min(size)
        dilation = draft.between(1, min(2, length)) if is_dilated else 1
        taps = draft.between(1, 3)
        begin, end = draft.several(2, 0, taps - 1 if has_pads else 0)
        if auto_pad in (None, "VALID") and (taps - 1) * dilation >= length + begin + end:
            taps, begin, end = 1 + (length - 1) // dilation, 0, 0
        kernel.append(taps)
        dilations.append(dilation)
        begins.append(begin)
        ends.append(end)
    return {
        "kernel_shape": kernel,
        "strides": draft.maybe(draft.several(count, 1, draft.pick(2, 2, 3))),
        "dilations": dilations if is_dilated else None,
        "pads": begins + ends if has_pads else None,
        "auto_pad": auto_pad,
    }


def _group_count(draft: Draft, channels: int) -> int:
    return draft.pick(1, draft.pick(*(count for count in range(1, channels + 1) if channels % count == 0)))


def filter_shape(draft: Draft, x: Operand, attributes: dict[str, Any]) -> list[int]:
    """Return the shape of a convolution's weights, and put its number of groups among the attributes."""
    channels = x.length(1)
    groups = _group_count(draft, channels)
    attributes["group"] = groups
    return [groups * draft.pick(1, 1, 2, 3, 8), channels // groups, *attributes["kernel_shape"]]


def convolved(draft: Draft, x: Operand) -> Operand:
    """Add a Conv."""
    attributes = window_attributes(draft, x)
    shape = filter_shape(draft, x, attributes)
    attributes["kernel_shape"] = draft.maybe(attributes["kernel_shape"])
    bias = draft.maybe(draft.weight(x.dtype, shape[:1]))
    return draft.op("Conv", x, draft.weight(x.dtype, shape), bias, **attributes)


def deconvolved(draft: Draft, x: Operand) -> Operand:
    """Add a ConvTranspose. With automatic padding, its kernel covers its stride, so that no padding is negative."""
    require(x.shortest > 0)
    count = x.rank - 2
    channels = x.length(1)
    groups = _group_count(draft, channels)
    strides = draft.several(count, 1, draft.pick(1, 2, 3))
    dilations = draft.several(count, 1, draft.pick(1, 1, 2))
    kernel = draft.several(count, 1, 3)
    attributes: dict[str, Any] = {}
    padding = draft.pick("none", "pads", "pads", "auto_pad", "output_shape")
    if padding == "pads":
        attributes["pads"] = draft.several(2 * count, 0, 1)
    if padding in ("none", "pads"):
        attributes["output_padding"] = draft.maybe([draft.between(0, stride - 1) for stride in strides])
    elif padding == "auto_pad":
        kernel = [max(taps, stride) for taps, stride in zip(kernel, strides, strict=True)]
        attributes["auto_pad"] = draft.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        full = [
            strides[axis] * (x.length(axis + 2) - 1) + (kernel[axis] - 1) * dilations[axis] + 1 for axis in range(count)
        ]
        attributes["output_shape"] = [max(1, length - draft.between(0, 2)) for length in full]
    filters = draft.between(1, 3)
    weights = draft.weight(x.dtype, [channels, filters, *kernel])
    bias = draft.maybe(draft.weight(x.dtype, [filters * groups]))
    y = draft.op("ConvTranspose", x, weights, bias, group=groups, strides=strides, dilations=dilations, **attributes)
    # ONNX's own inference stops halfway if `output_shape` is below the input's, and then rejects the right rank.
    require(y.rank == x.rank and y.shortest > 0)
    return y


def pooled(draft: Draft, x: Operand) -> Operand:
    """Add a MaxPool, an AveragePool or an LpPool."""
    op_type = draft.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool")
    dilates_since = {"MaxPool": 10, "AveragePool": 19, "LpPool": 18}[op_type]
    attributes = window_attributes(draft, x, may_dilate=draft.opset >= dilates_since)
    if attributes["auto_pad"] is None and draft.chance(0.3):
        attributes["ceil_mode"] = 1
    has_indices = op_type == "MaxPool" and draft.chance(0.2)
    y, *_ = draft.multi_op(
        op_type,
        2 if has_indices else 1,
        x,
        count_include_pad=draft.maybe(1),
        p=draft.pick(None, 1, 3),
        storage_order=draft.maybe(1, 0.3) if has_indices and x.rank == 4 else None,
        **attributes,
    )
    # Before operator set 22, the specification keeps a last window that lies wholly in the padding.
    for axis in range(x.rank - 2):
        stride = attributes["strides"][axis] if attributes["strides"] else 1
        begin = attributes["pads"][axis] if attributes["pads"] else 0
        for call in CALLS:
            require(0 <= (y.shape[axis + 2][call] - 1) * stride < x.shape[axis + 2][call] + begin)
    return y


@operator(7)
def conv(draft: Draft) -> None:
    convolved(draft, draft.operand(FLOATS, IMAGE_RANKS, may_be_empty=True))


@operator(4)
def conv_transpose(draft: Draft) -> None:
    deconvolved(draft, draft.operand(FLOATS, IMAGE_RANKS))


@operator(9)
def pool(draft: Draft) -> None:
    pooled(draft, draft.operand((*FLOATS, "int8", "uint8"), IMAGE_RANKS, may_be_empty=True))


@operator(2)
def global_pool(draft: Draft) -> None:
    op_type = draft.pick("GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    draft.op(op_type, draft.operand(FLOATS, IMAGE_RANKS), p=draft.pick(None, 1, 3))


@operator(1)
def col2im(draft: Draft) -> None:
    image, block, strides = draft.several(2, 3, 5), draft.several(2, 1, 3), draft.several(2, 1, 2)
    pads = draft.several(4, 0, 1)
    positions = [(image[axis] + pads[axis] + pads[axis + 2] - block[axis]) // strides[axis] + 1 for axis in range(2)]
    x = draft.tensor(
        "float32", [draft.size(), draft.between(1, 2) * math.prod(block), math.prod(positions)], constant=0
    )
    draft.op("Col2Im", x, draft.literal(image), draft.literal(block), strides=strides, pads=pads)
