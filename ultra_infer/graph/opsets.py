"""A pass that gives a model an older operator set, where that changes the meaning of no node."""

import functools
from collections.abc import Callable, Iterator

import onnx
from onnx.defs import OpSchema

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.graph.functions import expand
from ultra_infer.graph.rewriting import Replacement, inline_functions, replace_nodes
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.node import Node

_MAX_ROUNDS = 8
"""An expanded function may itself hold operators that are too new, so the pass repeats up to this many times."""


def _always(node: Node) -> bool:
    return True


def _rounds_size_down(node: Node) -> bool:
    return not node.attribute("ceil_mode")


def _is_known_not_to_cast_to_fnuz(node: Node) -> bool:
    dtype = node.output_dtype()
    return dtype is not None and "fnuz" not in dtype


def _uses_fmod_exactly_for_floats(node: Node) -> bool:
    takes_floats = "float" in (node.dtype() or "")
    return bool(node.attribute("fmod")) == takes_floats


def _takes_a_matrix(node: Node) -> bool:
    shape = node.shape(0)
    return shape is not None and len(shape) == 2


def _does_not_average(node: Node) -> bool:
    return node.attribute("reduction") in ("none", "add", "mul", "max", "min")


_SAME_MEANING_IF: dict[tuple[str, int], Callable[[Node], bool]] = {
    ("AveragePool", 22): _rounds_size_down,
    ("MaxPool", 22): _rounds_size_down,
    ("EyeLike", 22): _always,
    ("DequantizeLinear", 23): _always,
    ("QuantizeLinear", 23): _always,
    ("Cast", 24): _is_known_not_to_cast_to_fnuz,
    ("Attention", 25): _always,
    ("QuantizeLinear", 25): _always,
    ("Transpose", 25): _always,
    ("Range", 27): _always,
    ("Mod", 28): _uses_fmod_exactly_for_floats,
    ("SpaceToDepth", 28): _always,
    ("GatherND", 29): _always,
    ("Gemm", 29): _takes_a_matrix,
    ("ScatterElements", 29): _does_not_average,
    ("ScatterND", 29): _does_not_average,
}
"""The operator versions whose description ONNX reworded, each with a test of whether a node means what it did before.

A reworded version that is not listed counts as changed. Types, inputs and attributes are checked separately.
"""


def lower_opset(graph: Graph, opset: int) -> Graph:
    """Return the graph with an operator set of at most `opset`.

    A newer node stays if it means the same in `opset`, and is otherwise expanded into simpler operators. If it cannot
    be expanded either, this raises an UnsupportedError.
    """
    if graph.opset <= opset:
        return graph
    if graph.opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(f"operator set {graph.opset} is newer than the installed onnx package. Upgrade that.")

    graph = inline_functions(graph)
    for _ in range(_MAX_ROUNDS):
        lowered = replace_nodes(graph, functools.partial(_lower_node, opset=opset))
        if lowered is graph:
            break
        graph = lowered

    model = graph.copy_model()
    for imported in model.opset_import:
        if imported.domain in ("", "ai.onnx"):
            imported.version = opset
    return graph.with_model(model)


def _lower_node(node: Node, opset: int) -> list[onnx.NodeProto] | None:
    """Return the nodes that do this one's work in `opset`, or None if it can stay as it is."""
    if node.domain or node.schema is None or node.schema.since_version <= opset:
        return None
    older_schema = _equivalent_schema(node, opset)
    if older_schema is not None:
        return _without_newer_attributes(node, older_schema)
    expanded = expand(node)
    if expanded is None:
        raise UnsupportedError(f"the node {node} needs operator set {node.schema.since_version}, and it has {opset}")
    return expanded


def _without_newer_attributes(node: Node, older_schema: OpSchema) -> list[onnx.NodeProto] | None:
    """Return the node without the attributes that the older definition lacks, or None if it sets none of them."""
    newer = [attribute.name for attribute in node.proto.attribute if attribute.name not in older_schema.attributes]
    if not newer:
        return None
    replacement = Replacement(node)
    outputs = replacement.again(node.proto.input, **dict.fromkeys(newer, None))
    return replacement.giving(*outputs)


def _equivalent_schema(node: Node, opset: int) -> OpSchema | None:
    """Return the operator's definition in `opset`, if the node is valid there and means the same."""
    schema = node.schema
    assert schema is not None
    while schema.since_version > opset:
        try:
            previous = onnx.defs.get_schema(node.op_type, schema.since_version - 1)
        except onnx.defs.SchemaError:
            return None  # The operator did not exist yet.
        if not _means_the_same(node, schema, previous):
            return None
        schema = previous

    if _attributes_fit(node, schema) and _tensor_counts_fit(node, schema) and _types_fit(node, schema):
        return schema
    return None


def _means_the_same(node: Node, schema: OpSchema, previous: OpSchema) -> bool:
    """Return whether the node means the same under two successive versions of its operator."""
    test = _SAME_MEANING_IF.get((node.op_type, schema.since_version))
    if test is not None:
        return test(node)
    return (schema.doc or "").split() == (previous.doc or "").split()


def _attributes_fit(node: Node, older_schema: OpSchema) -> bool:
    """Return whether every attribute that the older definition lacks has its default value, and so can be dropped."""
    assert node.schema is not None
    for attribute in node.proto.attribute:
        if attribute.name in older_schema.attributes:
            continue
        definition = node.schema.attributes.get(attribute.name)
        if definition is None or not definition.default_value.type:
            return False
        if onnx.helper.get_attribute_value(definition.default_value) != onnx.helper.get_attribute_value(attribute):
            return False
    return True


def _tensor_counts_fit(node: Node, older_schema: OpSchema) -> bool:
    return len(node.proto.input) <= older_schema.max_input and len(node.proto.output) <= older_schema.max_output


def _types_fit(node: Node, older_schema: OpSchema) -> bool:
    """Return whether the older definition allows the types of the node's tensors, as far as they are known."""
    type_of_parameter: dict[str, int] = {}
    for name, formal in _tensors_with_formals(node, older_schema):
        value_type = node.type_of(name)
        if value_type is None or not value_type.tensor_type.elem_type:
            continue
        element_type = value_type.tensor_type.elem_type
        if f"tensor({onnx.TensorProto.DataType.Name(element_type).lower()})" not in formal.types:
            return False
        if formal.is_homogeneous:
            # All tensors that share a type parameter must have the type of the first.
            first_type = type_of_parameter.setdefault(formal.type_str, element_type)
            if element_type != first_type:
                return False
    return True


def _tensors_with_formals(node: Node, schema: OpSchema) -> Iterator[tuple[str, OpSchema.FormalParameter]]:
    """Yield each input and output of the node, with the formal parameter that it fills."""
    for names, formals in ((node.proto.input, schema.inputs), (node.proto.output, schema.outputs)):
        last = len(formals) - 1  # A variadic parameter comes last, and covers all further positions.
        for position, name in enumerate(names):
            yield name, formals[min(position, last)]
