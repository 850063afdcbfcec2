"""The encoder of an encoder-decoder. What it makes of a source stays with the sequence, as its state's constants."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ultra_infer.base.errors import ModelError
from ultra_infer.contract.state import StateSpec
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import Array
from ultra_infer.nn import CONTEXT_KEY, ENCODER
from ultra_infer.runtime.graph_set import GraphSet

_TRIAL_TOKENS = 16
_LENGTH_STEP = 32
"""A text is padded to a multiple of this, since only sources of one length can share a step of the decoder."""


class SourceEncoder:
    """Runs the graph `encoder`, whose outputs are the decoder's constants."""

    def __init__(self, graphs: GraphSet, spec: StateSpec) -> None:
        self._graphs = graphs
        self.signature = graphs.signature(ENCODER)
        self._output_names = [info.name for info in self.signature.outputs]
        if set(self._output_names) != set(spec.constants):
            raise ModelError(
                "the encoder's outputs are not the inputs that the decoder takes for its source. "
                "Load the checkpoint, or a folder that `ultra-infer export` has written."
            )

    def encode(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Return the constants of one sequence."""
        return dict(zip(self._output_names, self._graphs.run(ENCODER, inputs), strict=True))

    def load(self, trial: Mapping[str, Array]) -> None:
        """Load the graph if its residency says so. It is verified on the `trial`."""
        self._graphs.load({ENCODER: dict(trial)}, only=ENCODER)


class TextSourceEncoder(SourceEncoder):
    """An encoder whose source is a text's tokens."""

    def __init__(self, graphs: GraphSet, spec: StateSpec) -> None:
        super().__init__(graphs, spec)
        if CONTEXT_KEY not in self.signature.metadata:
            raise ModelError("this model's encoder does not read text")
        self.max_tokens = int(self.signature.metadata[CONTEXT_KEY])
        shortest = self._padded_length(1)
        lengths = ShapeRange((1, shortest), (1, shortest), (1, self.max_tokens))
        graphs.expect_shapes(ENCODER, {info.name: lengths for info in self.signature.inputs})

    def inputs(self, tokens: Sequence[int]) -> dict[str, Array]:
        """Return the graph's inputs for a text."""
        padding = (0, self._padded_length(len(tokens)) - len(tokens))
        input_ids = np.pad(np.array(tokens, np.int64), padding)
        attention_mask = np.pad(np.ones(len(tokens), np.int64), padding)
        return {"input_ids": input_ids[None], "attention_mask": attention_mask[None]}

    def load_on_made_up_text(self) -> None:
        """Do as `load` does, with a trial whose tokens every vocabulary has."""
        self.load(self.inputs(range(min(_TRIAL_TOKENS, self.max_tokens))))

    def _padded_length(self, length: int) -> int:
        return min(math.ceil(length / _LENGTH_STEP) * _LENGTH_STEP, self.max_tokens)
