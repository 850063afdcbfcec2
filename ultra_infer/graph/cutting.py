"""Some of a graph's nodes as a model of their own."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import onnx

from ultra_infer.ir.graph import Graph, subgraphs
from ultra_infer.ir.tensor import Array, TensorInfo


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from around them."""
    names = list(node.input)
    for body in subgraphs(node):
        own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        used = [*(name for inner in body.node for name in reads(inner)), *(value.name for value in body.output)]
        names += (name for name in used if name not in own)
    return list(dict.fromkeys(filter(None, names)))


def reading(node: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    """A copy that reads other tensors."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for inner in _with_inner(copy):
        inner.input[:] = [names.get(name, name) for name in inner.input]
    return copy


def _with_inner(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for body in subgraphs(node):
        for inner in body.node:
            yield from _with_inner(inner)


def needed_for(outputs: Iterable[str], nodes: Sequence[onnx.NodeProto], given: Collection[str]) -> list[onnx.NodeProto]:
    """Those of `nodes`, which are in execution order, that lie between `given` and `outputs`."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if any(name in wanted and name not in given for name in node.output):
            kept.append(node)
            wanted.update(reads(node))
    return kept[::-1]


def cut(
    graph: Graph,
    outputs: Sequence[TensorInfo],
    inputs: Sequence[TensorInfo] = (),
    *,
    nodes: Sequence[onnx.NodeProto] | None = None,
    stored: Mapping[str, Array] | None = None,
) -> Graph:
    """The least that computes `outputs` from `inputs`, `stored` values, and the graph's own inputs and weights.

    `nodes` stand in for the graph's. What they do not need is left out, inputs too.
    """
    source, stored = graph.model, stored or {}
    given = {info.name for info in inputs} | stored.keys()
    kept = needed_for((info.name for info in outputs), source.graph.node if nodes is None else nodes, given)
    made = {name for node in kept for name in node.output}
    used = ({name for node in kept for name in reads(node)} | {info.name for info in outputs}) - made
    own = used - given
    model = onnx.ModelProto(
        ir_version=max(source.ir_version, 4), opset_import=source.opset_import, functions=source.functions
    )
    body = model.graph
    body.name = source.graph.name
    body.node.extend(kept)
    body.initializer.extend(tensor for tensor in source.graph.initializer if tensor.name in own)
    body.sparse_initializer.extend(tensor for tensor in source.graph.sparse_initializer if tensor.values.name in own)
    body.initializer.extend(onnx.numpy_helper.from_array(stored[name], name) for name in stored if name in used)
    free = own & {info.name for info in graph.inputs}
    body.input.extend(value for value in source.graph.input if value.name in free)
    body.input.extend(_value_info(info) for info in inputs if info.name in used)
    body.output.extend(map(_value_info, outputs))
    return graph.with_model(model)


def pruned(graph: Graph) -> Graph:
    """Without the nodes and weights that no output needs. The inputs stay."""
    model, source = graph.copy_model(), graph.model.graph
    kept = needed_for((value.name for value in source.output), source.node, ())
    used = {name for node in kept for name in reads(node)} | {value.name for value in (*source.input, *source.output)}
    for field in ("node", "initializer", "value_info"):
        model.graph.ClearField(field)
    model.graph.node.extend(kept)
    model.graph.initializer.extend(tensor for tensor in source.initializer if tensor.name in used)
    return graph.with_model(model)


def _value_info(info: TensorInfo) -> onnx.ValueInfoProto:
    shape = None if info.shape is None else [None if dim < 0 else dim for dim in info.shape]
    return onnx.helper.make_tensor_value_info(info.name, onnx.helper.np_dtype_to_tensor_dtype(info.dtype), shape)
