"""These rules cover quantising, and the kernels for 8-bit integers."""

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import SATURATION, Node, Replacement
from ultra_infer_openvino.defects.neighbours import (
    MOVERS,
    comes_from,
    depends_on_the_call,
    other_summands,
    producer_type,
    reaches,
)
from ultra_infer_openvino.defects.writer import NewNodes, Writer, keep_apart, keep_apart_from_input

_ZERO_POINT = 2


def _may_have_odd_zero_point(node: Node) -> bool:
    if not node.input(_ZERO_POINT) or "int" not in (node.dtype(_ZERO_POINT) or ""):
        return False
    zero_point = node.constant(_ZERO_POINT)
    return zero_point is None or bool((zero_point.astype(int) % 2).any())


def round_before_quantising(node: Node) -> NewNodes:
    """Repair QuantizeLinear, by first rounding the values to multiples of the scale, which leaves no ties."""
    values, scale, zero_point = node.proto.input
    values_shape = node.shape(0)
    scale_shape = node.shape(1)
    if values_shape is None or scale_shape is None or not _can_round_first(node):
        return None

    new = Replacement(node)
    step = scale
    is_per_channel = scale_shape not in ((), (1,))
    if is_per_channel:
        axis = node.attribute("axis", 1) % len(values_shape)
        later_axis_count = len(values_shape) - axis - 1
        step = new.op("Reshape", scale, [-1] + [1] * later_axis_count)
    rounded = new.op("Mul", new.op("Round", new.op("Div", values, step)), step)
    return new.giving(*new.again([rounded, scale, zero_point]))


def _can_round_first(quantise: Node) -> bool:
    is_only_dequantised = not quantise.is_result() and all(
        reader.op_type == "DequantizeLinear" for reader, _ in quantise.consumers()
    )
    # Such a pair must stay as it is, so that the engine makes an int8 kernel of it.
    if is_only_dequantised and quantise.output_dtype() not in ("int16", "uint16"):
        return False
    scale_is_computed = quantise.producer(1) is not None and quantise.constant(1) is None
    if scale_is_computed:  # The last bit of such a scale would decide the ties.
        return False
    return quantise.dtype(0) == quantise.dtype(1) and not quantise.attribute("block_size")


def _may_round_the_other_way(node: Node) -> bool:
    """Adding any zero point costs the last bits of a value, and int16 is computed with an odd one inside."""
    if not node.input(_ZERO_POINT) or "int" not in (node.dtype(_ZERO_POINT) or ""):
        return False
    zero_point = node.constant(_ZERO_POINT)
    is_offset = node.dtype(_ZERO_POINT) == "int16" or zero_point is None or bool(zero_point.astype(int).any())
    return is_offset and node.shape(0) is not None and node.shape(1) is not None and _can_round_first(node)


def _scales_the_summed_axis(node: Node) -> bool:
    """Return whether a DequantizeLinear has a scale for each step of the sum in a matrix product that it feeds."""
    # The weights need not be stored as they are: the repair for CPUs without VNNI computes unsigned ones from them.
    if depends_on_the_call(node, 0) or node.attribute("block_size", 0):
        return False
    shape, scale_shape = node.shape(0) or (), node.shape(1) or ()
    if len(shape) < 2 or scale_shape in ((), (1,)):
        return False
    scales_rows = node.attribute("axis", 1) % len(shape) == len(shape) - 2
    for reader in reaches(node, through=("Transpose",)):
        if reader.op_type in ("Gemm", "MatMul") and reader.input(0) != node.output():
            is_transposed = (producer_type(reader, 1) == "Transpose") != bool(reader.attribute("transB", 0))
            if scales_rows != is_transposed:
                return True
    return False


def _has_steps_of_one_in_16_bits(node: Node) -> bool:
    scale, zero_point = node.constant(1), node.constant(_ZERO_POINT)
    if scale is None or (scale != 1).any() or node.output_dtype() not in ("int16", "uint16"):
        return False
    return not node.input(_ZERO_POINT) or (zero_point is not None and not zero_point.any())


def round_and_saturate(node: Node) -> NewNodes:
    """Repair a QuantizeLinear whose scale is 1, and whose zero point is 0, by writing it out."""
    new = Writer(node)
    limits = np.iinfo(str(node.output_dtype()))
    rounded = new.op("Round", new.cast(node.input(0), np.float32))
    return new.giving(new.cast(new.op("Clip", rounded, float(limits.min), float(limits.max)), limits.dtype))


def _has_scales_off_a_static_channel_axis(node: Node) -> bool:
    if node.shape(1) in (None, (), (1,)) or node.attribute("block_size", 0):
        return False
    if "int" not in (node.output_dtype() or "") or not depends_on_the_call(node, 0):
        return False
    shape = node.shape(0)
    return not shape or min(shape) < 0 or node.attribute("axis", 1) % len(shape) != 1


def quantise_whole_steps(node: Node) -> NewNodes:
    """Repair a QuantizeLinear that has a scale for each channel, by leaving it only the saturation to do."""
    new = Writer(node)
    values, scale = (new.cast(name, np.float32) for name in node.proto.input[:_ZERO_POINT])
    channel_shape = _channel_shape(new, values)
    steps = new.op("Round", new.divide(new.barrier(values), new.op("Reshape", scale, channel_shape)))
    if zero_point := node.input(_ZERO_POINT):
        steps = new.op("Add", steps, new.op("Reshape", new.cast(zero_point, np.float32), channel_shape))
    return new.giving(*new.again([steps, 1.0, np.zeros((), node.output_dtype())], axis=None))


def _channel_shape(new: Writer, values: str) -> str:
    """Add the shape in which one number for each channel broadcasts with the values."""
    # The rank need not be known here, since the engine works it out when it compiles.
    ones = new.op("Expand", 1, new.op("Shape", new.op("Shape", values)))
    return new.op("ScatterElements", ones, [new.node.attribute("axis", 1)], [-1])


def _has_fixed_values_and_a_given_zero_point(node: Node) -> bool:
    return depends_on_the_call(node, _ZERO_POINT) and not depends_on_the_call(node, 0)


def subtract_and_scale(node: Node) -> NewNodes:
    """Repair DequantizeLinear, by writing it out."""
    if node.attribute("block_size", 0) or node.shape(1) is None or node.output_dtype() is None:
        return None
    new = Writer(node)
    values, scale, zero_point = (new.cast(name, np.float32) for name in node.proto.input)
    is_per_channel = node.shape(1) not in ((), (1,))
    shape = _channel_shape(new, values) if is_per_channel else new.op("Identity", np.zeros(0, np.int64))
    offset = new.op("Neg", new.barrier(new.op("Reshape", zero_point, shape)))
    result = new.op("Mul", new.op("Add", values, offset), new.op("Reshape", scale, shape))
    return new.giving(new.cast(result, np.dtype(node.output_dtype())))


def _changes_the_sign_of_quantised_bytes(node: Node) -> bool:
    return producer_type(node) == "QuantizeLinear" and {node.dtype(), node.output_dtype()} == {"int8", "uint8"}


def _follows_dequantising(node: Node) -> bool:
    dequantise = node.producer(0)
    return dequantise is not None and dequantise.op_type == "DequantizeLinear" and not dequantise.stored_type(0)


def _has_several_filters_for_each_dequantised_row(node: Node) -> bool:
    if node.attribute("group") == 1 or not _follows_dequantising(node):
        return False
    weights_shape = node.shape(1) or ()
    return len(weights_shape) == 3 and weights_shape[1] == 1 and weights_shape[0] != node.attribute("group")


def _has_scales_and_a_fixed_summand(node: Node) -> bool:
    has_fixed_summand = any(not depends_on_the_call(reader, position) for reader, position in other_summands(node))
    return has_fixed_summand and node.shape(1) not in ((), (1,))


def _reads_values_with_a_zero_point(node: Node) -> bool:
    dequantise = node.producer(0)
    if dequantise is None or not _follows_dequantising(node) or not dequantise.input(_ZERO_POINT):
        return False
    zero_point = dequantise.constant(_ZERO_POINT)
    return zero_point is None or bool(zero_point.any())


def _may_reduce_the_middle_of_three_dequantised_axes(node: Node) -> bool:
    shape = node.shape()
    if shape and len(shape) != 3:
        return False
    # The axes are an input or an attribute, by operator set. They are None if they are computed or left out.
    axes = node.constant(1) if node.input(1) else node.attribute("axes")
    may_reduce_the_middle = axes is None or 1 in axes or -2 in axes
    return may_reduce_the_middle and comes_from(node, ("DequantizeLinear",), through=MOVERS | {"MaxPool", "Relu"})


def _clips_away_from_zero_before_quantising(node: Node) -> bool:
    """A quantised range always holds zero, so only such bounds can lie wholly outside it."""
    lowest, highest = node.constant(1), node.constant(2)
    excludes_zero = (lowest is not None and (lowest > 0).any()) or (highest is not None and (highest < 0).any())
    return bool(excludes_zero) and any(reader.op_type == "QuantizeLinear" for reader, _ in node.consumers())


def _is_quantised_twice(node: Node) -> bool:
    first_steps = [reader for reader, _ in node.consumers() if reader.op_type == "QuantizeLinear"]
    readers = (reader for step in first_steps for reader in reaches(step, ("DequantizeLinear", "Identity", "Relu")))
    return any(reader.op_type == "QuantizeLinear" for reader in readers)


RULES = (
    SATURATION,
    ui.Defect(
        "QuantizeLinear",
        "it takes quantising to 16 bits in steps of 1 for a Cast, which neither rounds nor saturates",
        when=_has_steps_of_one_in_16_bits,
        repair=round_and_saturate,
    ),
    ui.Defect(
        "QuantizeLinear",
        "it applies the scales to the wrong axis, unless they are for the channels of a static shape",
        when=_has_scales_off_a_static_channel_axis,
        repair=quantise_whole_steps,
    ),
    ui.Defect(
        "QuantizeLinear",
        "it adds the zero point before it rounds, so a value halfway between two steps can go the other way",
        when=_may_have_odd_zero_point,
        repair=round_before_quantising,
        warn=True,
    ),
    ui.Defect("DynamicQuantizeLinear", "it rounds ties the other way, and can give a scale of zero", warn=True),
    ui.Defect(
        "QuantizeLinear",
        "it rounds after an offset of its own, which moves values at or near a tie",
        when=_may_round_the_other_way,
        repair=round_before_quantising,
    ),
    ui.Defect(
        "DequantizeLinear",
        "it takes the scales of a product's weights to be one for each output",
        when=_scales_the_summed_axis,
        repair=keep_apart,
    ),
    ui.Defect(
        "DequantizeLinear",
        "it subtracts fixed values from a zero point that is given at the call, and so flips their sign",
        when=_has_fixed_values_and_a_given_zero_point,
        repair=subtract_and_scale,
    ),
    ui.Defect(
        "DequantizeLinear",
        "it folds a summand into the zero points, though it varies along another axis",
        when=_has_scales_and_a_fixed_summand,
        repair=keep_apart,
    ),
    ui.Defect(
        "Conv",
        "its integer kernel mixes up several filters for each channel of a one-dimensional input",
        when=_has_several_filters_for_each_dequantised_row,
        repair=keep_apart_from_input,
    ),
    ui.Defect(
        "Cast CastLike",
        "it quantises straight to the type of the Cast, and so saturates where that should wrap around",
        when=_changes_the_sign_of_quantised_bytes,
        repair=keep_apart_from_input,
    ),
    ui.Defect(
        "Clip",
        "it clips dequantised values as integers, and rounds the bounds to those",
        when=_follows_dequantising,
        repair=keep_apart_from_input,
    ),
    ui.Defect(
        "Concat",
        "it crashes on moving two steps of quantising before a Concat",
        when=_is_quantised_twice,
        repair=keep_apart,
    ),
    ui.Defect(
        "AveragePool",
        "it can lose the zero point when it averages quantised values",
        when=_reads_values_with_a_zero_point,
        repair=keep_apart_from_input,
    ),
    ui.Defect(
        "ReduceMean ReduceSum",
        "it reduces quantised values along the middle of three axes, and writes only the first row",
        when=_may_reduce_the_middle_of_three_dequantised_axes,
        repair=keep_apart_from_input,
    ),
    ui.Defect(
        "Clip",
        "it merges a Clip into the quantising after it, though their ranges do not overlap",
        when=_clips_away_from_zero_before_quantising,
        repair=keep_apart,
    ),
)
