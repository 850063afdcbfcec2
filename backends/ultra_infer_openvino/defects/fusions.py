"""These rules cover groups of nodes that the engine's optimiser takes for something that they only resemble.

The optimiser cannot be switched off. Most repairs here put a barrier inside the group, so that no pattern matches.
"""

import ultra_infer as ui
from ultra_infer.graph import Node
from ultra_infer_openvino.defects.neighbours import (
    FLOATS,
    comes_from,
    depends_on_the_call,
    output_shape,
    producer_type,
    reaches,
    reads_floats,
)
from ultra_infer_openvino.defects.writer import NewNodes, Writer, keep_apart, keep_apart_from_input

_GEMM_BIAS = 2

_STEPS_OF_DECOMPRESSING = 5
"""The most nodes in the engine's pattern for compressed weights: Cast, Sub, Mul, Reshape and Cast."""

_ARITHMETIC = ("Add", "Clip", "Div", "Log", "Max", "Mul", "Pow", "Reciprocal", "Sqrt", "Sub")
_ELEMENTWISE = (*_ARITHMETIC, "Abs", "Min", "Neg", "Relu", "Round", "Sigmoid", "Tanh")


def _drops_axis_inside_a_formula(node: Node) -> bool:
    if node.attribute("keepdims") or node.dtype() not in FLOATS:
        return False
    return any(reader.op_type in _ARITHMETIC for reader, _ in node.consumers())


def _feeds_a_window_with_automatic_padding(node: Node) -> bool:
    readers = [reader for reader, _ in node.consumers()]
    return any(reader.attribute("auto_pad", "NOTSET").startswith("SAME") for reader in readers)


def _slope_position(node: Node) -> int | None:
    """Return the position of a stored vector with which a Mul may scale the negative part of a tensor."""
    for position in (0, 1):
        if node.stored_type(position) and producer_type(node, 1 - position) in ("Relu", "Neg", "Sub", "Mul"):
            slope_shape, shape = node.shape(position) or (), node.shape(1 - position) or ()
            if len(slope_shape) == 1 and slope_shape[0] > 1 and len(shape) > 2 and shape[1] in (slope_shape[0], -1):
                return position if comes_from(node, ("Relu", "Abs"), through=("Neg", "Sub", "Mul")) else None
    return None


def align_slope_with_last_axis(node: Node) -> NewNodes:
    """Repair the Mul of a spelt-out PRelu, by making a row of its slope. Only a vector is taken to be per channel."""
    new = Writer(node)
    inputs = list(node.proto.input)
    position = _slope_position(node) or 0
    inputs[position] = new.unsqueeze(inputs[position], [0])
    return new.giving(*new.again(inputs))


def _ranks(node: Node) -> list[int] | None:
    shapes = [node.shape(position) for position in range(len(node.proto.input))]
    return None if None in shapes else [len(shape or ()) for shape in shapes]


def _gains_axes_from_one_value(node: Node) -> bool:
    """Return whether the result has more axes than the data, only because a single stored value has them."""
    stored = [position for position in range(len(node.proto.input)) if node.stored_type(position)]
    value_ranks = [len(shape) for shape in map(node.stored_shape, stored) if shape and set(shape) == {1}]
    if not value_ranks or len(stored) == len(node.proto.input):
        return False
    ranks = _ranks(node)
    may_be_about_shapes = ranks is None or node.output_dtype() not in FLOATS
    if may_be_about_shapes and max(value_ranks) == 1:  # Such arithmetic is common, and must stay as it is.
        return False
    return ranks is None or max(value_ranks) > max(rank for index, rank in enumerate(ranks) if index not in stored)


def add_axes_first(node: Node) -> NewNodes:
    """Repair an elementwise node, by giving the data all of the result's axes beforehand."""
    ranks = _ranks(node)
    if ranks is None:
        return keep_apart_from_operands(node)
    new = Writer(node)
    inputs = list(node.proto.input)
    for position, rank in enumerate(ranks):
        if rank < max(ranks) and not node.stored_type(position):
            inputs[position] = new.barrier(new.unsqueeze(inputs[position], range(max(ranks) - rank)))
    return new.giving(*new.again(inputs))


def _resembles_rotary_embedding(node: Node) -> bool:
    """Return whether a Concat swaps two parts and negates one, but not as a rotary embedding is known to do.

    That one takes equal halves of a tensor of four axes, and has a sine for each element of the last.
    """
    if len(node.proto.input) != 2 or producer_type(node) not in ("Neg", "Mul"):
        return False
    negation = node.producer(0)
    if negation is None or not comes_from(negation, ("Slice", "Split"), through=()):
        return False
    products = [reader for reader in reaches(node, through=("Reshape", "Flatten")) if reader.op_type == "Mul"]
    first, second = node.shape(0), node.shape(1)
    if not products or not first or not second:
        return False
    factor_shapes = [product.shape(position) or (1,) for product in products for position in (0, 1)]
    has_uneven_parts = first[-1] != second[-1] or any(shape[-1] == 1 for shape in factor_shapes)
    may_have_one_sine = len(first) != 4 and any(shape[-1] < 0 for shape in factor_shapes)
    return has_uneven_parts or may_have_one_sine or any(_widens(shape[:-1], first[:-1]) for shape in factor_shapes)


def _widens(operand_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Return whether broadcasting with the operand is known to lengthen an axis of this shape."""
    lengths = zip(reversed(operand_shape), reversed(shape), strict=False)
    return any(operand_length > 1 and length == 1 for operand_length, length in lengths)


def _widens_a_normalised_tensor(node: Node) -> bool:
    for position in (0, 1):
        weights_shape = node.stored_shape(1 - position)
        if weights_shape and producer_type(node, position) in ("Div", "Mul"):
            return _widens(weights_shape, node.shape(position) or ())
    return False


def keep_apart_from_operands(node: Node) -> NewNodes:
    """Repair an elementwise node, with a barrier before each operand that is not stored."""
    new = Writer(node)
    inputs = [name if node.stored_type(index) else new.barrier(name) for index, name in enumerate(node.proto.input)]
    return new.giving(*new.again(inputs))


def _scales_a_convolution_off_its_channels(node: Node) -> bool:
    convolutions = [reader for reader, position in node.consumers() if position == 0 and "Conv" in reader.op_type]
    factor_shape = node.stored_shape(1) or node.stored_shape(0)
    if not convolutions or not factor_shape:
        return False
    rank = len(convolutions[0].shape(1) or ())
    return any(length > 1 and axis != 1 for axis, length in enumerate(factor_shape, rank - len(factor_shape)))


def _scales_product_with_a_vector(node: Node) -> bool:
    if len(node.shape(1) or ()) != 1 or node.dtype() not in FLOATS:
        return False
    # The engine rewrites (product + b) * k as product * k + b * k, so a factor behind a sum counts too.
    return any(reader.op_type in ("Div", "Mul") for reader in reaches(node, through=("Add", "Sub")))


def _gives_one_last_index(node: Node) -> bool:
    return bool(node.attribute("select_last_index", 0)) and output_shape(node) == ()


def _is_quantised_next(node: Node) -> bool:
    return reads_floats(node) and any(reader.op_type == "QuantizeLinear" for reader in reaches(node, _ELEMENTWISE))


def _only_adds_axes(node: Node) -> bool:
    sizes, shape = node.constant(1), node.shape()
    return sizes is not None and shape is not None and len(sizes) > len(shape) and bool((sizes == 1).all())


def unsqueeze_instead(node: Node) -> NewNodes:
    """Repair an Expand to lengths of 1, which only adds axes in front."""
    new = Writer(node)
    added_axis_count = (node.shape(1) or (0,))[0] - len(node.shape() or ())
    return new.giving(new.unsqueeze(node.proto.input[0], range(added_axis_count)))


def _takes_a_shared_concat(node: Node) -> bool:
    concat = node.producer(0)
    return concat is not None and concat.op_type == "Concat" and (len(concat.consumers()) > 1 or concat.is_result())


def _gathers_a_list_from_new_axis(node: Node) -> bool:
    if producer_type(node) not in ("Reshape", "Unsqueeze") or node.shape(1) == ():
        return False
    shape = node.shape()
    return shape is not None and shape[node.attribute("axis")] == 1


def _follows_a_cast_to_integers(node: Node) -> bool:
    return producer_type(node) in ("Cast", "CastLike") and "int" in (node.dtype() or "")


def _gathers_stored_bytes_with_given_scales(node: Node) -> bool:
    return _decompresses_weights(node.producer(0), _STEPS_OF_DECOMPRESSING) and depends_on_the_call(node, 0)


def _decompresses_weights(node: Node | None, steps_left: int) -> bool:
    """Return whether the node ends a short row of arithmetic that starts with a Cast of stored short integers."""
    if node is None or not steps_left or node.op_type not in ("Cast", "Mul", "Reshape", "Sub"):
        return False
    if node.op_type == "Cast" and node.stored_type(0):
        return node.dtype() in ("int4", "int8", "uint4", "uint8")
    producers = map(node.producer, range(len(node.proto.input)))
    return any(_decompresses_weights(producer, steps_left - 1) for producer in producers)


def _has_dynamic_columns(node: Node) -> bool:
    """Return whether the second operand of a matrix product leaves the number of the result's columns open."""
    if node.stored_type(1) or node.dtype() not in FLOATS:
        return False
    shape = node.shape(1) or ()
    return len(shape) > 1 and shape[0 if node.attribute("transB", 0) else -1] < 0


def _reads_a_stored_row(node: Node) -> bool:
    stored = [position for position in range(len(node.proto.input)) if node.stored_type(position)]
    return any((node.shape(position) or (1,))[-1] > 1 for position in stored)


def _applies_a_row_to_dynamic_columns(node: Node) -> bool:
    if not _has_dynamic_columns(node):
        return False
    has_row_bias = bool(node.stored_type(_GEMM_BIAS)) and (node.shape(_GEMM_BIAS) or (1,))[-1] > 1
    readers = [reader for reader in reaches(node, _ELEMENTWISE) if reader.op_type in (*_ELEMENTWISE, "PRelu")]
    return has_row_bias or any(_reads_a_stored_row(reader) for reader in readers)


def keep_product_apart(node: Node) -> NewNodes:
    """Repair MatMul or Gemm, with a barrier right after the product, and so before any bias."""
    new = Writer(node)
    product = new.barrier(*new.again(node.proto.input[:_GEMM_BIAS]))
    if bias := node.input(_GEMM_BIAS):
        product = new.op("Add", product, new.op("Mul", bias, new.number(node.attribute("beta"))))
    return new.giving(product)


RULES = (
    ui.Defect(
        "ReduceMean ReduceSum ReduceMax ReduceL2",
        "it fuses a normalisation as if its reduction kept the axis",
        when=_drops_axis_inside_a_formula,
        repair=keep_apart,
    ),
    ui.Defect(
        "Pad",
        "it folds a Pad into the next node, whose automatic padding then replaces it",
        when=_feeds_a_window_with_automatic_padding,
        repair=keep_apart,
    ),
    ui.Defect(
        "Mul",
        "it fuses a spelt-out PRelu, and then applies the slope along the channels",
        when=lambda node: _slope_position(node) is not None,
        repair=align_slope_with_last_axis,
    ),
    ui.Defect(
        "Add Div Max Min Mul Pow Sub",
        "it fuses a stored value into an activation, and loses the axes that the value adds",
        when=_gains_axes_from_one_value,
        repair=add_axes_first,
    ),
    ui.Defect(
        "Clip",
        "it takes fixed data for the lower bound, and loses its axes",
        when=lambda node: depends_on_the_call(node, 1) and not depends_on_the_call(node, 0) and node.shape() != (),
        repair=add_axes_first,
    ),
    ui.Defect(
        "Concat",
        "it fuses a rotary embedding without checking its shapes",
        when=_resembles_rotary_embedding,
        repair=keep_apart,
    ),
    ui.Defect(
        "Mul",
        "it fuses the weights of a normalisation, and loses the length that they broadcast to",
        when=_widens_a_normalised_tensor,
        repair=keep_apart_from_operands,
    ),
    ui.Defect(
        "Div Mul",
        "it folds a factor into a convolution's weights, though it varies along the batch or the image",
        when=_scales_a_convolution_off_its_channels,
        repair=keep_apart,
    ),
    ui.Defect(
        "MatMul",
        "it folds a factor into an operand that is a vector, as if that were a matrix",
        when=_scales_product_with_a_vector,
        repair=keep_apart,
    ),
    ui.Defect(
        "ArgMax ArgMin",
        "it merges arithmetic into the search for a last index, and loses the axes that the arithmetic adds",
        when=_gives_one_last_index,
        repair=keep_apart,
    ),
    ui.Defect(
        "GlobalMaxPool ReduceMax ReduceMin",
        "it fuses the quantising of an extreme, and keeps the extreme so far in 8 bits",
        when=_is_quantised_next,
        repair=keep_apart,
    ),
    ui.Defect(
        "Expand",
        "it drops an Expand to lengths of 1, though that adds axes",
        when=_only_adds_axes,
        repair=unsqueeze_instead,
    ),
    ui.Defect(
        "Abs",
        "it moves an Abs before a Concat, whose other readers then get its values too",
        when=_takes_a_shared_concat,
        repair=keep_apart_from_input,
    ),
    ui.Defect(
        "Gather",
        "it cancels a Gather against the Unsqueeze before it, whatever the indices' shape",
        when=_gathers_a_list_from_new_axis,
        repair=keep_apart_from_input,
    ),
    ui.Defect(
        "Compress Gather",
        "it takes data times stored bytes for compressed weights, and crashes on gathering from them",
        when=_gathers_stored_bytes_with_given_scales,
        repair=keep_apart_from_input,
    ),
    ui.Defect(
        "NonZero",
        "it drops the Cast before it, which may turn a value into zero",
        when=_follows_a_cast_to_integers,
        repair=keep_apart_from_input,
    ),
    ui.Defect(
        "Gemm MatMul",
        "it fuses a row of stored values into a product with dynamic columns, and then leaves it out",
        when=_applies_a_row_to_dynamic_columns,
        repair=keep_product_apart,
    ),
)
