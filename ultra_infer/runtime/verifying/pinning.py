"""Rewrites a graph so that chance cannot spread through it.

A pinned tensor is still computed, and becomes an output. But its readers get the judge's value, as a new input. So a
tie that breaks the other way, or another random draw, no longer hides a real fault behind it.
"""

from collections.abc import Collection

import numpy as np
import onnx

from ultra_infer.graph.cutting import reads, value_info, with_renamed_inputs
from ultra_infer.graph.dataflow import Dataflow
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import DYNAMIC, TensorInfo, dtype_kind
from ultra_infer.runtime.verifying.rounding import RANKING_OPERATORS

_THRESHOLD_OPERATOR_NAMES = """
    Ceil Equal Floor Greater GreaterOrEqual Less LessOrEqual Mod NonZero Round Shrink Sign ThresholdedRelu Unique
"""
_JUMPING_OPERATORS = RANKING_OPERATORS | frozenset(_THRESHOLD_OPERATOR_NAMES.split())


def given_name(name: str) -> str:
    """Return the name of the input that stands in for a pinned tensor."""
    return f"{name}/given"


def random_tensors(flow: Dataflow) -> list[str]:
    """Return the outputs of the nodes that draw random numbers."""
    return [name for node in flow.nodes if flow.is_random(node) for name in node.output if flow.can_pass(name)]


def reached_by_chance(flow: Dataflow) -> set[str]:
    """Return every tensor that depends on a random draw."""
    names: set[str] = set()
    for node in flow.nodes:
        if flow.is_random(node) or names.intersection(reads(node)):
            names.update(node.output)
    return names


def tensors_at_jumps(flow: Dataflow, data: Collection[str]) -> list[str]:
    """Return the inputs and outputs of the nodes whose result can jump when a float among `data` moves a little."""

    def is_float_data(name: str) -> bool:
        return name in data and name in flow.infos and dtype_kind(flow.infos[name].dtype) == "float"

    names = []
    for node in flow.nodes:
        float_inputs = [name for name in node.input if is_float_data(name)]
        casts_to_integers = node.op_type == "Cast" and not is_float_data(node.output[0])
        if float_inputs and (node.op_type in _JUMPING_OPERATORS or casts_to_integers):
            names += [*float_inputs, *node.output]
    own_inputs = {info.name for info in flow.graph.inputs}
    return [name for name in dict.fromkeys(names) if flow.can_pass(name) and name not in own_inputs]


def pinned(flow: Dataflow, names: Collection[str]) -> Graph:
    """Return the graph with these tensors pinned. Of what a random node draws, only the shape can be checked."""
    stand_ins = {name: given_name(name) for name in names}
    drawn = set(random_tensors(flow))
    model = flow.graph.copy_model()
    body = model.graph

    nodes = [with_renamed_inputs(node, stand_ins) for node in body.node]
    body.ClearField("node")
    body.node.extend(nodes)

    for name, stand_in in stand_ins.items():
        body.input.append(value_info(TensorInfo(stand_in, flow.infos[name].shape, flow.infos[name].dtype)))
    random_inputs = [
        name for node in flow.nodes if flow.is_random(node) for name in reads(node) if name in flow.varying
    ]
    checked = dict.fromkeys([*flow.outputs, *names, *filter(flow.can_pass, random_inputs)])
    body.ClearField("output")
    body.output.extend(value_info(flow.infos[name]) for name in checked if name not in drawn)
    for name in sorted(drawn):
        body.node.append(onnx.helper.make_node("Shape", [name], [f"{name}/shape"]))
        body.output.append(value_info(TensorInfo(f"{name}/shape", [DYNAMIC], np.int64)))
    return flow.graph.with_model(model)
