"""Quantising a graph to int8, calibrated on the inputs that it really gets."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.contract import registry
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array, TensorInfo

_MAX_SAMPLES = 64
_MAX_SAMPLE_BYTES = 2**29
_FEWEST_LAYERS_OF_A_PART = 16
"""A backbone has at least this many, and so has a transformer."""
_LAYER_OPERATORS = ("Conv", "Gemm", "MatMul")


class SampleCollector:
    """Keeps a random selection of one graph's inputs, within a limit of count and of memory."""

    def __init__(self, role: str, inputs: Sequence[TensorInfo]) -> None:
        self._role = role
        self._inputs = inputs
        self._random = np.random.default_rng(0)
        self.samples: list[dict[str, Array]] = []

    def observe(self, role: str, inputs: Mapping[str, Any], outputs: object) -> None:
        """Take note of one run of a graph. This is the callback for `Task.observing`."""
        if role != self._role:
            return
        self.samples.append({info.name: np.array(inputs[info.name], info.dtype) for info in self._inputs})

        size = sum(array.nbytes for sample in self.samples for array in sample.values())
        is_too_large = size > _MAX_SAMPLE_BYTES and len(self.samples) > 1
        if is_too_large or len(self.samples) > _MAX_SAMPLES:
            del self.samples[self._random.integers(len(self.samples))]


def quantise(graph: Graph, samples: Sequence[Mapping[str, Array]], float_share: float, output: Path) -> None:
    """Have the first backend with a quantiser write the graph. A `float_share` of its first layers stays in floats."""
    if not samples:
        raise UnsupportedError("the inputs that calibrate never reach this graph")
    kept_in_floats = _tensors_kept_in_floats(graph, float_share)

    failures = []
    for name in registry.names():
        try:
            if registry.backend_class(name).quantise(graph, samples, kept_in_floats, output):
                return
        except Exception as error:  # A tool that fails costs only its candidates.
            failures.append(f"{name}: {error}")
    raise UnsupportedError("; ".join(failures) or "no backend has a quantiser")


def _tensors_kept_in_floats(graph: Graph, float_share: float) -> set[str]:
    """Rounding costs most in the first layers, and from the last layer on, where boxes and scores share a tensor.

    A transformer on top of a convolutional backbone, as in DETR, takes little of the time and would lose the most.
    """
    nodes = graph.model.graph.node
    layers = [index for index, node in enumerate(nodes) if node.op_type in _LAYER_OPERATORS]
    if len(layers) < 2:
        raise UnsupportedError("it has too few layers to gain from int8")
    backbone = list(itertools.takewhile(lambda index: nodes[index].op_type == "Conv", layers))
    later_operators = [nodes[index].op_type for index in layers[len(backbone) :]]
    if min(len(backbone), len(later_operators)) >= _FEWEST_LAYERS_OF_A_PART and "Conv" not in later_operators:
        layers = backbone
    first_quantised = layers[int(len(layers) * float_share)]
    return {node.output[0] for node in (*nodes[:first_quantised], *nodes[layers[-1] :])}
