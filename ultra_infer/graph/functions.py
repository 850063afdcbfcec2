"""Spelling out an operator that ONNX defines in terms of simpler ones."""

from collections.abc import Callable, Mapping

import onnx

from ultra_infer.ir.graph import subgraphs
from ultra_infer.ir.node import Node


def expand(node: Node) -> list[onnx.NodeProto] | None:
    """A repair: the body of the operator's function. None if it has none, or needs types that are not known."""
    function = _function(node)
    if function is None or not function.node:
        return None
    assert node.schema is not None
    attributes = {name: a.default_value for name, a in node.schema.attributes.items() if a.default_value.type}
    attributes |= {attribute.name: attribute for attribute in node.proto.attribute}
    names = {"": ""} | {formal: node.input(index) or "" for index, formal in enumerate(function.input)}
    names |= {formal: actual for formal, actual in zip(function.output, node.proto.output, strict=False) if actual}
    body = onnx.GraphProto(node=function.node)
    _instantiate(body, lambda name: names.get(name, f"{node.stem}/{node.op_type}/{name}"), attributes)
    return list(body.node)


def _function(node: Node) -> onnx.FunctionProto | None:
    schema = node.schema
    if schema is None:
        return None
    fixed = [v for v in schema.function_opset_versions if v <= node.opset]  # type: ignore[attr-defined]
    if fixed:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(max(fixed)))  # type: ignore[attr-defined]
    versions = [v for v in schema.context_dependent_function_opset_versions if v <= node.opset]  # type: ignore[attr-defined]
    types = [node.type_of(name) if name else onnx.TypeProto() for name in node.proto.input]
    if not versions or any(known is None for known in types):
        return None
    try:
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(versions),
            node.proto.SerializeToString(),
            [known.SerializeToString() for known in types if known is not None],
        )
    except (RuntimeError, ValueError, onnx.defs.SchemaError, onnx.checker.ValidationError):
        return None
    return onnx.FunctionProto.FromString(data)


def _instantiate(
    body: onnx.GraphProto, rename: Callable[[str], str], attributes: Mapping[str, onnx.AttributeProto]
) -> None:
    for value in (*body.input, *body.output, *body.value_info):
        value.name = rename(value.name)
    for tensor in body.initializer:
        tensor.name = rename(tensor.name)
    for node in body.node:
        node.input[:], node.output[:] = map(rename, node.input), map(rename, node.output)
        node.name = f"{next(filter(None, node.output), '')}/{node.op_type}"
        for inner in subgraphs(node):
            _instantiate(inner, rename, attributes)
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            if given := attributes.get(attribute.ref_attr_name):
                name = attribute.name
                attribute.CopyFrom(given)
                attribute.name = name
            else:
                node.attribute.remove(attribute)
