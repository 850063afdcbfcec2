"""These rules cover tensors that have no elements."""

from collections.abc import Sequence

import numpy as np
import onnx

import ultra_infer as ui
from ultra_infer.graph import Node, subgraphs
from ultra_infer_openvino.defects.neighbours import output_shape, producer_type
from ultra_infer_openvino.defects.writer import NewNodes, Writer, keep_apart

_EMPTY_MEANS_NONE = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "Squeeze": (1,),
    "Unsqueeze": (1,),
}
"""By operator, the inputs that list sizes or axes. The engine understands an empty list there, as in a reduction."""

_CAN_MAKE_EMPTY = frozenset(
    {"Compress", "Constant", "ConstantOfShape", "Expand", "Pad", "Range", "Resize", "Shape", "Slice", "Split"}
    | {"Tile", "TopK"}
)
"""The operators whose result can be empty though no input is."""

_BROADCASTING = frozenset(
    {"Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Clip", "Div", "Equal", "Greater", "GreaterOrEqual"}
    | {"Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum", "Xor"}
)


def _stored_empty_operands(node: Node) -> list[int]:
    """Return the positions of the inputs that are stored and empty, and that the engine would take for scalars."""
    if node.domain:
        return []
    lists = (1,) if node.op_type.startswith("Reduce") else _EMPTY_MEANS_NONE.get(node.op_type, ())
    positions = range(len(node.proto.input))
    return [position for position in positions if position not in lists and 0 in (node.stored_shape(position) or ())]


def _is_always_empty(node: Node, position: int) -> bool:
    """Return whether an input has a length of 0 that goes back to a real cause.

    An inferred 0 alone proves nothing: ONNX infers one for a dynamic Attention, and some exporters declare one for a
    dynamic axis. The repairs here would then put zeros in place of real values.
    """
    if 0 not in (node.shape(position) or ()):
        return False
    while (producer := node.producer(position)) is not None:
        empty_inputs = [index for index in range(len(producer.proto.input)) if 0 in (producer.shape(index) or ())]
        if not empty_inputs:
            return producer.op_type in _CAN_MAKE_EMPTY or _has_a_body_that_reads_nothing(producer)
        node, position = producer, empty_inputs[0]
    return True


def _has_a_body_that_reads_nothing(node: Node) -> bool:
    """Return whether a node in one of this one's subgraphs reads an empty tensor from outside."""
    names = {name for body in subgraphs(node.proto) for inner in body.node for name in inner.input}
    known_types = filter(None, map(node.type_of, names))
    lengths = (length for known_type in known_types for length in known_type.tensor_type.shape.dim)
    return any(length.HasField("dim_value") and length.dim_value == 0 for length in lengths)


def _has_always_empty_result(node: Node) -> bool:
    if node.op_type in ("Constant", "ConstantOfShape") or node.domain or len(node.proto.output) != 1:
        return False
    if min(output_shape(node) or [-1]) != 0:
        return False
    return any(_is_always_empty(node, position) for position in range(len(node.proto.input)))


def _joins_tensors_that_are_empty_across(node: Node) -> bool:
    """Return whether an operand of Concat is empty along an axis other than the one that is joined."""
    for position in range(len(node.proto.input)):
        shape = list(node.shape(position) or ())
        if shape:
            del shape[node.attribute("axis")]
        if 0 in shape and _is_always_empty(node, position):
            return True
    return False


def _summed_axes(node: Node) -> tuple[int, int]:
    """Return the axis of each operand of a matrix product that is summed over."""
    if node.op_type == "Gemm":
        return (0 if node.attribute("transA") else 1), (1 if node.attribute("transB") else 0)
    return -1, (0 if len(node.shape(1) or ()) == 1 else -2)


def _sums_over_empty_axis(node: Node) -> bool:
    for position, axis in enumerate(_summed_axes(node)):
        shape = node.shape(position)
        if shape and shape[axis] == 0 and _is_always_empty(node, position):
            return True
    return False


def _zeros(new: Writer, shape: str | Sequence[int], dtype: str | None) -> str:
    return new.op("ConstantOfShape", shape, value=onnx.numpy_helper.from_array(np.zeros(1, dtype)))


def compute_empty_operands(node: Node) -> NewNodes:
    """Repair a node that reads stored empty tensors, by making those from their shapes."""
    new = Writer(node)
    inputs = list(node.proto.input)
    for position in _stored_empty_operands(node):
        inputs[position] = _zeros(new, node.shape(position) or (), node.dtype(position))
    return new.giving(*new.again(inputs))


def give_empty_result(node: Node) -> NewNodes:
    """Repair a node whose result has no elements and a static shape, by making that from its shape."""
    new = Writer(node)
    return new.giving(_zeros(new, output_shape(node) or (), node.output_dtype()))


def gather_nothing(node: Node) -> NewNodes:
    """Repair a Gather whose data or indices are empty, by working out the shape of its empty result."""
    known_shape = node.shape()
    if known_shape is None:
        return None
    new = Writer(node)
    axis = node.attribute("axis") % len(known_shape)
    shape, indices_shape = (new.op("Shape", name) for name in node.proto.input)
    before, after = new.op("Slice", shape, [0], [axis]), new.op("Slice", shape, [axis + 1], [len(known_shape)])
    return new.giving(_zeros(new, new.op("Concat", before, indices_shape, after, axis=0), node.dtype()))


def join_nothing(node: Node) -> NewNodes:
    """Repair a Concat of empty tensors, by working out the shape of its empty result."""
    new = Writer(node)
    rank = max(len(node.shape(position) or ()) for position in range(len(node.proto.input)))
    is_joined_axis = np.arange(rank) == node.attribute("axis") % rank
    shape, *other_shapes = (new.op("Shape", name) for name in node.proto.input)
    for other_shape in other_shapes:
        shape = new.op("Add", shape, new.op("Where", is_joined_axis, other_shape, 0))
    return new.giving(_zeros(new, shape, node.output_dtype()))


def multiply_zeros(node: Node) -> NewNodes:
    """Repair a matrix product over an empty axis, by giving that axis one zero in both operands."""
    new = Writer(node)
    inputs = list(node.proto.input)
    for position, axis in enumerate(_summed_axes(node)):
        shape = node.shape(position)
        if shape is None:
            return None
        is_summed_axis = np.arange(len(shape)) == axis % len(shape)
        inputs[position] = _zeros(new, new.op("Where", is_summed_axis, 1, new.op("Shape", inputs[position])), new.dtype)
    return new.giving(*new.again(inputs))


def pass_through(node: Node) -> NewNodes:
    """Repair a node that should change nothing."""
    new = Writer(node)
    return new.giving(new.op("Identity", node.input(0)))


def _may_flatten_to_no_rows(node: Node) -> bool:
    """With the usual axis, 1, the engine's guess for a length of 0 is right."""
    shape = node.shape()
    return shape is not None and min(shape, default=1) <= 0 and len(shape[: node.attribute("axis")]) > 1


def flatten_by_lengths(node: Node) -> NewNodes:
    """Repair Flatten, by working out both lengths of the result."""
    new = Writer(node)
    values, axes, split = node.proto.input[0], range(len(node.shape() or ())), node.attribute("axis")
    lengths = []
    for group in (axes[:split], axes[split:]):
        length = new.op("Identity", [1])
        for axis in group:
            length = new.op("Mul", length, new.sizes(values, [axis]))
        lengths.append(length)
    return new.giving(new.reshape(values, new.op("Concat", *lengths, axis=0)))


def _listed_axes(node: Node) -> list[int]:
    stored = node.constant(1)
    return list(node.attribute("axes", [])) if stored is None else stored.ravel().tolist()


def reshape_nothing(node: Node) -> NewNodes:
    """Repair a Squeeze, Unsqueeze or Transpose of an empty tensor, by working out the shape of its result."""
    new = Writer(node)
    rank, listed = len(node.shape() or ()), _listed_axes(node)
    if node.op_type == "Transpose":
        sources = node.attribute("perm", list(reversed(range(rank))))
    elif node.op_type == "Squeeze":
        sources = [axis for axis in range(rank) if axis not in listed and axis - rank not in listed]
    else:
        sources = list(range(rank))
        for axis in sorted(axis % (rank + len(listed)) for axis in listed):
            sources.insert(axis, rank)  # This is the place of the 1 that is appended to the shape.
    lengths = new.op("Concat", new.op("Shape", node.input(0)), [1], axis=0)
    return new.giving(_zeros(new, new.op("Gather", lengths, sources), node.dtype()))


def _splits_nothing_off_a_dynamic_axis(node: Node) -> bool:
    """Return whether a Split of a dynamic axis has a stored length of 0.

    ONNX infers no lengths along such an axis, so the other rules here would not see that this part is empty.
    """
    lengths, shape = node.constant(1), node.shape()
    return lengths is not None and 0 in lengths and shape is not None and shape[node.attribute("axis")] < 0


def split_by_computed_lengths(node: Node) -> NewNodes:
    """Repair a Split, by computing each length of 0 at the call, so that the engine cannot count on it."""
    new = Writer(node)
    values, lengths = node.proto.input
    remainder = new.op("Sub", new.sizes(values, [node.attribute("axis")]), new.reduce("ReduceSum", lengths, [0]))
    return new.giving(*new.again([values, new.op("Where", new.op("Equal", lengths, 0), remainder, lengths)]))


def _selects_nothing(node: Node) -> bool:
    condition = node.constant(1)
    return condition is not None and not condition.any()


def slice_nothing(node: Node) -> NewNodes:
    """Repair a Compress that selects nothing, with an empty slice."""
    new = Writer(node)
    axis = node.attribute("axis")
    if axis is None:
        return new.giving(_zeros(new, [0], node.dtype()))
    return new.giving(new.op("Slice", node.input(0), [0], [0], [axis]))


def _broadcasts_an_empty_operand(node: Node) -> bool:
    positions = range(len(node.proto.input))
    if not any(_is_always_empty(node, position) for position in positions):
        return False
    return all(node.shape(position) is not None for position in positions) and node.output_dtype() is not None


def broadcast_nothing(node: Node) -> NewNodes:
    """Repair an elementwise node that has an empty operand, by working out the shape of its empty result."""
    new = Writer(node)
    ranks = [len(node.shape(position) or ()) for position in range(len(node.proto.input))]
    shape = new.op("Identity", [1] * max(ranks))
    for name, rank in zip(node.proto.input, ranks, strict=True):
        if rank == 0:
            continue
        lengths = new.op("Shape", name)
        if rank < max(ranks):
            lengths = new.op("Concat", [1] * (max(ranks) - rank), lengths, axis=0)
        shape = new.op("Where", new.op("Equal", lengths, 1), shape, lengths)
    return new.giving(_zeros(new, shape, node.output_dtype()))


def _fills_a_dynamic_shape_for_arithmetic(node: Node) -> bool:
    """Return whether the only reader combines the result with a tensor of a static shape."""
    readers = node.consumers()
    if len(readers) != 1 or readers[0][0].op_type not in _BROADCASTING:
        return False
    reader, position = readers[0]
    other_shapes = [reader.shape(other) for other in range(len(reader.proto.input)) if other != position]
    has_static_operand = any(shape is not None and -1 not in shape for shape in other_shapes)
    return has_static_operand and -1 in (output_shape(node) or (-1,))


def give_sums_of_nothing(node: Node) -> NewNodes:
    """Repair an Einsum that has an empty operand, if the shape of its result is static. All of that is zero."""
    shape = output_shape(node)
    if shape is None or -1 in shape:
        return None
    new = Writer(node)
    return new.giving(_zeros(new, shape, node.dtype()))


RULES = (
    ui.Defect(
        "*", "it crashes on, or misshapes, some empty results", when=_has_always_empty_result, repair=give_empty_result
    ),
    ui.Defect(
        "Shape",
        "it crashes on the shape of a gathered scalar",
        when=lambda node: producer_type(node) == "Gather" and node.shape() == (),
        repair=give_empty_result,
    ),
    ui.Defect(
        "Gather",
        "it crashes on gathering from, or with, a tensor that is always empty",
        when=lambda node: _is_always_empty(node, 0) or _is_always_empty(node, 1),
        repair=gather_nothing,
    ),
    ui.Defect(
        "Concat",
        "it drops an empty operand, though that adds to the length",
        when=_joins_tensors_that_are_empty_across,
        repair=join_nothing,
    ),
    ui.Defect(
        "MatMul Gemm", "it leaves a sum of no products unwritten", when=_sums_over_empty_axis, repair=multiply_zeros
    ),
    ui.Defect(
        "Expand",
        "it makes a vector of a scalar that is expanded to no axes",
        when=lambda node: node.shape(1) == (0,),
        repair=pass_through,
    ),
    ui.Defect(
        "Add And Div Equal Less LessOrEqual Max Mean Min Mul Or Pow PRelu Sub Sum Where Xor",
        "it can broadcast a length of 0 to 1",
        when=_broadcasts_an_empty_operand,
        repair=broadcast_nothing,
    ),
    ui.Defect(
        "ConstantOfShape Expand",
        "it moves arithmetic before a broadcast, which then gives 1 for a length of 0",
        when=_fills_a_dynamic_shape_for_arithmetic,
        repair=keep_apart,
    ),
    ui.Defect(
        "*", "it reads a stored empty tensor as a scalar", when=_stored_empty_operands, repair=compute_empty_operands
    ),
    ui.Defect(
        "Flatten",
        "it takes a length of 0 to mean the input's length",
        when=_may_flatten_to_no_rows,
        repair=flatten_by_lengths,
    ),
    ui.Defect(
        "Squeeze Transpose Unsqueeze",
        "it loses a dynamic length of a tensor that is always empty",
        when=lambda node: _is_always_empty(node, 0) and (node.op_type == "Transpose" or _listed_axes(node)),
        repair=reshape_nothing,
    ),
    ui.Defect(
        "Split",
        "it loses other lengths of a part that it knows to be empty",
        when=_splits_nothing_off_a_dynamic_axis,
        repair=split_by_computed_lengths,
    ),
    ui.Defect(
        "Compress", "it crashes on a stored condition that selects nothing", when=_selects_nothing, repair=slice_nothing
    ),
    ui.Defect(
        "Einsum",
        "it fails or crashes on an operand that is always empty",
        when=lambda node: any(_is_always_empty(node, position) for position in range(len(node.proto.input))),
        repair=give_sums_of_nothing,
    ),
    ui.Defect(
        "ReduceMax ReduceMin",
        "it gives the limit of int32 as the extreme of no wider integers",
        when=lambda node: node.dtype() in ("int64", "uint32", "uint64") and _is_always_empty(node, 0),
        warn=True,
    ),
)
