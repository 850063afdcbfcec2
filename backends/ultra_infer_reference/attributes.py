"""This module reads a node's attributes and a graph's stored tensors as Python and NumPy values."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from ultra_infer.graph import subgraphs

_WITHOUT_EFFECT = ("consumed_inputs",)
"""Operator set 1 has this hint for reusing memory."""


def read_attributes(node: onnx.NodeProto, opset: int, domain: str) -> dict[str, Any]:
    """Return a node's attributes, with the defaults that its operator has in this operator set."""
    given = {attribute.name: attribute for attribute in node.attribute if attribute.name not in _WITHOUT_EFFECT}
    values = {name: _converted(onnx.helper.get_attribute_value(attribute)) for name, attribute in given.items()}
    return _defaults(node.op_type, opset, domain) | values


@functools.cache
def _defaults(operator: str, opset: int, domain: str) -> dict[str, Any]:
    return {
        name: _converted(onnx.helper.get_attribute_value(attribute.default_value))
        for name, attribute in onnx.defs.get_schema(operator, opset, domain).attributes.items()
        if attribute.default_value.type != onnx.AttributeProto.UNDEFINED
    }


def _converted(value: Any) -> Any:
    if isinstance(value, list):
        return [_converted(item) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, onnx.SparseTensorProto):
        return _dense(value)
    return value


def read_initialisers(graph: onnx.GraphProto) -> dict[str, NDArray[Any]]:
    """Return the graph's stored tensors by name. Sparse ones are made dense."""
    dense = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return dense | {tensor.values.name: _dense(tensor) for tensor in graph.sparse_initializer}


def _dense(tensor: onnx.SparseTensorProto) -> NDArray[Any]:
    values = onnx.numpy_helper.to_array(tensor.values)
    indices = onnx.numpy_helper.to_array(tensor.indices)
    if indices.ndim == 2:
        indices = np.asarray(np.ravel_multi_index(tuple(indices.T), tuple(tensor.dims)))
    flat = np.zeros(math.prod(tensor.dims), values.dtype)
    flat[indices] = values
    return flat.reshape(tuple(tensor.dims))


def bind_function(function: onnx.FunctionProto, call: onnx.NodeProto) -> onnx.GraphProto:
    """Return a function's body as a graph, in which each reference to an attribute has the call's value."""
    body = onnx.GraphProto(
        node=function.node,
        input=[onnx.ValueInfoProto(name=name) for name in function.input],
        output=[onnx.ValueInfoProto(name=name) for name in function.output],
    )
    _resolve_references(body, {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)})
    return body


def _resolve_references(graph: onnx.GraphProto, arguments: Mapping[str, onnx.AttributeProto]) -> None:
    for node in graph.node:
        for subgraph in subgraphs(node):
            _resolve_references(subgraph, arguments)
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            if attribute.ref_attr_name in arguments:
                name = attribute.name
                attribute.CopyFrom(arguments[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
