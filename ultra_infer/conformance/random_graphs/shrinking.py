"""This module cuts a failing case down to the nodes and calls that it needs in order to fail."""

from collections.abc import Iterator, Sequence

import onnx

from ultra_infer.conformance.random_graphs.case import GraphCase, declare, names_read
from ultra_infer.conformance.random_graphs.engines import Engines
from ultra_infer.conformance.random_graphs.tracing import Tensors, trace_case
from ultra_infer.conformance.random_graphs.voting import Ruling, judge_case
from ultra_infer.contract.option import RuntimeOption


def shrink(case: GraphCase, ruling: Ruling, option: RuntimeOption, engines: Engines) -> tuple[GraphCase, Ruling]:
    """Return the smallest case found that still fails, and its ruling.

    A split vote can become a wrong answer on the way, since a judge may take a part of a graph that it refused whole.
    """
    while True:
        trace = trace_case(case, engines, ruling.backend)
        for smaller in _smaller_cases(case, trace.calls if trace else case.feeds):
            new_ruling = judge_case(smaller, option, engines)
            if _fails_alike(new_ruling, ruling):
                case, ruling = smaller, new_ruling
                break
        else:
            return case, ruling


def _fails_alike(new: Ruling, old: Ruling) -> bool:
    if old.outcome == "undecided":
        return bool(new.expected)
    return new.outcome == old.outcome


def _smaller_cases(case: GraphCase, calls: Sequence[Tensors]) -> Iterator[GraphCase]:
    """Yield each node alone, then the graph without each node, and then each call alone."""
    nodes = [node for node in case.parse().graph.node if node.op_type != "Constant"]
    selections = []
    if len(nodes) > 1:
        selections += [[node] for node in nodes]
    if len(nodes) > 2:
        selections += [nodes[:place] + nodes[place + 1 :] for place in reversed(range(len(nodes)))]
    for selection in selections:
        part = _extract(case, selection, calls)
        if part:
            yield part
    if len(case.feeds) > 1:
        for feed in case.feeds:
            yield GraphCase(case.model, [feed])


def _extract(case: GraphCase, nodes: Sequence[onnx.NodeProto], calls: Sequence[Tensors]) -> GraphCase | None:
    """Return a case of only these nodes. What the others computed becomes an input, with the values that it had.

    The result is None if such a value is not known, or if no input is left.
    """
    model = case.parse()
    graph = model.graph
    read = {name for node in nodes for name in names_read(node)}
    written = [name for node in nodes for name in node.output]
    constant_nodes = [node for node in graph.node if node.op_type == "Constant" and node.output[0] in read]
    cut = [
        name
        for node in graph.node
        if node.op_type != "Constant"
        for name in node.output
        if name in read and name not in written
    ]
    old_outputs = {info.name: info for info in graph.output}
    results = [name for name in written if name not in read or name in old_outputs]
    if any(name not in calls[0] for name in [*cut, *results] if name in cut or name not in old_outputs):
        return None

    inputs = [info for info in graph.input if info.name in read]
    is_dynamic = any(not dim.HasField("dim_value") for info in graph.input for dim in info.type.tensor_type.shape.dim)
    for name in cut:
        lengths = zip(*(tensors[name].shape for tensors in calls), strict=True)
        dimensions = [None if is_dynamic or len(set(each)) > 1 else each[0] for each in lengths]
        inputs.append(declare(name, calls[0][name].dtype, dimensions))
    if not inputs:
        return None
    outputs = [
        old_outputs.get(name) or declare(name, calls[0][name].dtype, [None] * calls[0][name].ndim) for name in results
    ]
    constants = [tensor for tensor in graph.initializer if tensor.name in read]
    part = onnx.helper.make_graph([*constant_nodes, *nodes], graph.name, inputs, outputs, constants)
    model.graph.CopyFrom(part)
    return GraphCase(
        model.SerializeToString(), [{info.name: tensors[info.name] for info in inputs} for tensors in calls]
    )
