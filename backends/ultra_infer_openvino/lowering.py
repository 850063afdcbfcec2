"""A decoder in the form that OpenVINO's CPU plugin fuses: its keys and values become variables inside the model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import ultra_infer as ui
from ultra_infer.graph import cached_attention, nodes_of, pruned
from ultra_infer_openvino import engine

BEAMS = "beam_index"


@dataclass(frozen=True)
class Stateful:
    """The graph with the keys' positions as an input, through which a state hides what it has forgotten."""

    graph: ui.Graph
    spec: ui.StateSpec
    key_positions: str


def find_decoder(graph: ui.Graph) -> Stateful | None:
    """None unless all of the graph's state is in attention of the form that is known."""
    if (spec := ui.StateSpec.from_metadata(graph.metadata)) is None:
        return None
    found = [one for node in nodes_of(graph) if (one := cached_attention(node, spec))]
    names = {one.key_positions for one in found}
    if 2 * len(found) != len(spec.tensors) or len(names) != 1:
        return None
    model, name = graph.copy_model(), names.pop()
    model.graph.node.remove(next(node for node in model.graph.node if name in node.output))
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["batch", "total"]))
    return Stateful(pruned(graph.with_model(model)), spec, name)


def make_stateful(model: Any, spec: ui.StateSpec) -> Any:
    """Its inputs lose the pasts and gain BEAMS, at the end. Its outputs lose the presents."""
    ov = engine.module()
    ops = ov.opset13
    beams = ops.parameter([-1], np.int32, name=BEAMS)
    beams.output(0).set_names({BEAMS})
    batch = ops.shape_of(beams)
    pasts, presents, sinks = [], [], []
    for tensor in spec.tensors:
        pasts.append(past := model.input(tensor.input).get_node())
        presents.append(present := model.output(tensor.output).get_node())
        info = ov.op.util.VariableInfo()
        info.data_shape, info.data_type, info.variable_id = (
            past.get_partial_shape(),
            past.get_element_type(),
            tensor.input,
        )
        variable = ov.op.util.Variable(info)
        heads, size = (info.data_shape[axis].get_length() for axis in (1, 3))
        empty = ops.broadcast(np.float32(0), ops.concat([batch, np.array([heads, 0, size], np.int64)], 0))
        read = ops.gather(ops.read_value(empty, variable), beams, np.int64(0))
        for user in past.output(0).get_target_inputs():
            user.replace_source_output(read.output(0))
        sinks.append(ops.assign(present.input_value(0).get_node(), variable))
    masks: dict[Any, Any] = {}
    for node in model.get_ops():
        if node.get_type_name() == "ScaledDotProductAttention":
            _share_heads(node)
            _add_mask(node, masks)
    results = [result for result in model.get_results() if result not in presents]
    return ov.Model(results, sinks, [*(one for one in model.get_parameters() if one not in pasts), beams])


def _add_mask(attention: Any, made: dict[Any, Any]) -> None:
    """A mask that is added runs several times as fast as one of booleans."""
    if (mask := attention.input_value(3)) not in made:
        made[mask] = engine.module().opset13.select(mask, np.float32(0), np.float32(-np.inf))
    attention.input(3).replace_source_output(made[mask].output(0))


def _share_heads(attention: Any) -> None:
    """The converter repeats keys and values with Tile, which the fusion does not know, and then looks for NaN."""
    ops = engine.module().opset13
    heads = attention.get_input_partial_shape(0)[1].get_length()
    for index in (1, 2):
        source = attention.input_value(index).get_node()
        while source.get_type_name() != "Concat":
            source = source.input_value(0).get_node()
        own, size = (source.get_output_partial_shape(0)[axis].get_length() for axis in (1, 3))
        if own != heads:
            repeated = ops.multiply(ops.unsqueeze(source, np.int64(2)), np.ones((1, 1, heads // own, 1, 1), np.float32))
            attention.input(index).replace_source_output(
                ops.reshape(repeated, np.array([0, heads, -1, size], np.int64), True).output(0)
            )
    for user in attention.output(0).get_target_inputs():  # Every query sees its own key, so there is none.
        if user.get_node().get_type_name() == "Select":
            user.get_node().output(0).replace(attention.output(0))
