"""These rules list the nodes on which OpenVINO is known to give a wrong answer without an error, or to crash.

A node that matches a rule is repaired if the rule's `repair` can do it, else warned about if the rule says `warn`,
and else refused. In a rule's reason, "it" is the engine. The rules are at the end, after the tests that they use.
"""

import math

import ultra_infer as ui
from ultra_infer.graph import SATURATION, Node, computing_in, expand
from ultra_infer_openvino import repairs
from ultra_infer_openvino.integers import (
    COMPUTED_IN_FLOAT32,
    EXACT_IN_FLOAT32,
    MULTIPLICATIONS,
    NARROWED_DTYPES,
    computes_on_data,
    stores_integer_above,
)

REVIEWED_OPSET = 29
"""The newest operator set that these rules cover.

The engine reads any operator as the newest version that it knows, so a graph in a later set is lowered to this one.
"""

_INT32_MAX = 2**31 - 1
_HALF_OF_INT32_RANGE = 2**30

_WIDER_TYPES = {"int8": "int32", "uint8": "int32", "int16": "int32", "uint16": "int32"}
"""For each short integer, the type in which its arithmetic does not saturate."""

# The positions of inputs.
_ATTENTION_MASK = 3
_ATTENTION_PAST_KEY = 4
_ATTENTION_KEY_LENGTHS = 6
_LSTM_PEEPHOLES = 7
_RESIZE_SIZES = 3
_ZERO_POINT = 2
_DFT_AXIS = 2

_UNIQUE_OUTPUT_COUNT = 4


# Tests for the rules on numbers


def _reads_floats(node: Node) -> bool:
    return "float" in (node.dtype() or "")


def _reads_or_writes_float64(node: Node) -> bool:
    return "float64" in (node.dtype(), node.output_dtype())


def _product_may_be_inexact(node: Node) -> bool:
    is_narrowed = node.dtype() in NARROWED_DTYPES
    is_int32_through_float32 = node.dtype() == "int32" and node.op_type in COMPUTED_IN_FLOAT32
    return (is_narrowed or is_int32_through_float32) and computes_on_data(node)


def _casts_float_data_to_wide_integer(node: Node) -> bool:
    if node.output_dtype() not in NARROWED_DTYPES:
        return False
    return node.dtype() in ("float32", "float64", "bfloat16") and computes_on_data(node)


def _casts_float_to_4_bit_integer(node: Node) -> bool:
    return node.output_dtype() in ("int4", "uint4") and _reads_floats(node)


def _casts_to_float8_with_saturation(node: Node) -> bool:
    return node.output_dtype() in ("float8_e4m3fn", "float8_e5m2") and bool(node.attribute("saturate", 1))


def _casts_like_float8_or_wide_integer(node: Node) -> bool:
    target_type = node.dtype(1) or ""
    return target_type.startswith("float8") or target_type in NARROWED_DTYPES


def _may_shift_signed_integer_too_far(node: Node) -> bool:
    if not (node.dtype() or "").startswith("int"):
        return False
    amounts = node.constant(1)
    if amounts is None:
        return True
    computed_bits = min(8 * amounts.itemsize, 32)
    is_safe = (amounts >= 0) & (amounts < computed_bits - 1)
    return not is_safe.all()


def _may_have_odd_zero_point(node: Node) -> bool:
    if not node.input(_ZERO_POINT) or "int" not in (node.dtype(_ZERO_POINT) or ""):
        return False
    zero_point = node.constant(_ZERO_POINT)
    return zero_point is None or bool((zero_point.astype(int) % 2).any())


# Tests for the rules on attributes and inputs that the engine ignores


def _may_hide_every_key_in_bfloat16(node: Node) -> bool:
    has_boolean_mask = node.dtype(_ATTENTION_MASK) == "bool"
    return node.dtype() == "bfloat16" and (has_boolean_mask or bool(node.input(_ATTENTION_KEY_LENGTHS)))


def _has_attention_window(node: Node) -> bool:
    return any(node.attribute(name, -1) >= 0 for name in ("left_window_size", "right_window_size"))


def _was_redefined_in_opset_29(node: Node) -> bool:
    return node.schema is not None and node.schema.since_version >= 29


def _keeps_aspect_ratio(node: Node) -> bool:
    """The policy applies only to a Resize that is given sizes, and not scales."""
    return node.attribute("keep_aspect_ratio_policy", "stretch") != "stretch" and bool(node.input(_RESIZE_SIZES))


def _is_unsorted_and_omits_an_output(node: Node) -> bool:
    has_every_output = all(node.output(index) for index in range(_UNIQUE_OUTPUT_COUNT))
    return not node.attribute("sorted") and not has_every_output


def _is_one_sided_or_has_computed_axis(node: Node) -> bool:
    if node.attribute("onesided"):
        return True
    return bool(node.input(_DFT_AXIS)) and node.constant(_DFT_AXIS) is None


# Tests for the rules on shapes and ties


def _may_have_window_outside_input(node: Node) -> bool:
    """Return whether a pool's `ceil_mode` can add a last window that starts past the end of the input."""
    if not node.attribute("ceil_mode", 0) or node.attribute("auto_pad", "NOTSET") != "NOTSET":
        return False
    kernel = node.attribute("kernel_shape", ())
    rank = len(kernel)
    strides = node.attribute("strides", [1] * rank)
    dilations = node.attribute("dilations", [1] * rank)
    pads = node.attribute("pads", [0] * (2 * rank))
    input_shape = node.shape() or ()
    sizes = input_shape[2:] or [-1] * rank  # The first two axes are the batch and the channels.

    axes = zip(sizes, kernel, strides, dilations, pads[:rank], pads[rank:], strict=False)
    for size, width, stride, dilation, pad_before, pad_after in axes:
        window = (width - 1) * dilation + 1
        # For a dynamic axis, one length for each remainder of the stride stands for all lengths.
        lengths = [size] if size >= 0 else range(window, window + stride)
        for length in lengths:
            last_start = math.ceil((pad_before + length + pad_after - window) / stride) * stride
            if last_start >= pad_before + length:
                return True
    return False


def _counts_padding_in_overhanging_dilated_window(node: Node) -> bool:
    if not node.attribute("ceil_mode", 0) or not node.attribute("count_include_pad"):
        return False
    return any(dilation > 1 for dilation in node.attribute("dilations", ()))


def _has_computed_repeats(node: Node) -> bool:
    """Only the oldest version of Tile has a third input, and its second means something else."""
    return bool(node.input(1)) and not node.input(2) and node.constant(1) is None


def _may_both_pad_and_crop(node: Node) -> bool:
    if node.attribute("mode") != "constant" or not node.input(1):
        return False
    pads = node.constant(1)
    return pads is None or bool((pads < 0).any() and (pads > 0).any())


def _has_always_empty_operand(node: Node) -> bool:
    """The operand that matters is the data of Expand, and the indices of Gather."""
    position = 1 if node.op_type == "Gather" else 0
    return 0 in (node.shape(position) or ())


def _reads_stored_empty_vector(node: Node) -> bool:
    if not node.stored_type(0):
        return False
    values = node.constant(0)
    return values is not None and values.shape == (0,)


def _uses_indices(node: Node) -> bool:
    """The order of equal values shows only in the indices, which are the second output of TopK."""
    return bool(node.consumers(1)) or node.is_result(1)


DEFECTS = (
    # Numbers
    SATURATION,
    ui.Defect(
        "*",
        "it computes float64 as float32",
        when=_reads_or_writes_float64,
        warn=True,
    ),
    ui.Defect(
        "*",
        "it computes integers in 32 bits, and a stored value does not fit",
        when=stores_integer_above(_INT32_MAX, NARROWED_DTYPES),
    ),
    ui.Defect(
        "Add Sub Sum",
        "it adds integers in 32 bits, and a stored value is near that limit",
        when=stores_integer_above(_HALF_OF_INT32_RANGE, NARROWED_DTYPES),
        warn=True,
    ),
    ui.Defect(
        " ".join(sorted(COMPUTED_IN_FLOAT32 - {"Clip"})),
        "it computes this on integers as float32, and a stored value is past 2**24",
        when=stores_integer_above(EXACT_IN_FLOAT32, (*NARROWED_DTYPES, "int32")),
        warn=True,
    ),
    ui.Defect(
        " ".join(MULTIPLICATIONS),
        "it computes integers in 32 bits or as float32, and a product can outgrow that",
        when=_product_may_be_inexact,
        warn=True,
    ),
    ui.Defect(
        "Cast",
        "it computes integers in 32 bits, and a float can be larger",
        when=_casts_float_data_to_wide_integer,
        warn=True,
    ),
    ui.Defect(
        "Add Sub Mul",
        "its short integers saturate, where other engines wrap around",
        when=lambda node: node.dtype() in _WIDER_TYPES,
        repair=computing_in(**_WIDER_TYPES),
    ),
    ui.Defect(
        "BitShift",
        "it mishandles negative and oversized shifts of signed integers",
        when=_may_shift_signed_integer_too_far,
    ),
    ui.Defect(
        "BitShift",
        "it shifts in at most 32 bits, and saturates where bits should be dropped",
        when=lambda node: node.attribute("direction") == "LEFT" and computes_on_data(node),
        warn=True,
    ),
    ui.Defect(
        "CastLike",
        "it hides a Cast from the rules for that operator",
        when=_casts_like_float8_or_wide_integer,
        repair=expand,
    ),
    ui.Defect(
        "Cast",
        "it does not saturate 8-bit floats",
        when=_casts_to_float8_with_saturation,
        repair=repairs.saturate_before_cast,
    ),
    ui.Defect(
        "Cast CastLike",
        "it wraps around a float that is out of range, which ONNX leaves undefined and its reference may make zero",
        when=_casts_float_to_4_bit_integer,
        warn=True,
    ),
    ui.Defect("Cast", "it ignores round_mode", when=lambda node: node.output_dtype() == "float8_e8m0fnu"),
    ui.Defect(
        "QuantizeLinear",
        "it adds the zero point before it rounds, so a value halfway between two steps can go the other way",
        when=_may_have_odd_zero_point,
        repair=repairs.round_before_quantising,
        warn=True,
    ),
    ui.Defect("DynamicQuantizeLinear", "it rounds ties the other way, and can give a scale of zero", warn=True),
    ui.Defect(
        "Greater GreaterOrEqual",
        "it takes NaN to be greater than any number",
        when=_reads_floats,
        repair=repairs.compare_with_less,
    ),
    ui.Defect(
        "ReduceMax ReduceMin",
        "it gives the largest float in place of infinity",
        when=lambda node: node.dtype() in ("float16", "float32", "bfloat16"),
        repair=repairs.restore_infinity,
    ),
    # Attributes and inputs that it ignores
    ui.Defect(
        "Attention",
        "it ignores the window",
        when=_has_attention_window,
        repair=expand,
    ),
    ui.Defect(
        "Attention",
        "it misplaces the causal mask after past keys",
        when=lambda node: node.attribute("is_causal") and node.input(_ATTENTION_PAST_KEY),
        repair=expand,
    ),
    ui.Defect(
        "Attention",
        "without AVX-512, its bfloat16 kernel does not give zeros for a query that sees no key",
        when=_may_hide_every_key_in_bfloat16,
        repair=computing_in(bfloat16="float32"),
    ),
    ui.Defect(
        "HammingWindow MeanVarianceNormalization",
        "it keeps the constants of the operator's earlier version",
        when=_was_redefined_in_opset_29,
        repair=expand,
    ),
    ui.Defect("SpaceToDepth", "it ignores the mode", when=lambda node: node.attribute("mode") == "CRD", repair=expand),
    ui.Defect("LSTM", "it ignores peepholes", when=lambda node: node.input(_LSTM_PEEPHOLES)),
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
        when=_keeps_aspect_ratio,
    ),
    ui.Defect("RoiAlign", "its max mode interpolates first", when=lambda node: node.attribute("mode") == "max"),
    ui.Defect(
        "Unique",
        "it sorts the values when they are the only output",
        when=_is_unsorted_and_omits_an_output,
    ),
    ui.Defect(
        "DFT",
        "it gives one-sided results the wrong shape, and ignores an axis that is not stored",
        when=_is_one_sided_or_has_computed_axis,
    ),
    ui.Defect("DFT", "its transform loses about two digits", warn=True),
    # Shapes
    ui.Defect(
        "MaxPool", "it keeps a last window that lies wholly outside the input", when=_may_have_window_outside_input
    ),
    ui.Defect(
        "AveragePool",
        "it divides by the wrong count where a dilated window overhangs the padding",
        when=_counts_padding_in_overhanging_dilated_window,
    ),
    ui.Defect(
        "Tile",
        "it can leave the result unwritten when the repeats are not stored",
        when=_has_computed_repeats,
        repair=repairs.tile_by_broadcast,
    ),
    ui.Defect(
        "Pad", "it crashes on cropping more than an axis has", when=_may_both_pad_and_crop, repair=repairs.pad_then_crop
    ),
    ui.Defect(
        "Expand Gather",
        "it crashes on a tensor that is always empty",
        when=_has_always_empty_operand,
    ),
    ui.Defect(
        "Shape Unsqueeze",
        "it reads a stored empty vector as a scalar",
        when=_reads_stored_empty_vector,
    ),
    # Ties
    ui.Defect(
        "TopK",
        "it gives equal values in another order",
        when=_uses_indices,
        warn=True,
    ),
    ui.Defect("NonMaxSuppression", "it drops a box whose overlap equals the threshold", warn=True),
)
