"""This module works around two defects of If, Loop and Scan that no change to a single node can repair.

Both change what the model gives out, so they are not defect rules, and apply whatever `defects` says.
"""

from collections.abc import Iterator
from typing import Any

import onnx

import ultra_infer as ui
from ultra_infer.graph import subgraphs
from ultra_infer_openvino import engine

_COMPUTED_AS = {"f16": "f32", "bf16": "f32", "f64": "f32", "boolean": "u8"} | dict.fromkeys(
    ("i16", "u16", "u32", "i64", "u64"), "i32"
)
"""For each type that the CPU plugin does not compute in, the one that it uses."""


def hide_outputs_from_subgraphs(graph: ui.Graph) -> ui.Graph:
    """Return the graph with no subgraph reading one of the model's outputs. They read the same value by another name.

    The engine's converter takes such a tensor to be an output of the subgraph as well, and gives it out in place of
    the real one.
    """
    main_graph = graph.model.graph
    read_inside = {name for outer in main_graph.node for node in _nodes_inside(outer) for name in node.input}
    computed = {name for node in main_graph.node for name in node.output} if read_inside else set()
    names = [output.name for output in main_graph.output if output.name in read_inside and output.name in computed]
    if not names:
        return graph

    model = graph.copy_model()
    new_names = {name: f"{name}/inside" for name in names}
    for outer in model.graph.node:
        for node in (outer, *_nodes_inside(outer)):
            node.input[:] = [new_names.get(name, name) for name in node.input]
            node.output[:] = [new_names.get(name, name) for name in node.output]
    model.graph.node.extend(onnx.helper.make_node("Identity", [new], [name]) for name, new in new_names.items())
    return graph.with_model(model)


def _nodes_inside(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for body in subgraphs(node):
        for inner in body.node:
            yield inner
            yield from _nodes_inside(inner)


def protect_results_of_branches(model: Any, graph: ui.Graph) -> None:
    """Make each dynamic result of an If one more output of the OpenVINO model. `graph` is what that was read from.

    The CPU plugin lets such a result share its memory with other tensors, and loses it when one of those is resized.
    An output has memory of its own.
    """
    if not any(node.op_type == "If" for node in graph.model.graph.node):
        return
    ov = engine.module()
    branches = [node for node in model.get_ordered_ops() if node.get_type_name() == "If"]
    for result in (result for node in branches for result in node.outputs()):
        if result.get_partial_shape().is_static:
            continue
        computed_as = _COMPUTED_AS.get(result.get_element_type().to_string())
        if computed_as:  # An output in the declared type would be a converted copy.
            model.add_results([ov.opset13.result(ov.opset13.convert(result, getattr(ov.Type, computed_as)))])
        elif not any(reader.get_node().get_type_name() == "Result" for reader in result.get_target_inputs()):
            model.add_results([ov.opset13.result(result)])
