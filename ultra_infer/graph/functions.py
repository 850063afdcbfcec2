"""Expansion of function operators, which are those that ONNX defines in terms of simpler ones, such as Elu."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx

from ultra_infer.ir.graph import subgraphs
from ultra_infer.ir.node import Node


def expand(node: Node) -> list[onnx.NodeProto] | None:
    """Return the simpler nodes that define the node's operator. This can serve as a defect's repair.

    Return None if the operator has no such definition, or if the definition depends on types that are not known.
    """
    function = _function_of(node)
    if function is None or not function.node:
        return None
    arguments = _bind_arguments(node, function)

    def rename(name: str) -> str:
        if name in arguments:
            return arguments[name]
        return f"{node.stem}/{node.op_type}/{name}"

    body = onnx.GraphProto(node=function.node)
    _instantiate(body, rename, _attributes_with_defaults(node))
    return list(body.node)


def _function_of(node: Node) -> onnx.FunctionProto | None:
    """Return the newest function body of the operator that the model's operator set allows."""
    schema: Any = node.schema  # ONNX's type stubs lack the methods that deal with functions.
    if schema is None:
        return None
    versions = [version for version in schema.function_opset_versions if version <= node.opset]
    if not versions:
        return _context_dependent_function_of(node)
    return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(max(versions)))


def _context_dependent_function_of(node: Node) -> onnx.FunctionProto | None:
    """Return the function body that ONNX generates for this node's attributes and input types, if it can."""
    schema: Any = node.schema
    versions = [version for version in schema.context_dependent_function_opset_versions if version <= node.opset]
    if not versions:
        return None

    input_types = []
    for name in node.proto.input:
        input_type = node.type_of(name) if name else onnx.TypeProto()
        if input_type is None:
            return None
        input_types.append(input_type.SerializeToString())

    try:
        serialised = schema.get_context_dependent_function_with_opset_version(
            max(versions), node.proto.SerializeToString(), input_types
        )
    except (RuntimeError, ValueError, onnx.defs.SchemaError, onnx.checker.ValidationError):
        return None
    return onnx.FunctionProto.FromString(serialised)


def _bind_arguments(node: Node, function: onnx.FunctionProto) -> dict[str, str]:
    """Return the node's tensor for each input and output of the function. An absent input has the empty name."""
    arguments = {"": ""}
    for index, parameter in enumerate(function.input):
        arguments[parameter] = node.input(index) or ""
    for parameter, output in zip(function.output, node.proto.output, strict=False):
        if output:
            arguments[parameter] = output
    return arguments


def _attributes_with_defaults(node: Node) -> dict[str, onnx.AttributeProto]:
    assert node.schema is not None
    attributes = {}
    for name, definition in node.schema.attributes.items():
        if definition.default_value.type:
            attributes[name] = definition.default_value
    for attribute in node.proto.attribute:
        attributes[attribute.name] = attribute
    return attributes


def _instantiate(
    body: onnx.GraphProto, rename: Callable[[str], str], attributes: Mapping[str, onnx.AttributeProto]
) -> None:
    """Give a function's body, in place, the tensor names and the attribute values of one call."""
    for value in (*body.input, *body.output, *body.value_info):
        value.name = rename(value.name)
    for tensor in body.initializer:
        tensor.name = rename(tensor.name)
    for node in body.node:
        node.input[:] = [rename(name) for name in node.input]
        node.output[:] = [rename(name) for name in node.output]
        first_output = next((name for name in node.output if name), "")
        node.name = f"{first_output}/{node.op_type}"
        for subgraph in subgraphs(node):
            _instantiate(subgraph, rename, attributes)
        _resolve_attribute_references(node, attributes)


def _resolve_attribute_references(node: onnx.NodeProto, attributes: Mapping[str, onnx.AttributeProto]) -> None:
    """Fill in each attribute that refers to one of the call's, or drop it if the call has no value for it."""
    references = [attribute for attribute in node.attribute if attribute.ref_attr_name]
    for reference in references:
        value = attributes.get(reference.ref_attr_name)
        if value is None:
            node.attribute.remove(reference)
        else:
            name = reference.name
            reference.CopyFrom(value)
            reference.name = name
