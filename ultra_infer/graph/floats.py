"""The float type that a graph computes in: reading it, and changing it."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import onnx
import onnx.inliner
from onnx import TensorProto

from ultra_infer.ir.graph import Graph, subgraphs

_TYPES: dict[str, int] = {
    "fp32": TensorProto.FLOAT,
    "fp16": TensorProto.FLOAT16,
    "bf16": TensorProto.BFLOAT16,
}
_FLOATS = {*_TYPES.values(), TensorProto.DOUBLE}
_QUANTISED = ("DequantizeLinear", "QLinear", "MatMulInteger", "ConvInteger", "MatMulNBits", "DynamicQuantize")
# These count, round to a grid or reinterpret bits, so another float type would change what they mean.
_KEPT = {"BitCast", "CastLike", "DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear", "Range"}
_SHAPE_ONLY = {"Shape", "Size"}


def is_quantised(graph: Graph) -> bool:
    return any(node.op_type.startswith(_QUANTISED) for node in graph.nodes())


def float_precision(graph: Graph) -> str:
    """The float type of most weights, or else of the inputs: 'fp32', 'fp16', 'bf16' or 'fp64'."""
    counts: Counter[int] = Counter(value.type.tensor_type.elem_type for value in graph.model.graph.input)
    for tensor in graph.tensors():
        counts[tensor.data_type] += math.prod(tensor.dims)
    names = {data_type: name for name, data_type in _TYPES.items()} | {TensorProto.DOUBLE: "fp64"}
    return next((names[kind] for kind, _ in counts.most_common() if kind in names), "fp32")


def convert_floats(graph: Graph, precision: str) -> Graph:
    """Has each operator compute in `precision` wherever its definition allows.

    Inputs, outputs and stored weights keep their types; engines fold a weight's Cast at load. A tensor
    that keeps its name keeps its type. Returns `graph` itself if there is nothing to change.
    """
    target = _TYPES[precision]
    if _mentioned_floats(graph) <= {target}:
        return graph
    model = onnx.inliner.inline_local_functions(graph.model) if graph.model.functions else graph.model
    model = onnx.shape_inference.infer_shapes(model)
    _convert(model.graph, target, graph.opset, {})
    return graph.with_model(model)


def _mentioned_floats(graph: Graph) -> set[int]:
    found = {value.type.tensor_type.elem_type for value in graph.model.graph.input}
    found |= {tensor.data_type for tensor in graph.tensors()}
    found |= {a.i for node in graph.nodes() for a in node.attribute if a.name in ("to", "dtype")}
    return found & _FLOATS


def _convert(body: onnx.GraphProto, target: int, opset: int, outer: dict[str, int]) -> None:
    values = (*body.input, *body.value_info, *body.output)
    types = outer | {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {tensor.name: tensor.data_type for tensor in body.initializer}
    # The number keeps a subgraph's new names apart from those of the graphs around it.
    suffix = f"/{TensorProto.DataType.Name(target).lower()}{len(outer) or ''}"
    twins: set[str] = set()
    nodes: list[onnx.NodeProto] = []
    restores: set[str] = set()
    for node in body.node:
        for inner in subgraphs(node):
            _convert(inner, target, opset, types)
        inputs, outputs = _convertible(node, types, target, opset)
        for index in inputs:
            name = node.input[index]
            if name not in twins:
                twins.add(name)
                nodes.append(_cast(name, name + suffix, target))
            node.input[index] = name + suffix
        nodes.append(node)
        for index in outputs:
            name = node.output[index]
            twins.add(name)
            restores.add(name)
            node.output[index] = name + suffix
            nodes.append(_cast(name + suffix, name, types[name]))
    unused = restores - set(_names_read(nodes)) - {output.name for output in body.output}
    kept = [node for node in nodes if not unused.intersection(node.output)]
    rebuilt = onnx.GraphProto(node=kept, value_info=[v for v in body.value_info if v.name not in unused])
    body.ClearField("node")
    body.ClearField("value_info")
    body.MergeFrom(rebuilt)


def _convertible(node: onnx.NodeProto, types: dict[str, int], target: int, opset: int) -> tuple[list[int], list[int]]:
    """The positions of the inputs and outputs whose type parameter can become `target`."""
    schema = None
    if node.domain in ("", "ai.onnx") and node.op_type not in _KEPT and not any(subgraphs(node)):
        with contextlib.suppress(onnx.defs.SchemaError):
            schema = onnx.defs.get_schema(node.op_type, opset)
    if schema is None:
        return [], []
    inputs, outputs = _parameters(node.input, schema.inputs), _parameters(node.output, schema.outputs)
    # Older operator sets leave bfloat16 out of many definitions, but an engine that has it does not.
    spelt = "tensor(float)" if target == TensorProto.FLOAT else "tensor(float16)"
    movable = {c.type_param_str for c in schema.type_constraints if spelt in c.allowed_type_strs}
    # An output of a type that no input has (Cast, Constant) gets it from an attribute, and stays.
    movable &= {kind for index, kind in inputs if types.get(node.input[index]) in _FLOATS - {target}}
    movable -= {kind for index, kind in outputs if types.get(node.output[index]) not in _FLOATS}
    # An output that follows an input's type without sharing its parameter, such as a sequence's.
    if not movable & {kind for _, kind in outputs} and node.op_type not in _SHAPE_ONLY:
        return [], []
    return [i for i, kind in inputs if kind in movable], [i for i, kind in outputs if kind in movable]


def _parameters(names: Sequence[str], formal: Sequence[onnx.defs.OpSchema.FormalParameter]) -> list[tuple[int, str]]:
    return [(index, formal[min(index, len(formal) - 1)].type_str) for index, name in enumerate(names) if name]


def _names_read(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for body in subgraphs(node):
            yield from _names_read(body.node)
            yield from (output.name for output in body.output)


def _cast(source: str, result: str, to: int) -> onnx.NodeProto:
    return onnx.helper.make_node("Cast", [source], [result], f"{result}/Cast", to=to)
