"""Cutting a graph into parts of similar size, which run one after another."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.graph.cutting import cut, needed_for, reads
from ultra_infer.graph.rewriting import inline_functions, nodes_of
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import TensorInfo
from ultra_infer.ir.weights import stored_size

RESULTS = "ultra_infer.results"
"""In the last part's metadata: the whole model's outputs, in order."""
_SLACK = 0.1
"""How far from its even place, as a share of a part, a cut may move to where fewer tensors cross."""


def split(graph: Graph, count: int) -> list[Graph]:
    """Tensors keep their names, so one that skips parts is given by its maker and taken by its readers.

    What depends on weights alone is computed in each part that needs it.
    """
    graph = inline_functions(graph)
    body, results = graph.model.graph, graph.outputs
    live = {info.name for info in graph.inputs}
    work, fixed = list[onnx.NodeProto](), list[onnx.NodeProto]()
    for node in needed_for((info.name for info in results), body.node, ()):
        if live.intersection(reads(node)) or node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            live.update(node.output)
            work.append(node)
        else:
            fixed.append(node)
    infos = _typed(graph) | {info.name: info for info in (*graph.inputs, *results)}
    last_read = {name: index for index, node in enumerate(work) for name in reads(node)}
    places = [0, *_cuts(work, _sizes(body, work, fixed), last_read, infos, count), len(work)]
    parts = []
    for start, end in itertools.pairwise(places):
        made = [name for node in work[start:end] for name in node.output if name]
        given = [name for name in made if last_read.get(name, 0) >= end or any(name == r.name for r in results)]
        given += [info.name for info in results if info.name not in live and end == len(work)]
        taken = dict.fromkeys(name for node in work[start:end] for name in reads(node) if name in live - set(made))
        part = cut(graph, [infos[n] for n in given], [infos[n] for n in taken], nodes=[*fixed, *work[start:end]])
        parts.append(part)
    names = {info.name for info in graph.inputs}
    parts[0].model.graph.input.extend(value for value in body.input if value.name in names - last_read.keys())
    parts[0].model.graph.output.extend(value for value in body.output if value.name in names)
    onnx.helper.set_model_props(parts[-1].model, graph.metadata | {RESULTS: json.dumps([r.name for r in results])})
    return parts


def _typed(graph: Graph) -> dict[str, TensorInfo]:
    """The tensors that can cross a cut. Of a shape, only the rank is certain to be needed."""
    found = {}
    for node in nodes_of(graph):
        for name in node.proto.output:
            if (known := node.type_of(name)) is not None and (tensor := known.tensor_type).elem_type:
                dims = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim]
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
                found[name] = TensorInfo(name, dims if tensor.HasField("shape") else None, dtype)
    return found


def _sizes(body: onnx.GraphProto, work: Sequence[onnx.NodeProto], fixed: Sequence[onnx.NodeProto]) -> list[int]:
    """The bytes of weights that each node is the first to need, and one for the node itself."""
    stored = {tensor.name: stored_size(tensor) for tensor in body.initializer}
    makers = {name: node for node in fixed for name in node.output}

    def claim(node: onnx.NodeProto) -> int:
        inner = sum(stored_size(t) for a in node.attribute for t in (*a.g.initializer, *[a.t] * a.HasField("t")))
        return inner + sum(claim(makers.pop(n)) if n in makers else stored.pop(n, 0) for n in reads(node))

    return [1 + claim(node) for node in work]


def _cuts(
    work: Sequence[onnx.NodeProto],
    sizes: Sequence[int],
    last_read: Mapping[str, int],
    infos: Mapping[str, TensorInfo],
    count: int,
) -> Iterator[int]:
    costs: dict[int, int] = {}
    crossing: set[str] = set()
    for index, node in enumerate(work[:-1], 1):
        crossing = {name for name in (*crossing, *node.output) if last_read.get(name, 0) >= index}
        # A cut beside a quantising pair would keep the engine from fusing it.
        if crossing <= infos.keys() and node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            costs[index] = sum(1 if infos[name].shape is not None else 100 for name in crossing)
    if len(costs) < count - 1 or not work:
        raise UnsupportedError(f"this model can be cut into at most {len(costs) + 1} parts, and {count} were asked for")
    before, free, done = np.cumsum([0, *sizes]), list(costs), 0
    for left in range(count, 1, -1):
        share = (before[-1] - before[done]) / left
        misses = {place: abs(before[place] - before[done] - share) for place in free[: len(free) - left + 2]}
        near = min(misses.values()) + _SLACK * share
        done = min((costs[place], miss, place) for place, miss in misses.items() if miss <= near)[2]
        free = free[free.index(done) + 1 :]
        yield done
