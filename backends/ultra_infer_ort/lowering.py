"""This module rewrites patterns of standard operators as the fused operators of ONNX Runtime."""

import logging
from collections.abc import Sequence
from typing import TypeAlias

import onnx

import ultra_infer as ui
from ultra_infer.graph import (
    Node,
    Replacement,
    cached_attention,
    convert_floats,
    lower_opset,
    pruned,
    quantised_projection,
    replace_nodes,
)
from ultra_infer_ort import engine

logger = logging.getLogger("ultra_infer.backends.ort")

NewNodes: TypeAlias = list[onnx.NodeProto] | None
"""The nodes to put in a node's place, or None to leave it as it is."""

_MICROSOFT_DOMAIN = "com.microsoft"

# What MatMulNBits supports, and two values of its `accuracy_level`.
_BLOCK_SIZES = (16, 32, 64, 128, 256)
_KEEP_ACTIVATIONS = 0
_ROUND_ACTIVATIONS_TO_INT8 = 4

# What GroupQueryAttention supports, and its `local_window_size` for attention over the whole past.
_HEAD_SIZE_MULTIPLE = 16
_NO_WINDOW = -1

# The positions of inputs of the standard Attention and RotaryEmbedding operators.
_VALUE, _PAST_KEY, _PAST_VALUE = 2, 4, 5
_COSINES, _SINES = 1, 2


def lower_graph(graph: ui.Graph, precision: str | None, fuse: bool = True) -> ui.Graph:
    """Return the graph in this precision, in versions that the engine reads. `fuse` fuses quantised projections."""
    if precision in ("fp32", "fp16"):
        graph = convert_floats(graph, precision)
    if fuse:
        graph = _fuse_projections(graph, round_activations=precision in ("int8", "int4"))
    graph = lower_opset(graph, engine.newest_opset())
    ir_version = engine.newest_ir_version()
    if graph.model.ir_version > ir_version:
        # A newer IR version only adds types, and the engine checks those itself.
        graph = graph.with_model(graph.copy_model())
        graph.model.ir_version = ir_version
    return graph


def _fuse_projections(graph: ui.Graph, round_activations: bool) -> ui.Graph:
    """Turn each MatMul by dequantised weights into MatMulNBits, which needs no copy of the weights in floats."""
    if not any(node.op_type == "DequantizeLinear" for node in graph.model.graph.node):
        return graph
    initialisers = {tensor.name: tensor for tensor in graph.model.graph.initializer}
    accuracy_level = _ROUND_ACTIVATIONS_TO_INT8 if round_activations else _KEEP_ACTIVATIONS
    byte_tensors: dict[str, onnx.TensorProto] = {}

    def add_as_bytes(name: str, shape: Sequence[int]) -> str:
        tensor = _viewed_as_bytes(initialisers[name], shape)
        byte_tensors[tensor.name] = tensor
        return tensor.name

    def fuse(node: Node) -> NewNodes:
        projection = quantised_projection(node)
        if projection is None or projection.block not in _BLOCK_SIZES:
            return None
        for name in (projection.weight, projection.zero):
            if name not in initialisers or initialisers[name].int32_data:  # Only raw bytes can be reinterpreted.
                return None
        rows, columns = projection.shape
        blocks_per_row = columns // projection.block
        zero_point_bits_per_row = blocks_per_row * projection.bits
        if zero_point_bits_per_row % 8:  # The engine starts each row of zero points on a whole byte.
            return None

        bytes_per_block = projection.block * projection.bits // 8
        weight = add_as_bytes(projection.weight, [rows, blocks_per_row, bytes_per_block])
        operands = [node.input(0), weight, projection.scale]
        if not projection.centred:
            operands.append(add_as_bytes(projection.zero, [rows, zero_point_bits_per_row // 8]))
        new = Replacement(node)
        product = new.op(
            "MatMulNBits",
            *operands,
            domain=_MICROSOFT_DOMAIN,
            accuracy_level=accuracy_level,
            K=columns,
            N=rows,
            bits=projection.bits,
            block_size=projection.block,
        )
        return new.giving(product)

    fused_graph = replace_nodes(graph, fuse)
    if fused_graph is graph:
        return graph
    fused_graph.model.graph.initializer.extend(byte_tensors.values())
    return _finish_fusion(fused_graph)


def _viewed_as_bytes(tensor: onnx.TensorProto, shape: Sequence[int]) -> onnx.TensorProto:
    """Return a uint8 tensor of this shape over the same data."""
    view = onnx.TensorProto()
    view.CopyFrom(tensor)
    view.name = f"{tensor.name}/bytes"
    view.data_type = onnx.TensorProto.UINT8
    view.dims[:] = shape
    return view


def fuse_attention(graph: ui.Graph, spec: ui.StateSpec) -> ui.Graph | None:
    """Return the decoder with GroupQueryAttention in every layer, or else log what prevents that and return None.

    That operator lets a layer's past and present share one buffer: it writes the new keys and values in place, at
    each row's length.
    """
    head_sizes = {info.name: info.shape[-1] if info.shape else 0 for info in graph.inputs}
    sequence_lengths: list[str] = []
    fused_layers: list[Node] = []
    obstacles: list[str] = []

    def fuse(node: Node) -> NewNodes:
        if node.op_type != "Attention":
            return None
        attention = cached_attention(node, spec)
        if attention is None:
            obstacles.append(f"the node {node} is not causal rotary attention with the default scale and no soft cap")
            return None
        head_size = head_sizes[str(node.input(_PAST_KEY))]
        if head_size % _HEAD_SIZE_MULTIPLE or node.dtype(_PAST_KEY) != "float32":
            obstacles.append(f"the node {node} is not in float32 with a head size that {_HEAD_SIZE_MULTIPLE} divides")
            return None

        new = Replacement(node)
        if not sequence_lengths:  # The first layer computes them for all.
            sequence_lengths.extend(_write_sequence_lengths(new, attention.positions))
        outputs = new.op_n(
            3,  # The result, the present keys and the present values.
            "GroupQueryAttention",
            *_query_key_value(node, attention.query, attention.key),
            node.input(_PAST_KEY),
            node.input(_PAST_VALUE),
            *sequence_lengths,
            attention.query.input(_COSINES),
            attention.query.input(_SINES),
            domain=_MICROSOFT_DOMAIN,
            do_rotary=1,
            local_window_size=attention.window or _NO_WINDOW,
            num_heads=node.attribute("q_num_heads"),
            kv_num_heads=node.attribute("kv_num_heads"),
        )
        fused_layers.append(node)
        return new.giving(*outputs)

    fused_graph = replace_nodes(graph, fuse)
    if 2 * len(fused_layers) != len(spec.tensors):  # A layer has two state tensors: its keys and its values.
        if obstacles or fused_layers:  # A model whose state is no KV cache has nothing to lose.
            reason = obstacles[0] if obstacles else "it has other state beside its KV cache"
            logger.warning("ort does not fuse this decoder's attention, so each step copies the KV cache: %s", reason)
        return None
    return _finish_fusion(_fuse_residual_norms(fused_graph))


def _write_sequence_lengths(new: Replacement, positions: str) -> list[str]:
    """Write the two lengths that GroupQueryAttention takes: each row's last position, and the longest row's length."""
    last_positions = new.cast(new.op("Gather", positions, -1, axis=1), "int32")
    highest_position = new.op("ReduceMax", last_positions, keepdims=0)
    longest_length = new.op("Add", highest_position, new.cast(1, "int32"))
    return [last_positions, longest_length]


def _query_key_value(attention: Node, query_rotation: Node, key_rotation: Node) -> list[str | None]:
    """Return the query, key and value from before the rotary embedding, which the fused operator applies itself.

    If one Split makes all three, its input is returned in the query's place: the operator also takes them packed.
    """
    separate = [query_rotation.input(0), key_rotation.input(0), attention.input(_VALUE)]
    split = attention.producer(_VALUE)
    if split and split.op_type == "Split" and list(split.proto.output) == separate:
        return [split.input(0), None, None]
    return separate


def _fuse_residual_norms(graph: ui.Graph) -> ui.Graph:
    """Turn each residual Add, with the RMSNormalization that follows it, into one node."""
    absorbed_norms: set[Node] = set()

    def fuse(node: Node) -> NewNodes:
        if node in absorbed_norms:
            return []
        norm = _norm_after_residual_add(node)
        if norm is None:
            return None
        absorbed_norms.add(norm)
        fused = onnx.helper.make_node(
            "SkipSimplifiedLayerNormalization",
            inputs=[*node.proto.input, norm.proto.input[1]],
            outputs=[norm.stem, "", "", node.stem],  # The mean and the variance in between are not needed.
            name=norm.name,
            domain=_MICROSOFT_DOMAIN,
            epsilon=norm.attribute("epsilon"),
        )
        return [fused]

    return replace_nodes(graph, fuse)


def _norm_after_residual_add(node: Node) -> Node | None:
    """Return the RMSNormalization that can be fused with this node, if there is one."""
    if node.op_type != "Add":
        return None
    norms = [reader for reader, position in node.consumers() if reader.op_type == "RMSNormalization" and position == 0]
    if not norms:
        return None
    norm = norms[0]
    adds_a_bias = bool(node.stored_type(1))
    has_stored_scale = norm.stored_type(1) is not None
    if adds_a_bias or not has_stored_scale or norm.attribute("axis", -1) != -1:
        return None
    return norm


def _finish_fusion(graph: ui.Graph) -> ui.Graph:
    """Drop the nodes and weights that fusion left unused, and import the domain of the fused operators."""
    graph = pruned(graph)
    if not any(opset.domain == _MICROSOFT_DOMAIN for opset in graph.model.opset_import):
        graph.model.opset_import.add(domain=_MICROSOFT_DOMAIN, version=1)
    return graph
