"""Finds the types that custom operators give. ONNX cannot infer them, and a tensor without one cannot be cut at."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ultra_infer.contract.option import RuntimeOption
from ultra_infer.graph.cutting import cut, value_info
from ultra_infer.graph.dataflow import inferred_tensors
from ultra_infer.graph.rewriting import inline_functions
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.scope import Scope
from ultra_infer.ir.tensor import TensorInfo
from ultra_infer.runtime.judges import installed_judges
from ultra_infer.runtime.selection import REFUSALS
from ultra_infer.runtime.single_backend import load_assigned

_COMMON_DTYPES = ("float32", "int64", "int32", "uint8", "int8", "bool", "float16")


def with_all_types(graph: Graph, option: RuntimeOption) -> Graph:
    """Return the graph without functions, and with a declared type for each custom operator's output, where possible.

    Each such node is offered to the judges alone, with one output type after another, until one of them loads it.
    """
    graph = _without_declared_inner_sizes(inline_functions(graph))
    custom_nodes = [node.proto for node in Scope(graph).nodes if node.domain and node.schema is None]
    if not custom_nodes:
        return graph

    graph = graph.with_model(graph.copy_model())
    known = _known_tensors(graph)
    for node in custom_nodes:
        untyped = [name for name in node.output if name and name not in known]
        found = [info for name in untyped if (info := _ask_for_type(graph, node, name, known, option))]
        if found:
            graph.model.graph.value_info.extend(value_info(info) for info in found)
            known = _known_tensors(graph)
    return graph


def _without_declared_inner_sizes(graph: Graph) -> Graph:
    """Return a graph with dynamic inputs without the sizes that it declares for inner tensors. Their ranks stay.

    A model whose batch was made dynamic after its export often still declares the old size, and engines overlook that.
    """
    if not graph.model.graph.value_info or all(info.is_static for info in graph.inputs):
        return graph
    model = graph.copy_model()
    for value in model.graph.value_info:
        for dimension in value.type.tensor_type.shape.dim:
            dimension.Clear()
    return graph.with_model(model)


def _known_tensors(graph: Graph) -> dict[str, TensorInfo]:
    return inferred_tensors(graph) | {info.name: info for info in graph.inputs}


def _ask_for_type(
    graph: Graph, node: onnx.NodeProto, output: str, known: Mapping[str, TensorInfo], option: RuntimeOption
) -> TensorInfo | None:
    """Return the output as the first judge that loads the node describes it, or None if none loads it."""
    inputs = [known[name] for name in dict.fromkeys(node.input) if name in known]
    for judge in installed_judges(option):
        for dtype in _likely_dtypes(inputs):
            try:
                loaded = load_assigned(judge, cut(graph, [TensorInfo(output, None, dtype)], inputs), option)
            except REFUSALS:
                continue
            loaded.handle.close()
            return loaded.outputs[0]
    return None


def _likely_dtypes(inputs: Sequence[TensorInfo]) -> list[np.dtype[np.generic]]:
    return list(dict.fromkeys([*(info.dtype for info in inputs), *map(np.dtype, _COMMON_DTYPES)]))
