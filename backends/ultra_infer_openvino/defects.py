"""Where OpenVINO is known to give a wrong answer without a word, or to crash."""

import math

import ultra_infer as ui
from ultra_infer.graph import SATURATION, Node, computing_in, expand
from ultra_infer_openvino import repairs
from ultra_infer_openvino.integers import MULTIPLIES, NARROWED, THROUGH_FLOATS, holds_more_than, is_data

REVIEWED_OPSET = 29
"""It reads any operator as the newest version that it knows, so a later set is lowered to this one."""

_SHORT = dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32")


def _has_empty_window(node: Node) -> bool:
    """Whether `ceil_mode` can make a last window that starts past the input."""
    if not node.attribute("ceil_mode", 0) or node.attribute("auto_pad", "NOTSET") != "NOTSET":
        return False
    kernel = node.attribute("kernel_shape", ())
    strides, dilations = (node.attribute(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    pads, sizes = node.attribute("pads", [0] * 2 * len(kernel)), (node.shape() or ())[2:] or [-1] * len(kernel)
    axes = zip(sizes, kernel, strides, dilations, pads, pads[len(kernel) :], strict=False)
    for size, width, stride, dilation, before, after in axes:
        span = (width - 1) * dilation + 1
        for length in [size] if size >= 0 else range(span, span + stride):
            if math.ceil((length + before + after - span) / stride) * stride >= length + before:
                return True
    return False


def _may_crop(node: Node) -> bool:
    if node.attribute("mode") != "constant" or not node.input(1):
        return False
    pads = node.constant(1)
    return pads is None or bool((pads < 0).any() and (pads > 0).any())


def _may_have_odd_zero_point(node: Node) -> bool:
    if not node.input(2) or "int" not in (node.dtype(2) or ""):
        return False
    zero = node.constant(2)
    return zero is None or bool((zero.astype(int) % 2).any())


def _shifts_too_far(node: Node) -> bool:
    amounts = node.constant(1)
    return amounts is None or not ((amounts >= 0) & (amounts < min(8 * amounts.itemsize, 32) - 1)).all()


def _has_new_version(node: Node, version: int) -> bool:
    return node.schema is not None and node.schema.since_version >= version


DEFECTS = (
    # Numbers
    SATURATION,
    ui.Defect(
        "*",
        "it computes float64 as float32",
        when=lambda node: "float64" in (node.dtype(), node.output_dtype()),
        warn=True,
    ),
    ui.Defect(
        "*",
        "it computes integers in 32 bits, and a stored value does not fit",
        when=holds_more_than(2**31 - 1, NARROWED),
    ),
    ui.Defect(
        "Add Sub Sum",
        "it adds integers in 32 bits, and a stored value is near that limit",
        when=holds_more_than(2**30, NARROWED),
        warn=True,
    ),
    ui.Defect(
        " ".join(sorted(THROUGH_FLOATS - {"Clip"})),
        "it computes this on integers as float32, and a stored value is past 2**24",
        when=holds_more_than(2**24, (*NARROWED, "int32")),
        warn=True,
    ),
    ui.Defect(
        " ".join(MULTIPLIES),
        "it computes integers in 32 bits or as float32, and a product can outgrow that",
        when=lambda node: (
            (node.dtype() in NARROWED or (node.dtype() == "int32" and node.op_type != "Mul")) and is_data(node)
        ),
        warn=True,
    ),
    ui.Defect(
        "Cast",
        "it computes integers in 32 bits, and a float can be larger",
        when=lambda node: (
            node.output_dtype() in NARROWED and node.dtype() in ("float32", "float64", "bfloat16") and is_data(node)
        ),
        warn=True,
    ),
    ui.Defect(
        "Add Sub Mul",
        "its short integers saturate, where other engines wrap around",
        when=lambda node: node.dtype() in _SHORT,
        repair=computing_in(**_SHORT),
    ),
    ui.Defect(
        "BitShift",
        "it mishandles negative and oversized shifts of signed integers",
        when=lambda node: (node.dtype() or "").startswith("int") and _shifts_too_far(node),
    ),
    ui.Defect(
        "BitShift",
        "it shifts in at most 32 bits, and saturates where bits should be dropped",
        when=lambda node: node.attribute("direction") == "LEFT" and is_data(node),
        warn=True,
    ),
    ui.Defect(
        "CastLike",
        "it hides a Cast from the rules for that operator",
        when=lambda node: (node.dtype(1) or "").startswith("float8") or node.dtype(1) in NARROWED,
        repair=expand,
    ),
    ui.Defect(
        "Cast",
        "it does not saturate 8-bit floats",
        when=lambda node: node.output_dtype() in ("float8_e4m3fn", "float8_e5m2") and node.attribute("saturate", 1),
        repair=repairs.saturate_first,
    ),
    ui.Defect(
        "Cast CastLike",
        "it wraps around a float that is out of range, which ONNX leaves undefined and its reference may make zero",
        when=lambda node: node.output_dtype() in ("int4", "uint4") and "float" in (node.dtype() or ""),
        warn=True,
    ),
    ui.Defect("Cast", "it ignores round_mode", when=lambda node: node.output_dtype() == "float8_e8m0fnu"),
    ui.Defect(
        "QuantizeLinear",
        "it adds the zero point before it rounds, so a value halfway between two steps can go the other way",
        when=_may_have_odd_zero_point,
        repair=repairs.round_first,
        warn=True,
    ),
    ui.Defect("DynamicQuantizeLinear", "it rounds ties the other way, and can give a scale of zero", warn=True),
    ui.Defect(
        "Greater GreaterOrEqual",
        "it takes NaN to be greater than any number",
        when=lambda node: "float" in (node.dtype() or ""),
        repair=repairs.compare_reversed,
    ),
    ui.Defect(
        "ReduceMax ReduceMin",
        "it gives the largest float in place of infinity",
        when=lambda node: node.dtype() in ("float16", "float32", "bfloat16"),
        repair=repairs.keep_infinity,
    ),
    # Attributes and inputs that it ignores
    ui.Defect(
        "Attention",
        "it ignores the window",
        when=lambda node: max(node.attribute(f"{side}_window_size", -1) for side in ("left", "right")) >= 0,
        repair=expand,
    ),
    ui.Defect(
        "Attention",
        "it misplaces the causal mask after past keys",
        when=lambda node: node.attribute("is_causal") and node.input(4),
        repair=expand,
    ),
    ui.Defect(
        "HammingWindow MeanVarianceNormalization",
        "it keeps the constants of the operator's earlier version",
        when=lambda node: _has_new_version(node, 29),
        repair=expand,
    ),
    ui.Defect("SpaceToDepth", "it ignores the mode", when=lambda node: node.attribute("mode") == "CRD", repair=expand),
    ui.Defect("LSTM", "it ignores peepholes", when=lambda node: node.input(7)),
    ui.Defect(
        "Resize",
        "it ignores antialias",
        when=lambda node: node.attribute("antialias", 0) and node.attribute("mode") != "nearest",
    ),
    ui.Defect(
        "Resize",
        "it ignores exclude_outside",
        when=lambda node: node.attribute("exclude_outside", 0) and node.attribute("mode") == "cubic",
    ),
    ui.Defect(
        "Resize",
        "it ignores keep_aspect_ratio_policy",
        when=lambda node: node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch" and node.input(3),
    ),
    ui.Defect("RoiAlign", "its max mode interpolates first", when=lambda node: node.attribute("mode") == "max"),
    ui.Defect(
        "Unique",
        "it sorts the values when they are the only output",
        when=lambda node: not node.attribute("sorted") and not all(map(node.output, range(4))),
    ),
    ui.Defect(
        "DFT",
        "it gives one-sided results the wrong shape, and ignores an axis that is not stored",
        when=lambda node: node.attribute("onesided") or (node.input(2) and node.constant(2) is None),
    ),
    ui.Defect("DFT", "its transform loses about two digits", warn=True),
    # Shapes
    ui.Defect("MaxPool", "it keeps a last window that lies wholly outside the input", when=_has_empty_window),
    ui.Defect(
        "AveragePool",
        "it divides by the wrong count where a dilated window overhangs the padding",
        when=lambda node: (
            node.attribute("ceil_mode", 0)
            and node.attribute("count_include_pad")
            and max(node.attribute("dilations", [1])) > 1
        ),
    ),
    ui.Defect(
        "Tile",
        "it can leave the result unwritten when the repeats are not stored",
        when=lambda node: node.input(1) and not node.input(2) and node.constant(1) is None,
        repair=repairs.tile_by_broadcast,
    ),
    ui.Defect("Pad", "it crashes on cropping more than an axis has", when=_may_crop, repair=repairs.pad_then_crop),
    ui.Defect(
        "Expand Gather",
        "it crashes on a tensor that is always empty",
        when=lambda node: 0 in (node.shape(int(node.op_type == "Gather")) or ()),
    ),
    ui.Defect(
        "Shape Unsqueeze",
        "it reads a stored empty vector as a scalar",
        when=lambda node: node.stored_type(0) and (stored := node.constant(0)) is not None and stored.shape == (0,),
    ),
    # Ties
    ui.Defect(
        "TopK",
        "it gives equal values in another order",
        when=lambda node: node.consumers(1) or node.is_result(1),
        warn=True,
    ),
    ui.Defect("NonMaxSuppression", "it drops a box whose overlap equals the threshold", warn=True),
)
