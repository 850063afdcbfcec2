"""These rules cover the nodes on which ONNX Runtime can end the process. Most do so only for some inputs."""

import functools

import numpy as np
import onnx

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement
from ultra_infer_ort.defects.tracing import is_size, may_be_empty, stored
from ultra_infer_ort.defects.writing import along_axes

_GUARDED = "ort runs this only on tensors that are not empty"
"""The `doc_string` of a node that a repair has put inside an If, by which the rule knows not to repair it again."""

_HEIGHT_AXIS = 2


def _may_divide_lowest_integer_by_minus_one(node: Node) -> bool:
    divisor = stored(node, 1)
    if divisor is not None and (divisor.dtype.kind != "i" or -1 not in divisor):
        return False
    return node.dtype() in ("int32", "int64") and not is_size(node, 0) and not is_size(node, 1)


def _negating_for_minus_one(node: Node) -> list[onnx.NodeProto]:
    """Divide by 1 in place of -1, and then negate, which wraps around as the other integer operators do."""
    new = Replacement(node)
    dtype = np.dtype(node.dtype())
    is_minus_one = new.cast(new.op("Equal", node.input(1), np.array(-1, dtype)), dtype)
    sign = new.op("Sub", np.array(1, dtype), new.op("Add", is_minus_one, is_minus_one))
    (quotient,) = new.again([node.input(0), new.op("Mul", node.input(1), sign)])
    return new.giving(new.op("Mul", quotient, sign))


def _may_have_an_empty_operand(node: Node) -> bool:
    if node.proto.doc_string == _GUARDED or node.dtype() is None:
        return False
    return any(may_be_empty(node, index) for index in range(len(node.proto.input)))


def _einsum_unless_empty(node: Node) -> list[onnx.NodeProto]:
    """Return an If that runs the Einsum on operands that have elements, and otherwise gives zeros."""
    new = Replacement(node)
    sizes = [new.op("Size", name) for name in node.proto.input]
    smallest_size = functools.reduce(lambda first, second: new.op("Min", first, second), sizes)
    is_empty = new.op("Equal", smallest_size, 0)
    condition_end = len(new.giving())

    (result,) = new.again(list(node.proto.input))
    result_end = len(new.giving())
    zeros = _write_einsum_of_nothing(new, node)

    nodes = new.giving()
    for written in nodes:
        if written.op_type == "Einsum":
            written.doc_string = _GUARDED
    choice = onnx.helper.make_node(
        "If",
        [is_empty],
        node.proto.output,
        node.name,
        then_branch=_branch(node, nodes[result_end:], zeros),
        else_branch=_branch(node, nodes[condition_end:result_end], result),
    )
    return [*nodes[:condition_end], choice]


def _write_einsum_of_nothing(new: Replacement, node: Node) -> str:
    """Write zeros of the Einsum's shape. Two runs on stand-ins tell that shape, so the equation need not be parsed."""
    zero = onnx.numpy_helper.from_array(np.zeros(1, node.dtype()))

    def result_shape(operand_shapes: list[str]) -> str:
        (result,) = new.again([new.op("ConstantOfShape", shape, value=zero) for shape in operand_shapes])
        return new.op("Shape", result)

    shapes = [new.op("Shape", name) for name in node.proto.input]
    sizes = result_shape([new.op("Max", shape, 1) for shape in shapes])
    # Here an empty axis has the size 2, and any other the size 1.
    emptiness = result_shape([new.op("Sub", 2, new.op("Min", shape, 1)) for shape in shapes])
    return new.op("ConstantOfShape", new.op("Mul", sizes, new.op("Sub", 2, emptiness)), value=zero)


def _branch(node: Node, nodes: list[onnx.NodeProto], result: str) -> onnx.GraphProto:
    """Return a branch of an If that stands in for `node`. It states the result's shape, for the fusions after it."""
    output = onnx.ValueInfoProto(name=result, type=node.type_of(node.output()))
    for dimension in output.type.tensor_type.shape.dim:
        dimension.ClearField("dim_param")
    return onnx.helper.make_graph(nodes, result, [], [output])


def _may_pool_to_no_rows(node: Node) -> bool:
    """Return whether a window of a 2-D pooling can be higher than its padded input, by a whole stride."""
    kernel = node.attribute("kernel_shape", ())
    if len(kernel) != 2 or node.output(1) or node.attribute("auto_pad").startswith("SAME"):
        return False
    top, _, bottom, _ = node.attribute("pads", [0] * 4)
    window = (kernel[0] - 1) * node.attribute("dilations", [1])[0] + 1
    highest_failing_input = window - top - bottom - node.attribute("strides", [1])[0]
    if highest_failing_input < 1:
        return False
    shape = node.shape(0)
    return shape is None or shape[_HEIGHT_AXIS] <= highest_failing_input


def _pooling_in_three_dimensions(node: Node) -> list[onnx.NodeProto]:
    """Return the pooling over a volume of depth 1. The optimiser has its blocked layout only for two dimensions."""
    new = Replacement(node)
    attributes = {}
    for name in ("kernel_shape", "strides", "dilations"):
        if node.attribute(name):
            attributes[name] = [1, *node.attribute(name)]
    if node.attribute("pads"):
        top, left, bottom, right = node.attribute("pads")
        attributes["pads"] = [0, top, left, 0, bottom, right]
    volume = along_axes(new, node, "Unsqueeze", node.proto.input[0], [_HEIGHT_AXIS])
    pooled = new.again([volume], **attributes)[0]
    return new.giving(along_axes(new, node, "Squeeze", pooled, [_HEIGHT_AXIS]))


def _without_trailing_empty_inputs(node: Node) -> list[onnx.NodeProto]:
    new = Replacement(node)
    inputs = list(node.proto.input)
    while inputs and not inputs[-1]:
        inputs.pop()
    return new.giving(*new.again(inputs))


DEFECTS = (
    ui.Defect(
        "Div",
        "it crashes on dividing the lowest integer by -1",
        when=_may_divide_lowest_integer_by_minus_one,
        repair=_negating_for_minus_one,
    ),
    ui.Defect(
        "Einsum",
        "it crashes on transposing an empty operand",
        when=_may_have_an_empty_operand,
        repair=_einsum_unless_empty,
    ),
    ui.Defect(
        "AveragePool MaxPool",
        "its pooling in a blocked layout crashes on a result with no rows",
        when=_may_pool_to_no_rows,
        repair=_pooling_in_three_dimensions,
        devices=("cpu",),
    ),
    ui.Defect(
        "DFT MaxUnpool Squeeze",
        "it crashes or fails on a last input that is left out by an empty name",
        when=lambda node: node.proto.input[-1:] == [""],
        repair=_without_trailing_empty_inputs,
    ),
)
