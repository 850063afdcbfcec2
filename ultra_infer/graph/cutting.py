"""Functions that find which nodes a tensor depends on, and cut those out as a model of their own."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import onnx

from ultra_infer.ir.graph import Graph, subgraphs
from ultra_infer.ir.tensor import Array, TensorInfo

_OLDEST_IR_VERSION = 4
"""Before this version, every weight had to be listed among the inputs too."""


def reads(node: onnx.NodeProto) -> list[str]:
    """Return the tensors that a node reads, each once: its inputs, and what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for body in subgraphs(node):
        names += _captured_by(body)
    return list(dict.fromkeys(names))


def _captured_by(body: onnx.GraphProto) -> list[str]:
    """Return the tensors that a subgraph uses and does not define."""
    defined = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
    used: list[str] = []
    for node in body.node:
        defined.update(node.output)
        used += reads(node)
    used += [value.name for value in body.output]
    return [name for name in used if name and name not in defined]


def with_renamed_inputs(node: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    """Return a copy of a node that reads other tensors, in its subgraphs too. `names` maps old names to new ones."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for reader in node_and_nested_nodes(copy):
        reader.input[:] = [names.get(name, name) for name in reader.input]
    return copy


def node_and_nested_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Yield a node, and then all nodes in its subgraphs."""
    yield node
    for body in subgraphs(node):
        for nested in body.node:
            yield from node_and_nested_nodes(nested)


def needed_for(
    outputs: Iterable[str], nodes: Sequence[onnx.NodeProto], available: Collection[str] = ()
) -> list[onnx.NodeProto]:
    """Return the nodes that must run to compute `outputs`, when the tensors in `available` need no computing.

    `nodes` must be in execution order, and the result keeps that order.
    """
    wanted = set(outputs)
    needed = []
    for node in reversed(nodes):
        if any(name in wanted and name not in available for name in node.output):
            needed.append(node)
            wanted.update(reads(node))
    needed.reverse()
    return needed


def cut(
    graph: Graph,
    outputs: Sequence[TensorInfo],
    inputs: Sequence[TensorInfo] = (),
    *,
    nodes: Sequence[onnx.NodeProto] | None = None,
    stored: Mapping[str, Array] | None = None,
) -> Graph:
    """Return the smallest model that computes `outputs`, which may be any tensors of the graph.

    The tensors in `inputs` become inputs of the new model, and the arrays in `stored` become weights, in place of
    the nodes that made them. The graph's own inputs and weights serve too. `nodes`, if given, stand in for the
    graph's nodes. Whatever the outputs do not need is left out, even an input.
    """
    source = graph.model.graph
    stored = stored or {}
    if nodes is None:
        nodes = source.node

    output_names = {info.name for info in outputs}
    supplied = {info.name for info in inputs} | stored.keys()
    needed_nodes = needed_for(output_names, nodes, supplied)
    computed = {name for node in needed_nodes for name in node.output}
    required = (_read_by(needed_nodes) | output_names) - computed
    from_source = required - supplied
    source_inputs = from_source & {info.name for info in graph.inputs}

    model = onnx.ModelProto(
        ir_version=max(graph.model.ir_version, _OLDEST_IR_VERSION),
        opset_import=graph.model.opset_import,
        functions=graph.model.functions,
    )
    body = model.graph
    body.name = source.name
    body.node.extend(needed_nodes)

    body.initializer.extend(tensor for tensor in source.initializer if tensor.name in from_source)
    body.initializer.extend(onnx.numpy_helper.from_array(stored[name], name) for name in stored if name in required)
    body.sparse_initializer.extend(tensor for tensor in source.sparse_initializer if tensor.values.name in from_source)

    body.input.extend(value for value in source.input if value.name in source_inputs)
    body.input.extend(value_info(info) for info in inputs if info.name in required)
    body.output.extend(value_info(info) for info in outputs)
    return graph.with_model(model)


def pruned(graph: Graph) -> Graph:
    """Return the graph without the nodes and weights that no output needs. All of its inputs stay."""
    source = graph.model.graph
    output_names = {value.name for value in source.output}
    needed_nodes = needed_for(output_names, source.node)
    used = _read_by(needed_nodes) | output_names | {value.name for value in source.input}

    model = graph.copy_model()
    for field in ("node", "initializer", "value_info"):
        model.graph.ClearField(field)
    model.graph.node.extend(needed_nodes)
    model.graph.initializer.extend(tensor for tensor in source.initializer if tensor.name in used)
    return graph.with_model(model)


def _read_by(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    return {name for node in nodes for name in reads(node)}


def value_info(info: TensorInfo) -> onnx.ValueInfoProto:
    """Return ONNX's declaration of a tensor."""
    shape = None
    if info.shape is not None:
        shape = [None if dim < 0 else dim for dim in info.shape]
    element_type = onnx.helper.np_dtype_to_tensor_dtype(info.dtype)
    return onnx.helper.make_tensor_value_info(info.name, element_type, shape)
