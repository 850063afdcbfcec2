"""This module rewrites a decoder for the states that hold its KV cache in place, on the CPU and on a GPU alike.

Each layer's attention becomes GroupQueryAttention. That operator lets a layer's past and present share one buffer: it
writes the new keys and values there, at each row's length. What the decoder would compute from its integer inputs is
computed by the state instead, so that no node of a step needs the host.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement, cached_attention, replace_nodes
from ultra_infer.graph.attention import CachedAttention
from ultra_infer_ort import engine
from ultra_infer_ort.lowering import NewNodes, finish_fusion

logger = logging.getLogger("ultra_infer.backends.ort")

# The inputs that the fused graph gains, all of them int32.
_LAST_POSITIONS = "ort/last_positions"
_LONGEST_LENGTH = "ort/longest_length"
_WANTED_TOKENS = "ort/wanted_tokens"
_POSITIONS = "ort/positions"
_NEW_INPUT_SHAPES: dict[str, list[int | str]] = {
    _LAST_POSITIONS: ["batch"],
    _LONGEST_LENGTH: [1],
    _WANTED_TOKENS: ["wanted"],
    _POSITIONS: ["batch", "new"],
}

_FIRST_LOGIT = "first_logit"
"""The decoder's input that says from which new token on logits are wanted."""
_NO_END = 2**31 - 1

# What GroupQueryAttention supports, and its `local_window_size` for attention over the whole past.
_HEAD_SIZE_MULTIPLE = 16
_NO_WINDOW = -1
_NEGLIGIBLE_SINK = -6e4
"""A score that float16 can hold, and that adds nothing to a softmax."""

# The positions of inputs of the standard Attention and RotaryEmbedding operators.
_QUERY, _KEY, _VALUE, _PAST_KEY, _PAST_VALUE = 0, 1, 2, 4, 5
_COSINES, _SINES = 1, 2

_MIN_CAPACITY = 256


def next_power_of_two(number: int) -> int:
    """Return the smallest power of two that is at least `number`."""
    return 1 << (number - 1).bit_length()


def capacity_for(positions: int) -> int:
    """Return how many positions to make room for in a KV cache that needs these, so that it seldom has to grow."""
    return max(_MIN_CAPACITY, next_power_of_two(positions))


class FusedDecoder:
    """What a state needs to know about a graph that `fuse_decoder` has returned."""

    def __init__(self, graph: ui.Graph, spec: ui.StateSpec) -> None:
        inputs = {info.name: info for info in graph.inputs}
        present_names = {tensor.output for tensor in spec.tensors}
        self.spec = spec
        self.past_shapes = [inputs[tensor.input].shape or () for tensor in spec.tensors]
        """The shape of each tensor of the KV cache: [batch, heads, past, head size]."""
        self.cache_dtype = inputs[spec.tensors[0].input].dtype
        self.result_dtypes = {info.name: info.dtype for info in graph.outputs if info.name not in present_names}
        self.result_names = list(self.result_dtypes)
        """The outputs that are not part of the KV cache."""
        self.has_dynamic_batch = all(
            (info.shape or ())[:1] == (-1,) for info in inputs.values() if info.name != _LONGEST_LENGTH
        )
        windows = (attribute for node in graph.nodes() for attribute in node.attribute)
        self.has_window = any(found.name == "local_window_size" and found.i != _NO_WINDOW for found in windows)
        self._input_names = set(inputs)

    def feed(self, inputs: Mapping[str, NDArray[Any]], lengths: Sequence[int]) -> dict[str, NDArray[Any]]:
        """Return the graph's inputs apart from the KV cache, for a step on rows that have these lengths so far."""
        token_count = inputs[self.spec.tokens].shape[1]
        feed = {
            **inputs,
            str(self.spec.lengths): np.array(lengths, np.int64),
            _LAST_POSITIONS: np.array([length + token_count - 1 for length in lengths], np.int32),
            _LONGEST_LENGTH: np.array([max(lengths) + token_count], np.int32),
        }
        if _WANTED_TOKENS in self._input_names:
            feed[_WANTED_TOKENS] = np.arange(token_count, dtype=np.int32)[int(inputs[_FIRST_LOGIT][0]) :]
        if _POSITIONS in self._input_names:
            feed[_POSITIONS] = np.add.outer(lengths, np.arange(token_count)).astype(np.int32)
        return {name: value for name, value in feed.items() if name in self._input_names}


def fuse_decoder(graph: ui.Graph, spec: ui.StateSpec, dtype: str, *, plain_kernels: bool = False) -> ui.Graph | None:
    """Return the decoder with its attention and its KV cache in `dtype`, or log what prevents that and return None.

    With `plain_kernels`, the engine keeps away from its flash attention kernels.
    """
    head_sizes = {info.name: info.shape[-1] if info.shape else 0 for info in graph.inputs}
    fused_layers: list[Node] = []
    position_names: set[str] = set()
    biased_key_positions: set[str] = set()
    obstacles: list[str] = []

    def fuse(node: Node) -> NewNodes:
        if node.op_type != "Attention":
            return None
        attention = cached_attention(node, spec, variants=True, biased=True)
        if attention is None:
            obstacles.append(f"the node {node} has a soft cap, or is not causal attention over the KV cache")
            return None
        head_size = head_sizes[str(node.input(_PAST_KEY))]
        if head_size % _HEAD_SIZE_MULTIPLE or node.dtype(_PAST_KEY) != "float32":
            obstacles.append(f"the node {node} is not in float32 with a head size that {_HEAD_SIZE_MULTIPLE} divides")
            return None
        if (attention.rotated_size or 0) % _HEAD_SIZE_MULTIPLE:
            obstacles.append(f"the node {node} rotates a part of each head that {_HEAD_SIZE_MULTIPLE} does not divide")
            return None
        fused_layers.append(node)
        position_names.add(attention.positions)
        if attention.bias:
            biased_key_positions.add(attention.key_positions)
        return _write_attention(node, attention, dtype, plain_kernels)

    fused_graph = replace_nodes(graph, fuse)
    if 2 * len(fused_layers) != len(spec.tensors):  # A layer has two state tensors: its keys and its values.
        if obstacles or fused_layers:  # A model whose state is no KV cache has nothing to lose.
            log_unfused(obstacles[0] if obstacles else "it has other state beside its KV cache")
        return None

    _set_cache_type(fused_graph.model.graph, spec, dtype)
    for name, shape in _NEW_INPUT_SHAPES.items():
        fused_graph.model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT32, shape))
    fused_graph = replace_nodes(fused_graph, _gather_wanted_tokens)
    fused_graph = replace_nodes(fused_graph, lambda node: _gather_at_given_positions(node, position_names))
    fused_graph = replace_nodes(fused_graph, lambda node: _count_key_positions(node, biased_key_positions))
    fused_graph = finish_fusion(_fuse_residual_norms(replace_nodes(fused_graph, _skip_round_trip)))
    _drop_unread_inputs(fused_graph, keep=spec.tokens)
    return fused_graph


def log_unfused(reason: str) -> None:
    """Warn that a decoder runs with the default state, which is much slower."""
    logger.warning("ort does not fuse this decoder's attention, so each step copies the KV cache: %s", reason)


def _write_attention(node: Node, attention: CachedAttention, dtype: str, plain_kernels: bool) -> list[onnx.NodeProto]:
    """Return GroupQueryAttention in the place of an Attention node and the rotary embeddings before it."""
    new = Replacement(node)

    def converted(name: str | None) -> str | None:
        return name if name is None or dtype == "float32" else new.cast(name, dtype)

    heads = node.attribute("q_num_heads")
    rotation = attention.query
    # The operator rotates as many features of each head as the tables have angles for.
    tables = [rotation.input(_COSINES), rotation.input(_SINES)] if rotation else [None, None]
    operands: list[Any] = [
        *map(converted, _query_key_value(node, attention)),
        node.input(_PAST_KEY),
        node.input(_PAST_VALUE),
        _LAST_POSITIONS,
        _LONGEST_LENGTH,
        *map(converted, tables),
    ]
    settings = {"num_heads": heads, "kv_num_heads": node.attribute("kv_num_heads"), "do_rotary": int(bool(rotation))}
    if attention.scale is not None:
        settings["scale"] = attention.scale
    if attention.bias or plain_kernels:
        no_positions = None
        operands += [no_positions, converted(attention.bias)]
    if plain_kernels:
        # Only the plain kernels have a smooth softmax. It adds one more score for each head, which is called the sink.
        operands.append(np.full(heads, _NEGLIGIBLE_SINK, dtype))
        settings["smooth_softmax"] = 1
    result, keys, values = new.op_n(
        3,
        "GroupQueryAttention",
        *operands,
        domain=engine.OWN_DOMAIN,
        local_window_size=attention.window or _NO_WINDOW,
        **settings,
    )
    return new.giving(result if dtype == "float32" else new.cast(result, "float32"), keys, values)


def _query_key_value(node: Node, attention: CachedAttention) -> list[str | None]:
    """Return the query, key and value from before the rotary embedding, which the fused operator applies itself.

    If one Split makes all three, its input is returned in the query's place: the operator also takes them packed.
    """
    if attention.query and attention.key:
        operands = [(attention.query, 0), (attention.key, 0), (node, _VALUE)]
    else:
        operands = [(node, _QUERY), (node, _KEY), (node, _VALUE)]
    sources = [_before_cast(reader, position) for reader, position in operands]
    value_reader, value_position = sources[-1]
    split = value_reader.producer(value_position)
    source_names = [reader.input(position) for reader, position in sources]
    if split and split.op_type == "Split" and list(split.proto.output) == source_names:
        return [split.input(0), None, None]
    return [reader.input(position) for reader, position in operands]


def _before_cast(reader: Node, position: int) -> tuple[Node, int]:
    """Return the Cast that makes a node's input, with the position of its own input; or else the node's input."""
    producer = reader.producer(position)
    return (producer, 0) if producer and producer.op_type == "Cast" else (reader, position)


def _skip_round_trip(node: Node) -> NewNodes:
    """Drop a Cast that brings a float16 tensor back from float32, where the fused attention meets its neighbours."""
    if node.op_type != "Cast" or node.attribute("to") != onnx.TensorProto.FLOAT16:
        return None
    widening, _ = _before_cast(node, 0)
    source = widening.producer(0)
    is_from_attention = source is not None and source.op_type == "GroupQueryAttention"
    if widening is node or not (is_from_attention or widening.dtype(0) == "float16"):
        return None
    new = Replacement(node)
    return new.giving(new.op("Identity", widening.input(0)))


def _set_cache_type(body: onnx.GraphProto, spec: ui.StateSpec, dtype: str) -> None:
    names = {name for tensor in spec.tensors for name in (tensor.input, tensor.output)}
    for value in (*body.input, *body.output, *body.value_info):
        if value.name in names:
            value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _gather_wanted_tokens(node: Node) -> NewNodes:
    """Turn the Slice that starts at `first_logit` into a Gather. A Slice reads its bounds on the host."""
    start = node.producer(1) if node.op_type == "Slice" and len(node.proto.input) == 4 else None
    if start is None or start.op_type != "Gather" or start.input(0) != _FIRST_LOGIT:
        return None
    constants = (start.constant(1), node.constant(2), node.constant(3))
    first_row, to_the_end, token_axis = [0], [_NO_END], [1]
    if [None if value is None else value.tolist() for value in constants] != [first_row, to_the_end, token_axis]:
        return None
    new = Replacement(node)
    return new.giving(new.op("Gather", node.input(0), _WANTED_TOKENS, axis=1))


def _gather_at_given_positions(node: Node, position_names: set[str]) -> NewNodes:
    """Make a look-up of learned position embeddings take the positions from the state. Counting them needs the host."""
    if node.op_type != "Gather" or node.input(1) not in position_names:
        return None
    new = Replacement(node)
    return new.giving(new.op("Gather", node.input(0), _POSITIONS, axis=node.attribute("axis", 0)))


def _count_key_positions(node: Node, key_position_names: set[str]) -> NewNodes:
    """Make a bias read the keys' positions as they are in this cache, where each key lies at its own position."""
    if node.stem not in key_position_names:
        return None
    new = Replacement(node)
    key_count = new.cast(new.op("Squeeze", _LONGEST_LENGTH), np.int64)
    return new.giving(new.op("Unsqueeze", new.op("Range", 0, key_count, 1), [0]))


def _drop_unread_inputs(graph: ui.Graph, keep: str) -> None:
    read = {keep, *(name for node in graph.nodes() for name in node.input)}
    inputs = graph.model.graph.input
    for index in reversed(range(len(inputs))):
        if inputs[index].name not in read:
            del inputs[index]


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
            domain=engine.OWN_DOMAIN,
            epsilon=norm.attribute("epsilon"),
        )
        scale_maker = norm.producer(1)
        if scale_maker is None:
            return [fused]
        absorbed_norms.add(scale_maker)  # It comes after the Add, and must move up with the norm.
        return [scale_maker.proto, fused]

    return replace_nodes(graph, fuse)


def _norm_after_residual_add(node: Node) -> Node | None:
    """Return the RMSNormalization that can be fused with this node, if there is one."""
    if node.op_type != "Add":
        return None
    norms = [reader for reader, position in node.consumers() if reader.op_type == "RMSNormalization" and position == 0]
    if not norms:
        return None
    norm = norms[0]
    adds_a_bias = _is_weight(node, 1)
    has_own_scale = _is_weight(norm, 1) and (norm.producer(1) is None or len(norm.readers(1)) == 1)
    if adds_a_bias or not has_own_scale or norm.attribute("axis", -1) != -1:
        return None
    return norm


def _is_weight(node: Node, position: int) -> bool:
    """Return whether a node's input is stored in the model, in this type or in another."""
    reader, position = _before_cast(node, position)
    return reader.stored_type(position) is not None
