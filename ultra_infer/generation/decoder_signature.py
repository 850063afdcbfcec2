"""What a decoder's graph takes and gives, whether it was built from a checkpoint or exported by Optimum."""

import math
from collections.abc import Sequence

import numpy as np

from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.contract.state import StateSpec, StateTensor
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import DYNAMIC, Array
from ultra_infer.nn import CONTEXT_KEY, FIRST_LOGIT, IMAGE_ROWS

LOGITS = "logits"
"""The output of [batch, positions, vocabulary]."""
CACHE_SWITCH = "use_cache_branch"
"""An input of the decoders that Optimum has merged from two graphs, one with a KV cache and one without."""
PREFILL_CHUNK = 256
"""The most tokens in a usual step. Attention's memory grows with it, and a stop is heard only between steps."""

_IMAGE_TOKEN = -1
"""The id that tells the graph to take a position's embedding from `IMAGE_ROWS`."""
_OPTIMUM_SEQUENCE_AXIS = 2
_MADE_UP_SCALE = 0.1
_USUAL_SOURCE = 32
_USUAL_PAST = 512
"""The length of the KV cache that an engine should tune its kernels for."""


class DecoderSignature:
    """The inputs and outputs of a decoder's graph, and how to fill in those inputs."""

    def __init__(self, graph: Graph) -> None:
        self.state_spec = StateSpec.from_metadata(graph.metadata) or _optimum_state_spec(graph)
        """Which tensors are the KV cache, and which inputs follow from its length."""
        self.vocabulary_size = _vocabulary_size(graph)
        self.context = int(graph.metadata[CONTEXT_KEY]) if CONTEXT_KEY in graph.metadata else None
        """The most positions that the graph takes, if it says."""
        self._inputs = {info.name: info for info in graph.inputs}
        self.tensor_names = {*self._inputs, *(info.name for info in graph.outputs)}

    def step_inputs(
        self, tokens: Sequence[int], past: int, first_logit: int, image_rows: Array | None = None
    ) -> dict[str, Array]:
        """Return the inputs that feed `tokens` after `past` cached ones, without those of the state and the sampler.

        Logits are wanted from the index `first_logit` on, though a graph without that input gives all of them. A
        negative token stands for a part of an image, whose embedding is at the same index in `image_rows`.
        """
        inputs = {self.state_spec.tokens: np.maximum(np.array([tokens], np.int64), _IMAGE_TOKEN)}
        if FIRST_LOGIT in self._inputs:
            inputs[FIRST_LOGIT] = np.array([first_logit], np.int64)
        if IMAGE_ROWS in self._inputs:
            if image_rows is None:
                shape = self._inputs[IMAGE_ROWS].shape or (0,)
                image_rows = np.zeros((len(tokens), shape[-1]), np.float32)
            inputs[IMAGE_ROWS] = image_rows[None]
        if CACHE_SWITCH in self._inputs:
            inputs[CACHE_SWITCH] = np.array([past > 0])
        return inputs

    def shape_ranges(self, sequences: int, new_tokens: int, context: int, source: int = 1) -> dict[str, ShapeRange]:
        """Return the range of each input whose shape is known to follow from these limits.

        A step has up to `sequences` rows of up to `new_tokens`, and a sequence has up to `context` tokens in all. The
        usual step is one token of one sequence. An encoder-decoder's source has up to `source` positions.
        """
        spec = self.state_spec
        usual_past = min(_USUAL_PAST, context - 1)
        rows = (1, 1, sequences)
        new = (1, 1, min(new_tokens, context))
        past = (0, usual_past, context - 1)
        total = (1, usual_past + 1, context)

        dynamic_axes: dict[str | None, dict[int, tuple[int, int, int]]] = {
            spec.tokens: {0: rows, 1: new},
            spec.positions: {0: rows, 1: new},
            spec.mask: {0: rows, 1: total},
            spec.lengths: {0: rows},
            FIRST_LOGIT: {0: rows},
            IMAGE_ROWS: {0: rows, 1: new},
            **{tensor.input: {0: rows, tensor.axis: past} for tensor in spec.tensors},
        }
        for name in spec.constants:
            later_axes = range(1, len(self._inputs[name].shape or ()))
            dynamic_axes[name] = {0: rows, **dict.fromkeys(later_axes, (1, min(_USUAL_SOURCE, source), source))}

        ranges = {}
        for name, info in self._inputs.items():
            if name not in dynamic_axes or info.shape is None:
                continue
            bounds = [
                dynamic_axes[name].get(axis) if size == DYNAMIC else (size, size, size)
                for axis, size in enumerate(info.shape)
            ]
            if all(bounds):
                ranges[name] = ShapeRange(*zip(*bounds, strict=True))
        return ranges

    def empty_state_inputs(self, token_count: int) -> dict[str, Array]:
        """Return the inputs that a state fills in at a first step, so that the graph can be run without a state."""
        spec = self.state_spec
        inputs: dict[str, Array] = {}
        if spec.positions:
            inputs[spec.positions] = np.arange(token_count)[None]
        if spec.mask:
            inputs[spec.mask] = np.ones((1, token_count))
        if spec.lengths:
            inputs[spec.lengths] = np.zeros(1)
        for tensor in spec.tensors:
            inputs[tensor.input] = np.zeros(self._empty_cache_shape(tensor))
        return {name: value.astype(self._inputs[name].dtype) for name, value in inputs.items()}

    def made_up_constants(self) -> dict[str, Array]:
        """Return small random values for the constants of one sequence, on which a backend can be tried."""
        random = np.random.default_rng(0)
        constants = {}
        for name in self.state_spec.constants:
            info = self._inputs[name]
            shape = [1, *(_USUAL_SOURCE if size == DYNAMIC else size for size in (info.shape or ())[1:])]
            constants[name] = (random.standard_normal(shape, np.float32) * _MADE_UP_SCALE).astype(info.dtype)
        return constants

    def bytes_per_position(self) -> int:
        """Return how much memory one token takes in the KV cache, in the graph's own types."""
        total = 0
        for tensor in self.state_spec.tensors:
            other_sizes = [size for size in self._empty_cache_shape(tensor) if size > 0]
            total += math.prod(other_sizes) * self._inputs[tensor.input].dtype.itemsize
        return total

    def _empty_cache_shape(self, tensor: StateTensor) -> list[int]:
        """Return a cache tensor's shape with no positions. Any other dynamic axis, which is -1, gets the size 1."""
        shape = self._inputs[tensor.input].shape or ()
        return [0 if axis == tensor.axis else abs(size) for axis, size in enumerate(shape)]


def _vocabulary_size(graph: Graph) -> int:
    logits = next((info for info in graph.outputs if info.name == LOGITS), None)
    if logits is None or not logits.shape or logits.shape[-1] < 1:
        raise ModelError(f"{graph} needs an output 'logits' that states the size of the vocabulary")
    return logits.shape[-1]


def _optimum_state_spec(graph: Graph) -> StateSpec:
    """Find the KV cache of a graph whose metadata does not describe it, by the names that Optimum uses."""
    names = [info.name for info in graph.inputs]
    past_names = [name for name in names if name.startswith("past_key_values.")]
    if not past_names or "input_ids" not in names:
        raise UnsupportedError(
            f"{graph} is not a decoder with a cache. With Optimum, export it for the task text-generation-with-past."
        )
    tensors = tuple(
        StateTensor(name, name.replace("past_key_values", "present"), _OPTIMUM_SEQUENCE_AXIS) for name in past_names
    )
    return StateSpec(
        tensors,
        tokens="input_ids",
        positions="position_ids" if "position_ids" in names else None,
        mask="attention_mask" if "attention_mask" in names else None,
    )
