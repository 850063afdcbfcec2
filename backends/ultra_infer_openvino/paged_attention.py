"""This module rewrites a decoder for OpenVINO's PagedAttention, whose KV cache is in pages that the caller owns.

That kernel skips the keys that a query cannot see, and sequences join and leave a step without a copy. The rewrite has
two stages: `find_paged_decoder` marks each attention in the ONNX graph, and `make_paged` replaces the marks.
"""

import importlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import ultra_infer as ui
from ultra_infer.graph import Node, Replacement, cached_attention, pruned, replace_nodes
from ultra_infer_openvino import engine
from ultra_infer_openvino.lowering import new_cache_variable

PAST_LENGTHS = "paged/past_lengths"
TOKEN_STARTS = "paged/token_starts"
PAGES = "paged/pages"
PAGE_STARTS = "paged/page_starts"
LONGEST_LENGTH = "paged/longest_length"
TABLE_INPUTS = (PAST_LENGTHS, TOKEN_STARTS, PAGES, PAGE_STARTS, LONGEST_LENGTH)
"""The inputs that say where a step's sequences are. They follow the graph's own, and the KV cache follows them."""

# The positions of PagedAttention's inputs. Those after these differ by the engine's version.
_QUERY, _KEY, _VALUE, _KEY_CACHE, _VALUE_CACHE = range(5)
_TABLE_POSITIONS = dict(zip(TABLE_INPUTS, (5, 6, 7, 8, 12), strict=True))
_SCALE, _WINDOW = 9, 10

_PAST_KEY, _PAST_VALUE = 4, 5
"""The inputs of ONNX's Attention that have the KV cache, [batch, heads, past, head size]."""
_HEAD_SIZE_MULTIPLE = 16
_NO_WINDOW = 0
_INPUTS_OF_THE_EXAMPLE = ("input_ids", "attention_mask", "position_ids")


@dataclass(frozen=True)
class _PagedLayer:
    """An attention that a mark stands for."""

    operands: str
    """The tensor in which the mark joins the query, the key and the value."""
    result: str
    heads: int
    key_heads: int
    head_size: int
    scale: float
    window: int


@dataclass(frozen=True)
class PagedDecoder:
    """A decoder without its KV cache, in which marks stand for the attentions."""

    graph: ui.Graph
    spec: ui.StateSpec
    layers: tuple[_PagedLayer, ...]

    @property
    def cache_names(self) -> list[str]:
        """The names of the paged model's last inputs, which are the keys and the values of each layer."""
        return [f"paged/{part}.{index}" for index in range(len(self.layers)) for part in ("keys", "values")]


def find_paged_decoder(graph: ui.Graph) -> PagedDecoder | None:
    """Return the graph as a `PagedDecoder`, or None unless all of its state is in attention that the kernel has."""
    spec = ui.StateSpec.from_metadata(graph.metadata)
    if spec is None or spec.constants or spec.mask or spec.positions:
        return None
    shapes = {info.name: info.shape for info in graph.inputs}
    if not all(shape and shape[0] == -1 for shape in shapes.values()):
        return None
    layers: list[_PagedLayer] = []

    def mark(node: Node) -> list[onnx.NodeProto] | None:
        attention = cached_attention(node, spec, variants=True)
        if attention is None or node.dtype(_PAST_KEY) != "float32":
            return None
        key_shape, value_shape = (shapes[str(node.input(position))] for position in (_PAST_KEY, _PAST_VALUE))
        _, key_heads, _, head_size = key_shape or ()
        if head_size <= 0 or head_size % _HEAD_SIZE_MULTIPLE or value_shape != key_shape:
            return None
        new = Replacement(node)
        operands = new.op("Concat", *node.proto.input[:3], axis=2)
        scale = 1 / math.sqrt(head_size) if attention.scale is None else attention.scale
        heads = node.attribute("q_num_heads")
        window = attention.window or _NO_WINDOW
        layers.append(_PagedLayer(operands, node.stem, heads, key_heads, head_size, scale, window))
        return new.giving(new.op("Slice", operands, [0], [heads * head_size], [2]))

    marked = replace_nodes(graph, mark)
    if not layers or 2 * len(layers) != len(spec.tensors):  # A layer has two state tensors: its keys and its values.
        return None
    _remove(marked.model.graph.output, {tensor.output for tensor in spec.tensors})
    marked = pruned(marked)
    past_names = {tensor.input for tensor in spec.tensors}
    if any(name in past_names for node in marked.nodes() for name in node.input):
        return None
    _remove(marked.model.graph.input, past_names)
    without_cache = marked.with_model(marked.model)  # A new Graph has nothing cached from before the removal.
    return PagedDecoder(without_cache, spec, tuple(layers))


def _remove(values: Any, names: set[str]) -> None:
    for index in reversed(range(len(values))):
        if values[index].name in names:
            del values[index]


def make_paged(model: Any, decoder: PagedDecoder) -> Any:
    """Return the OpenVINO model of the decoder's graph, with PagedAttention in the place of each mark."""
    ov = engine.module()
    ops = ov.opset13
    tensors = {name: output for node in model.get_ops() for output in node.outputs() for name in output.get_names()}
    tables = {name: _parameter(name, [] if name == LONGEST_LENGTH else [-1], ov.Type.i32) for name in TABLE_INPUTS}

    caches = []
    for layer in decoder.layers:
        query, key, value = tensors[layer.operands].get_node().input_values()
        inputs = {
            _QUERY: _as_list_of_tokens(query, layer.heads * layer.head_size),
            _KEY: _as_list_of_tokens(key, layer.key_heads * layer.head_size),
            _VALUE: _as_list_of_tokens(value, layer.key_heads * layer.head_size),
            _SCALE: ops.constant(np.float32(layer.scale)),
            _WINDOW: ops.constant(np.int32(layer.window)),
            **{position: tables[name] for name, position in _TABLE_POSITIONS.items()},
        }
        attention = _new_paged_attention(layer.key_heads, layer.head_size)
        for position, source in inputs.items():
            attention.input(position).replace_source_output(source.output(0))
        attention.validate_and_infer_types()
        caches += [attention.input_value(position).get_node() for position in (_KEY_CACHE, _VALUE_CACHE)]

        result = ops.reshape(attention.output(0), ops.shape_of(query), special_zero=False)
        tensors[layer.result].replace(result.output(0))

    for cache, name in zip(caches, decoder.cache_names, strict=True):
        _name(cache, name)
    return ov.Model(model.get_results(), [*model.get_parameters(), *tables.values(), *caches])


def _as_list_of_tokens(x: Any, width: int) -> Any:
    return engine.module().opset13.reshape(x, np.array([-1, width]), special_zero=False)


def _parameter(name: str, shape: list[int], element_type: Any) -> Any:
    ov = engine.module()
    return _name(ov.op.Parameter(element_type, ov.PartialShape(shape)), name)


def _name(node: Any, name: str) -> Any:
    node.set_friendly_name(name)
    node.output(0).set_names({name})
    return node


def _new_paged_attention(heads: int, head_size: int) -> Any:
    """Return a PagedAttention node with inputs for its cache, and with this version's defaults for newer inputs.

    The engine makes it from the smallest model that it takes for a stateful decoder.
    """
    ov = engine.module()
    ops = ov.opset13
    tokens, mask, positions = (_parameter(name, [-1, -1], ov.Type.i64) for name in _INPUTS_OF_THE_EXAMPLE)
    beam_index = _parameter("beam_idx", [-1], ov.Type.i32)
    table = np.ones((2, heads, head_size), np.float32)
    heads_first = np.array([0, 2, 1, 3])

    def project() -> Any:
        return ops.transpose(ops.gather(table, ops.add(tokens, positions), np.int64(0)), heads_first)

    def extend_cache(name: str) -> tuple[Any, Any]:
        variable, past = new_cache_variable(name, ov.PartialShape([-1, heads, -1, head_size]), ov.Type.f32, beam_index)
        present = ops.concat([past, project()], axis=2)
        return present, ops.assign(present, variable)

    keys, keep_keys = extend_cache("past_key_values.0.keypresent.0.key")
    values, keep_values = extend_cache("past_key_values.0.valuepresent.0.value")
    attention = ops.scaled_dot_product_attention(project(), keys, values, ops.convert(mask, ov.Type.f32))
    model = ov.Model([ops.result(attention)], [keep_keys, keep_values], [tokens, mask, positions, beam_index])
    importlib.import_module("openvino._offline_transformations").paged_attention_transformation(model)
    (node,) = (node for node in model.get_ops() if node.get_type_name() == "PagedAttentionExtension")
    return node
