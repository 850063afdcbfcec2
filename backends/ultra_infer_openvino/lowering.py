"""This module rewrites a decoder into the form whose attention OpenVINO's CPU plugin fuses.

In that form the KV cache is not passed in and out, but kept in variables inside the model. The rewrite has two
stages: `find_fusable_decoder` works on the ONNX graph, and `make_stateful` on the OpenVINO model that is read from it.
"""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import ultra_infer as ui
from ultra_infer.graph import cached_attention, nodes_of, pruned
from ultra_infer_openvino import engine

logger = logging.getLogger("ultra_infer.backends.openvino")

BEAM_INDEX = "beam_index"
"""The name of a stateful model's last input. For each row of the batch, it says which row of the cache that extends."""

# A cache tensor has the shape [batch, heads, positions, head size].
_HEADS_AXIS, _HEAD_SIZE_AXIS = 1, 3

# The positions of the inputs of OpenVINO's ScaledDotProductAttention.
_QUERY, _KEY, _VALUE, _MASK = range(4)


@dataclass(frozen=True)
class FusableDecoder:
    """A decoder that takes the position of every key as an input, where it used to compute them.

    Variables can only grow, so a state forgets a key by giving it a position that no query can see.
    """

    graph: ui.Graph
    spec: ui.StateSpec
    key_positions: str
    """The name of that input, whose shape is [batch, past + new]."""


def find_fusable_decoder(graph: ui.Graph) -> FusableDecoder | None:
    """Return the graph as a `FusableDecoder`, or None unless all of its state is in attention of the known form."""
    spec = ui.StateSpec.from_metadata(graph.metadata)
    if spec is None:
        return None
    matches = (cached_attention(node, spec, variants=True, biased=True) for node in nodes_of(graph))
    layers = [attention for attention in matches if attention is not None]
    key_position_names = {attention.key_positions for attention in layers}
    covers_all_state = 2 * len(layers) == len(spec.tensors)  # A layer has two state tensors: its keys and its values.
    if not covers_all_state or len(key_position_names) != 1:
        _log_unfused_attention(graph, spec)
        return None

    key_positions = key_position_names.pop()
    model = graph.copy_model()
    producer = next(node for node in model.graph.node if key_positions in node.output)
    model.graph.node.remove(producer)
    new_input = onnx.helper.make_tensor_value_info(key_positions, onnx.TensorProto.INT64, ["batch", "total"])
    model.graph.input.append(new_input)
    return FusableDecoder(pruned(graph.with_model(model)), spec, key_positions)


def _log_unfused_attention(graph: ui.Graph, spec: ui.StateSpec) -> None:
    """Say that a decoder's attention will not be fused. A model whose state is not a KV cache has nothing to lose."""
    attention_nodes = [node for node in nodes_of(graph) if node.op_type == "Attention"]
    if not attention_nodes:
        return
    unknown_nodes = [
        node for node in attention_nodes if cached_attention(node, spec, variants=True, biased=True) is None
    ]
    if unknown_nodes:
        reason = f"the node {unknown_nodes[0]} has a soft cap, or is not causal attention over the KV cache"
    else:
        reason = "its layers differ in their positions, or it has other state beside its KV cache"
    logger.warning("openvino does not fuse this decoder's attention, so each step copies the KV cache: %s", reason)


def make_stateful(model: Any, spec: ui.StateSpec) -> Any:
    """Return the OpenVINO model with a variable in place of each past input and present output.

    The other inputs and outputs keep their order, and `BEAM_INDEX` is added as the last input.
    """
    ov = engine.module()
    beam_index = ov.opset13.parameter([-1], np.int32, name=BEAM_INDEX)
    beam_index.output(0).set_names({BEAM_INDEX})

    pasts = []
    presents = []
    assignments = []
    for tensor in spec.tensors:
        past = model.input(tensor.input).get_node()
        present = model.output(tensor.output).get_node()
        variable, rows = new_cache_variable(tensor.input, past.get_partial_shape(), past.get_element_type(), beam_index)
        for reader in past.output(0).get_target_inputs():
            reader.replace_source_output(rows.output(0))
        assignments.append(ov.opset13.assign(present.input_value(0).get_node(), variable))
        pasts.append(past)
        presents.append(present)

    simplify_attention(model)
    results = [result for result in model.get_results() if result not in presents]
    parameters = [parameter for parameter in model.get_parameters() if parameter not in pasts]
    return ov.Model(results, assignments, [*parameters, beam_index])


def simplify_attention(model: Any) -> Any:
    """Change each attention of a decoder's OpenVINO model into the form that the engine runs fastest, and return it."""
    additive_masks: dict[Any, Any] = {}
    for node in model.get_ops():
        if node.get_type_name() == "ScaledDotProductAttention":
            _repeat_heads_by_broadcast(node)
            _remove_nan_filter(node)
            _use_additive_mask(node, additive_masks)
    return model


def new_cache_variable(name: str, shape: Any, element_type: Any, beam_index: Any) -> tuple[Any, Any]:
    """Return a variable for a cache tensor, and a node that reads its rows at `beam_index`. It starts empty."""
    ov = engine.module()
    ops = ov.opset13
    info = ov.op.util.VariableInfo()
    info.data_shape = shape
    info.data_type = element_type
    info.variable_id = name
    variable = ov.op.util.Variable(info)

    heads = shape[_HEADS_AXIS].get_length()
    head_size = shape[_HEAD_SIZE_AXIS].get_length()
    empty_shape = ops.concat([ops.shape_of(beam_index), np.array([heads, 0, head_size], np.int64)], axis=0)
    cache = ops.read_value(ops.broadcast(np.float32(0), empty_shape), variable)
    return variable, ops.gather(cache, beam_index, axis=np.int64(0))


def _repeat_heads_by_broadcast(attention: Any) -> None:
    """Where several query heads share a key and a value, repeat those by broadcasting.

    OpenVINO's ONNX converter repeats them with Tile, which its own fusion does not recognise.
    """
    ops = engine.module().opset13
    query_heads = attention.get_input_partial_shape(_QUERY)[_HEADS_AXIS].get_length()
    for position in (_KEY, _VALUE):
        present = attention.input_value(position).get_node()
        while present.get_type_name() != "Concat":  # The Concat joins the past and the new positions.
            present = present.input_value(0).get_node()
        shape = present.get_output_partial_shape(0)
        cache_heads = shape[_HEADS_AXIS].get_length()
        head_size = shape[_HEAD_SIZE_AXIS].get_length()
        if cache_heads == query_heads:
            continue
        with_group_axis = ops.unsqueeze(present, np.int64(2))
        group_of_ones = np.ones((1, 1, query_heads // cache_heads, 1, 1), np.float32)
        repeated = ops.multiply(with_group_axis, group_of_ones)
        merged = ops.reshape(repeated, np.array([0, query_heads, -1, head_size], np.int64), special_zero=True)
        attention.input(position).replace_source_output(merged.output(0))


def _remove_nan_filter(attention: Any) -> None:
    """Bypass the Select with which the converter replaces NaN. Every query sees its own key, so there is no NaN."""
    for reader in attention.output(0).get_target_inputs():
        if reader.get_node().get_type_name() == "Select":
            reader.get_node().output(0).replace(attention.output(0))


def _use_additive_mask(attention: Any, additive_masks: dict[Any, Any]) -> None:
    """Replace the boolean mask by one of 0 and -inf, which runs several times as fast.

    `additive_masks` holds those that were already made, by their boolean mask, so that layers share them.
    """
    boolean_mask = attention.input_value(_MASK)
    if boolean_mask.get_element_type() != engine.module().Type.boolean:
        return
    if boolean_mask not in additive_masks:
        additive_masks[boolean_mask] = engine.module().opset13.select(boolean_mask, np.float32(0), np.float32(-np.inf))
    attention.input(_MASK).replace_source_output(additive_masks[boolean_mask].output(0))
