"""Giving a model an older operator set, where that changes the meaning of no node."""

import contextlib
from collections.abc import Callable

import onnx

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.graph.functions import expand
from ultra_infer.graph.rewriting import Replacement, inline_functions, replace_nodes
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.node import Node

_MOST_ROUNDS = 8


def _always(node: Node) -> bool:
    return True


def _does_not_average(node: Node) -> bool:
    return node.attribute("reduction") in ("none", "add", "mul", "max", "min")


_REWORDED: dict[tuple[str, int], Callable[[Node], object]] = {
    ("AveragePool", 22): lambda node: not node.attribute("ceil_mode"),
    ("MaxPool", 22): lambda node: not node.attribute("ceil_mode"),
    ("EyeLike", 22): _always,
    ("DequantizeLinear", 23): _always,
    ("QuantizeLinear", 23): _always,
    ("Cast", 24): lambda node: "fnuz" not in (node.output_dtype() or "fnuz"),
    ("Attention", 25): _always,
    ("QuantizeLinear", 25): _always,
    ("Transpose", 25): _always,
    ("Range", 27): _always,
    ("Mod", 28): lambda node: bool(node.attribute("fmod")) == ("float" in (node.dtype() or "")),
    ("SpaceToDepth", 28): _always,
    ("GatherND", 29): _always,
    ("Gemm", 29): lambda node: len(node.shape(0) or ()) == 2,
    ("ScatterElements", 29): _does_not_average,
    ("ScatterND", 29): _does_not_average,
}
"""The versions whose definition has new words, each with when a node means what it did in the one before.

Types, inputs and attributes are checked apart. A reworded version that is not listed counts as changed.
"""


def lower_opset(graph: Graph, opset: int) -> Graph:
    """The graph under `opset` at most, with newer function operators spelt out. Refuses any other newer node."""
    if graph.opset <= opset:
        return graph

    def older(node: Node) -> list[onnx.NodeProto] | None:
        if node.domain or node.schema is None or node.schema.since_version <= opset:
            return None
        if schema := _same_under(node, opset):
            new = Replacement(node)
            dropped = {a.name: None for a in node.proto.attribute if a.name not in schema.attributes}
            return new.giving(*new.again(node.proto.input, **dropped)) if dropped else None
        if (body := expand(node)) is None:
            raise UnsupportedError(
                f"the node {node} needs operator set {node.schema.since_version}, and it has {opset}"
            )
        return body

    if graph.opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(f"operator set {graph.opset} is newer than the installed onnx package. Upgrade that.")
    graph = inline_functions(graph)
    for _ in range(_MOST_ROUNDS):
        graph, before = replace_nodes(graph, older), graph
        if graph is before:
            break
    model = graph.copy_model()
    for imported in model.opset_import:
        if imported.domain in ("", "ai.onnx"):
            imported.version = opset
    return graph.with_model(model)


def _same_under(node: Node, opset: int) -> onnx.defs.OpSchema | None:
    """The operator's definition in `opset`, if the node means the same there."""
    schema = node.schema
    assert schema is not None
    with contextlib.suppress(onnx.defs.SchemaError):
        while schema.since_version > opset:
            earlier = onnx.defs.get_schema(node.op_type, schema.since_version - 1)
            reviewed = _REWORDED.get((node.op_type, schema.since_version))
            if not (reviewed(node) if reviewed else (schema.doc or "").split() == (earlier.doc or "").split()):
                return None
            schema = earlier
        return schema if _fits(node, schema) else None
    return None


def _fits(node: Node, schema: onnx.defs.OpSchema) -> bool:
    assert node.schema is not None
    for attribute in node.proto.attribute:
        if attribute.name not in schema.attributes:
            defined = node.schema.attributes.get(attribute.name)
            default = defined.default_value if defined else onnx.AttributeProto()
            if not default.type or onnx.helper.get_attribute_value(default) != onnx.helper.get_attribute_value(
                attribute
            ):
                return False
    if len(node.proto.input) > schema.max_input or len(node.proto.output) > schema.max_output:
        return False
    bound: dict[str, int] = {}
    for names, formal in ((node.proto.input, schema.inputs), (node.proto.output, schema.outputs)):
        for index, name in enumerate(names):
            known, parameter = node.type_of(name), formal[min(index, len(formal) - 1)]
            if known is not None and (kind := known.tensor_type.elem_type):
                if f"tensor({onnx.TensorProto.DataType.Name(kind).lower()})" not in parameter.types:
                    return False
                if parameter.is_homogeneous and bound.setdefault(parameter.type_str, kind) != kind:
                    return False
    return True
