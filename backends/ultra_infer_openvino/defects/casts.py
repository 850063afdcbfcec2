"""These rules cover the types that the engine lacks, and casts between types."""

import ml_dtypes
import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement, expand
from ultra_infer_openvino.defects.neighbours import FLOATS, MOVERS, reaches, reads_floats
from ultra_infer_openvino.defects.writer import NewNodes, Writer, keep_apart_from_input
from ultra_infer_openvino.integers import ACCUMULATIONS, NARROWED_DTYPES, computes_on_data, integer_nodes_downstream

_WIDE_RANGE_FLOATS = ("float32", "float64", "bfloat16")
"""The floats that can hold values too large for the engine's integers. float16 ends at 65,504."""

_HIGH_BYTE_TYPES = {"int16": np.int8, "uint16": np.uint8}
"""For each 16-bit integer, the type of its upper half."""

_COMPUTED_TYPES = ("bool", "float32", "int8", "int32", "uint8")
"""The types that the engine takes in as they are. It converts the others, into memory of its own."""

_MAY_CHANGE_NOTHING = MOVERS | {"Add", "Cast", "CastLike", "Div", "Mul", "Pow", "Sub", "Sum"}
"""The operators that the optimiser removes if their other operands make them idle, as in a product with 1."""


def _reads_or_writes_float64(node: Node) -> bool:
    return "float64" in (node.dtype(), node.output_dtype())


def _casts_float_data_to_wide_integer(node: Node) -> bool:
    if node.output_dtype() not in NARROWED_DTYPES:
        return False
    return node.dtype() in _WIDE_RANGE_FLOATS and computes_on_data(node)


def _casts_float_data_to_integers_that_are_summed(node: Node) -> bool:
    """Integer inputs are checked at each call, but nothing limits the size of those that are made from floats."""
    if node.output_dtype() != "int32" or node.dtype() not in _WIDE_RANGE_FLOATS:
        return False
    readers = integer_nodes_downstream(node.consumers())
    return any(reader.op_type in ACCUMULATIONS for reader in readers) and computes_on_data(node)


def _casts_float_to_4_bit_integer(node: Node) -> bool:
    return node.output_dtype() in ("int4", "uint4") and reads_floats(node)


def _casts_to_float8_with_saturation(node: Node) -> bool:
    return node.output_dtype() in ("float8_e4m3fn", "float8_e5m2") and bool(node.attribute("saturate", 1))


def _casts_like_a_type_with_rules(node: Node) -> bool:
    target_type = node.dtype(1) or ""
    return target_type.startswith("float8") or target_type in (*NARROWED_DTYPES, *_HIGH_BYTE_TYPES)


def _must_wrap_to_16_bits(node: Node) -> bool:
    source_type, target_type = node.dtype() or "", node.output_dtype()
    if target_type not in _HIGH_BYTE_TYPES or not source_type.startswith(("int", "uint")):
        return False
    return not np.can_cast(source_type, target_type)


def saturate_before_cast(node: Node) -> NewNodes:
    """Repair a Cast to an 8-bit float, by first limiting the values to that type's range.

    This is done with Where, because Clip would turn NaN into a number.
    """
    new = Replacement(node)
    limit = float(ml_dtypes.finfo(np.dtype(node.output_dtype())).max)
    values = new.cast(node.input(0), np.float32)
    values = new.op("Where", new.op("Less", limit, values), limit, values)
    values = new.op("Where", new.op("Less", values, -limit), -limit, values)
    return new.giving(*new.again([values]))


def wrap_byte_by_byte(node: Node) -> NewNodes:
    """Repair a Cast to a 16-bit integer, by joining two casts to bytes, which the engine does wrap around.

    The arithmetic is in float32, where it is exact: an int32 without its low byte has 24 bits.
    """
    new = Writer(node)
    values = new.cast(node.proto.input[0], np.int32)
    low_byte = new.cast(values, np.uint8)
    upper_bits = new.cast(new.op("Sub", values, new.cast(low_byte, np.int32)), np.float32)
    shifted = new.cast(new.op("Mul", upper_bits, 1 / 256), np.int32)
    high_byte = new.cast(shifted, _HIGH_BYTE_TYPES[str(node.output_dtype())])
    wrapped = new.op("Add", new.op("Mul", new.cast(high_byte, np.float32), 256.0), new.cast(low_byte, np.float32))
    return new.giving(*new.again([wrapped]))


def _casts_a_later_output_to_bool(node: Node) -> bool:
    producer = node.producer(0)
    is_later_output = producer is not None and producer.output(0) != node.input(0)
    return is_later_output and node.output_dtype() == "bool" and node.dtype() != "bool"


def compare_with_zero(node: Node) -> NewNodes:
    """Repair a Cast of floats to bool. NaN does not equal zero, and so is true."""
    new = Writer(node)
    return new.giving(new.op("Not", new.op("Equal", node.input(0), new.number(0))))


def _may_pass_a_dynamic_input_out(node: Node) -> bool:
    """Return whether the optimiser may leave nothing but this Cast between an input and an output of the model."""
    reaches_a_result = node.is_result() or any(
        reader.op_type in _MAY_CHANGE_NOTHING and reader.is_result() for reader in reaches(node, _MAY_CHANGE_NOTHING)
    )
    if not reaches_a_result or node.dtype() not in _COMPUTED_TYPES:
        return False
    return min(node.shape() or [-1]) < 0 and node.shape() != () and _may_be_an_input(node)


def _may_be_an_input(node: Node) -> bool:
    """Return whether only nodes that may change nothing lie between an input of the model and this node."""
    pending = [node]
    visited = {node}
    while pending:
        current = pending.pop()
        for position, name in enumerate(current.proto.input):
            producer = current.producer(position)
            if producer is None and name and not current.stored_type(position):
                return True
            if producer is not None and producer.op_type in _MAY_CHANGE_NOTHING and producer not in visited:
                visited.add(producer)
                pending.append(producer)
    return False


RULES = (
    ui.Defect(
        "*",
        "it computes float64 as float32",
        when=_reads_or_writes_float64,
        warn=True,
    ),
    ui.Defect(
        "Cast",
        "it computes integers in 32 bits, and a float can be larger",
        when=_casts_float_data_to_wide_integer,
        warn=True,
    ),
    ui.Defect(
        "Cast",
        "it sums integers as float32, and those that are made from floats can be past 2**24",
        when=_casts_float_data_to_integers_that_are_summed,
        warn=True,
    ),
    ui.Defect(
        "CastLike",
        "it hides a Cast from the rules for that operator",
        when=_casts_like_a_type_with_rules,
        repair=expand,
    ),
    ui.Defect(
        "Cast",
        "it keeps 16-bit integers in 32 bits, so they do not wrap around",
        when=_must_wrap_to_16_bits,
        repair=wrap_byte_by_byte,
    ),
    ui.Defect(
        "Cast",
        "it does not saturate 8-bit floats",
        when=_casts_to_float8_with_saturation,
        repair=saturate_before_cast,
    ),
    ui.Defect(
        "Cast CastLike",
        "it wraps around a float that is out of range, which ONNX leaves undefined and its reference may make zero",
        when=_casts_float_to_4_bit_integer,
        warn=True,
    ),
    ui.Defect("Cast", "it ignores round_mode", when=lambda node: node.output_dtype() == "float8_e8m0fnu"),
    ui.Defect(
        "Cast CastLike",
        "it casts the first output of a node to bool, whichever one was meant",
        when=_casts_a_later_output_to_bool,
        repair=keep_apart_from_input,
    ),
    ui.Defect(
        "Cast CastLike",
        "it casts NaN to false",
        when=lambda node: node.output_dtype() == "bool" and node.dtype() in FLOATS,
        repair=compare_with_zero,
    ),
    ui.Defect(
        "Cast CastLike",
        "where it drops the only node between an input and an output, it writes to an earlier call's input",
        when=_may_pass_a_dynamic_input_out,
        repair=keep_apart_from_input,
    ),
)
