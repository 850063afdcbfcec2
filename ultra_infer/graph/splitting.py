"""A pass that splits a graph into parts of similar size, which run one after another.

The nodes are taken in execution order, and a cut is a place in that order: cut 3 lies before the node at index 3.
A good cut divides the bytes of weights evenly, and has few tensors crossing it.
"""

import itertools
import json
from collections.abc import Mapping, Sequence

import onnx

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.graph.cutting import cut, reads
from ultra_infer.graph.dataflow import Dataflow
from ultra_infer.graph.rewriting import inline_functions
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import TensorInfo
from ultra_infer.ir.weights import stored_size

MODEL_OUTPUTS_KEY = "ultra_infer.results"
"""The key, in the last part's metadata, of a JSON list of the unsplit model's outputs in their order."""

_SLACK = 0.1
"""How far a cut may move from its even place, as a share of a part, to where fewer tensors cross."""
_UNKNOWN_RANK_COST = 100
"""What a crossing tensor costs if its rank is not known. Any other costs 1."""
_QUANTISATION_OPERATORS = ("QuantizeLinear", "DequantizeLinear")


def split(graph: Graph, count: int) -> list[Graph]:
    """Return `count` graphs that, run in order, compute what `graph` does.

    Tensors keep their names, so one that skips parts is an output of the part that makes it and an input of those
    that read it. What depends on weights alone is computed in each part that needs it.
    """
    graph = inline_functions(graph)
    flow = Dataflow(graph)
    costs = _cut_costs(flow)
    if len(costs) < count - 1 or not flow.nodes:
        raise UnsupportedError(f"this model can be cut into at most {len(costs) + 1} parts, and {count} were asked for")

    cuts = _choose_cuts(costs, _node_sizes(graph, flow), count)
    bounds = [0, *cuts, len(flow.nodes)]
    parts = [_make_part(graph, flow, start, end) for start, end in itertools.pairwise(bounds)]

    _keep_loose_inputs(graph, flow, first_part=parts[0])
    metadata = graph.metadata | {MODEL_OUTPUTS_KEY: json.dumps(flow.outputs)}
    onnx.helper.set_model_props(parts[-1].model, metadata)
    return parts


def _is_read_after(flow: Dataflow, name: str, place: int) -> bool:
    """Return whether a node after the cut at `place` reads the tensor."""
    return flow.last_reader.get(name, 0) >= place


def _cut_costs(flow: Dataflow) -> dict[int, int]:
    """Return the places where the graph can be cut, in order, each with the cost of the tensors that cross there."""
    costs = {}
    crossing: set[str] = set()
    for place, node_before in enumerate(flow.nodes[:-1], start=1):
        crossing.update(node_before.output)
        crossing = {name for name in crossing if _is_read_after(flow, name, place)}
        # A cut beside a quantising pair would keep the engine from fusing it.
        if node_before.op_type in _QUANTISATION_OPERATORS:
            continue
        if all(name in flow.infos for name in crossing):
            costs[place] = sum(_crossing_cost(flow.infos[name]) for name in crossing)
    return costs


def _crossing_cost(info: TensorInfo) -> int:
    # Of an input's shape, only the rank is certain to be needed.
    return _UNKNOWN_RANK_COST if info.shape is None else 1


def _node_sizes(graph: Graph, flow: Dataflow) -> list[int]:
    """Return, for each node, the bytes of weights that it is the first to need, plus one for the node itself."""
    unclaimed_weights = {tensor.name: stored_size(tensor) for tensor in graph.model.graph.initializer}
    unclaimed_constants = {name: node for node in flow.constant_nodes for name in node.output}

    def claim_weights(node: onnx.NodeProto) -> int:
        size = _bytes_in_attributes(node)
        for name in reads(node):
            if name in unclaimed_constants:
                size += claim_weights(unclaimed_constants.pop(name))
            else:
                size += unclaimed_weights.pop(name, 0)
        return size

    return [1 + claim_weights(node) for node in flow.nodes]


def _bytes_in_attributes(node: onnx.NodeProto) -> int:
    """Return the size of the tensors that a node holds itself: a Constant's value, or a subgraph's weights."""
    size = 0
    for attribute in node.attribute:
        size += sum(stored_size(tensor) for tensor in attribute.g.initializer)
        if attribute.HasField("t"):
            size += stored_size(attribute.t)
    return size


def _choose_cuts(costs: Mapping[int, int], node_sizes: Sequence[int], count: int) -> list[int]:
    """Return `count - 1` cuts. Each is the cheapest of those that give its part about an even share of what is left."""
    bytes_before = list(itertools.accumulate(node_sizes, initial=0))
    cuts = []
    start = 0
    for parts_left in range(count, 1, -1):
        even_share = (bytes_before[-1] - bytes_before[start]) / parts_left

        # Each cut that is still to come needs a place after this one.
        later_cuts = parts_left - 2
        places = [place for place in costs if place > start]
        places = places[: len(places) - later_cuts]

        imbalance = {place: abs(bytes_before[place] - bytes_before[start] - even_share) for place in places}
        allowed_imbalance = min(imbalance.values()) + _SLACK * even_share
        balanced = [place for place in places if imbalance[place] <= allowed_imbalance]
        _, _, start = min((costs[place], imbalance[place], place) for place in balanced)
        cuts.append(start)
    return cuts


def _make_part(graph: Graph, flow: Dataflow, start: int, end: int) -> Graph:
    """Return the nodes between two cuts as a model of their own."""
    nodes = flow.nodes[start:end]
    computed = [name for node in nodes for name in node.output if name]

    outputs = [name for name in computed if _is_read_after(flow, name, end) or name in flow.outputs]
    is_last_part = end == len(flow.nodes)
    if is_last_part:
        outputs += [name for name in flow.outputs if name not in flow.varying]

    from_elsewhere = flow.varying.difference(computed)
    inputs = dict.fromkeys(name for node in nodes for name in reads(node) if name in from_elsewhere)
    return cut(
        graph,
        outputs=[flow.infos[name] for name in outputs],
        inputs=[flow.infos[name] for name in inputs],
        nodes=[*flow.constant_nodes, *nodes],
    )


def _keep_loose_inputs(graph: Graph, flow: Dataflow, first_part: Graph) -> None:
    """Give the first part the inputs that no node reads, and the outputs that are inputs, so that none is lost."""
    source = graph.model.graph
    input_names = {info.name for info in graph.inputs}
    unread = input_names - flow.last_reader.keys()
    first_part.model.graph.input.extend(value for value in source.input if value.name in unread)
    first_part.model.graph.output.extend(value for value in source.output if value.name in input_names)
