"""Finding the part of a transformer that can stay rotated from layer to layer.

An RMS norm without a weight gives the same result before and after a rotation, and so does a sum. So if the projections
that write to the residual stream rotate their outputs, those that read it through a norm get rotated inputs for free.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from ultra_infer.graph.cutting import reads
from ultra_infer.graph.rotation import can_rotate
from ultra_infer.ir.tensor import Array

_MOST_UNEVEN_NORM = 3
"""The largest ratio of a norm's RMS weight to its median weight at which the weight moves into the projections.

Folded into the projections, a few large weights would magnify the rounding error of every feature.
"""


@dataclass(frozen=True)
class ResidualStream:
    """The nodes that can work on rotated vectors."""

    widths: Mapping[str, int]
    """The width of each output of a sum, a factor or a projection that can be given rotated."""
    norm_weights: Mapping[str, Array]
    """By its output, the weight of each norm that can leave that weight to the projections after it."""


def find_residual_stream(
    graph: onnx.GraphProto, projection_widths: Mapping[str, int], vectors: Mapping[str, Array]
) -> ResidualStream:
    """Return the stream of a graph.

    `projection_widths` has the width of each projection's output, and `vectors` the stored scalars and vectors.
    """
    producers = {name: node for node in graph.node for name in node.output}
    norms = [node for node in graph.node if _is_rms_norm(node, vectors)]
    normalised_widths = {norm.input[0]: len(vectors[norm.input[1]]) for norm in norms}

    def branch_to(name: str, width: int) -> list[str]:
        """Return the tensors from `name` back to a projection, if only biases and factors lie between them."""
        if name in projection_widths:
            return [name] if projection_widths[name] == width else []
        node = producers.get(name)
        if node is None or not (_adds_bias(node, vectors, width) or is_scaling(node, vectors)):
            return []
        rest = branch_to(node.input[0], width)
        return [name, *rest] if rest else []

    widths: dict[str, int] = {}
    residuals: set[str] = set()
    for node in graph.node:
        if node.op_type != "Add":
            continue
        for residual, update in (node.input, reversed(node.input)):
            width = normalised_widths.get(residual)
            branch = branch_to(update, width) if width else []
            if width and branch:
                widths |= dict.fromkeys([*node.output, *branch], width)
                residuals.add(residual)

    read_only_by_projections = _read_only_by(graph, projection_widths)
    norm_weights = {
        norm.output[0]: vectors[norm.input[1]]
        for norm in norms
        if norm.input[0] in residuals
        and norm.output[0] in read_only_by_projections
        and _is_even_enough_to_fold(vectors[norm.input[1]])
    }
    return ResidualStream(widths if norm_weights else {}, norm_weights)


def is_scaling(node: onnx.NodeProto, vectors: Mapping[str, Array]) -> bool:
    """Return whether a node multiplies its first input by one stored number."""
    return node.op_type == "Mul" and node.input[1] in vectors and vectors[node.input[1]].shape == ()


def _adds_bias(node: onnx.NodeProto, vectors: Mapping[str, Array], width: int) -> bool:
    return node.op_type == "Add" and node.input[1] in vectors and vectors[node.input[1]].shape == (width,)


def _is_rms_norm(node: onnx.NodeProto, vectors: Mapping[str, Array]) -> bool:
    """Return whether a node is an RMS norm of the last axis, with a stored weight of a width that can be rotated."""
    if node.op_type != "RMSNormalization" or node.input[1] not in vectors:
        return False
    weight = vectors[node.input[1]]
    is_of_last_axis = all(attribute.i == -1 for attribute in node.attribute if attribute.name == "axis")
    return is_of_last_axis and weight.ndim == 1 and can_rotate(len(weight))


def _read_only_by(graph: onnx.GraphProto, outputs: Collection[str]) -> set[str]:
    """Return the tensors that only the nodes with these outputs read."""
    readers = defaultdict(list)
    for node in graph.node:
        for name in reads(node):
            readers[name].append(node.output[0])
    names = {name for name, its_readers in readers.items() if all(reader in outputs for reader in its_readers)}
    return names - {value.name for value in graph.output}


def _is_even_enough_to_fold(weight: Array) -> bool:
    return bool(np.sqrt(np.mean(np.square(weight))) <= _MOST_UNEVEN_NORM * np.median(np.abs(weight)))
