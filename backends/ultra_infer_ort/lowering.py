"""This module rewrites patterns of standard operators as the fused operators of ONNX Runtime."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import onnx

import ultra_infer as ui
from ultra_infer.graph import (
    Node,
    Replacement,
    convert_floats,
    lower_opset,
    pruned,
    quantised_projection,
    replace_nodes,
    row_projection,
)
from ultra_infer_ort import engine

NewNodes: TypeAlias = list[onnx.NodeProto] | None
"""The nodes to put in a node's place, or None to leave it as it is."""

# What MatMulNBits supports, and two values of its `accuracy_level`.
_BLOCK_SIZES = (16, 32, 64, 128, 256)
_BLOCK_FOR_ROWS = 64
_MIDDLE_OF_4_BITS = 8
_KEEP_ACTIVATIONS = 0
_ROUND_ACTIVATIONS_TO_INT8 = 4

_FUSED_INTO_ATTENTION = ("Attention", "RotaryEmbedding")


def lower_graph(graph: ui.Graph, precision: str | None, fuse: bool = True) -> ui.Graph:
    """Return the graph in this precision, in versions that the engine reads. `fuse` fuses quantised projections."""
    if precision in ("fp32", "fp16"):
        # Casts inside a decoder's attention would hide its pattern. It gets its type when it is fused.
        is_fused_later = fuse and precision == "fp16" and ui.StateSpec.from_metadata(graph.metadata) is not None
        graph = convert_floats(graph, precision, keep=_FUSED_INTO_ATTENTION if is_fused_later else ())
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
        tensor = viewed_as_bytes(initialisers[name], shape)
        byte_tensors[tensor.name] = tensor
        return tensor.name

    def is_raw(name: str) -> bool:
        """Return whether a weight's bytes can be reinterpreted."""
        return name in initialisers and not initialisers[name].int32_data

    def write_product(new: Replacement, operands: list[str | None], shape: Sequence[int], bits: int, block: int) -> str:
        rows, columns = shape
        sizes = {"K": columns, "N": rows, "bits": bits, "block_size": block}
        return new.op("MatMulNBits", *operands, domain=engine.OWN_DOMAIN, accuracy_level=accuracy_level, **sizes)

    def fuse_blocks(node: Node) -> NewNodes:
        projection = quantised_projection(node)
        if projection is None or projection.block not in _BLOCK_SIZES:
            return None
        if not is_raw(projection.weight) or not is_raw(projection.zero):
            return None
        rows, columns = projection.shape
        blocks_per_row = columns // projection.block
        zero_point_bits_per_row = blocks_per_row * projection.bits
        # Without zero points, the engine takes the middle level, and is faster.
        is_centred = projection.centred or (
            projection.bits == 4 and bool(np.all(graph.array(initialisers[projection.zero]) == _MIDDLE_OF_4_BITS))
        )
        if not is_centred and zero_point_bits_per_row % 8:  # It starts each row of zero points on a whole byte.
            return None

        bytes_per_block = projection.block * projection.bits // 8
        weight = add_as_bytes(projection.weight, [rows, blocks_per_row, bytes_per_block])
        operands = [node.input(0), weight, projection.scale]
        if not is_centred:
            operands.append(add_as_bytes(projection.zero, [rows, zero_point_bits_per_row // 8]))
        new = Replacement(node)
        return new.giving(write_product(new, operands, projection.shape, projection.bits, projection.block))

    def fuse_rows(node: Node) -> NewNodes:
        """Give each block of a row that row's scale."""
        projection = row_projection(node)
        if projection is None or not is_raw(projection.weight):
            return None
        rows, columns = projection.shape
        block = math.gcd(columns, _BLOCK_FOR_ROWS)
        if block not in _BLOCK_SIZES:
            return None
        new = Replacement(node)
        scales = new.op("Expand", new.op("Reshape", projection.scale, [rows, 1]), [rows, columns // block])
        blocks = [rows, columns // block, block]
        if projection.is_transposed:
            weight = new.op("Reshape", new.op("Transpose", projection.weight, perm=[1, 0]), blocks)
        else:
            weight = add_as_bytes(projection.weight, blocks)
        return new.giving(write_product(new, [node.input(0), weight, scales], projection.shape, 8, block))

    fused_graph = replace_nodes(graph, lambda node: fuse_blocks(node) or fuse_rows(node))
    if fused_graph is graph:
        return graph
    fused_graph.model.graph.initializer.extend(byte_tensors.values())
    return finish_fusion(fused_graph)


def viewed_as_bytes(tensor: onnx.TensorProto, shape: Sequence[int]) -> onnx.TensorProto:
    """Return a uint8 tensor of this shape over the same data."""
    view = onnx.TensorProto()
    view.CopyFrom(tensor)
    view.name = f"{tensor.name}/bytes"
    view.data_type = onnx.TensorProto.UINT8
    view.dims[:] = shape
    return view


def finish_fusion(graph: ui.Graph) -> ui.Graph:
    """Drop the nodes and weights that fusion left unused, and import the domain of the fused operators."""
    graph = pruned(graph)
    if not any(opset.domain == engine.OWN_DOMAIN for opset in graph.model.opset_import):
        graph.model.opset_import.add(domain=engine.OWN_DOMAIN, version=1)
    return graph
