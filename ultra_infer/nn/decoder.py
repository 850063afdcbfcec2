"""What text generation expects of a language model's graph: its role, and its inputs."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from ultra_infer.graph import GraphBuilder
from ultra_infer.nn.config import Config
from ultra_infer.nn.name_scope import NameScope

DECODER = "decoder"
"""The role of a language model's graph."""

DECODER_OPSET = 23
"""The first opset that has Attention, RotaryEmbedding and RMSNormalization."""

FIRST_LOGIT = "first_logit"
"""The decoder's input that says from which new token on logits are wanted."""

IMAGE_ROWS = "image_rows"
"""The decoder's input with the embeddings that stand in for negative token ids."""

CONTEXT_KEY = "ultra_infer.context"
"""The key of a graph's metadata for the most positions that it takes. If it is there, it overrules config.json."""

_TO_THE_END = 2**31 - 1


class DecoderInputs:
    """The inputs of one step of a decoder. Making it adds them to the graph."""

    def __init__(self, graph: GraphBuilder) -> None:
        self.graph = graph
        self.token_ids = graph.input("input_ids", np.int64, ["batch", "new"])
        self.past_lengths = graph.input("lengths", np.int64, ["batch"])
        self._first_logit = graph.input(FIRST_LOGIT, np.int64, ["batch"])

    def insert_images(self, embeddings: str, size: int) -> str:
        """Add the input for the vision graph's rows, and put those in the place of the tokens with negative ids."""
        graph = self.graph
        image_rows = graph.input(IMAGE_ROWS, np.float32, ["batch", "new", size])
        is_image = graph.op("Unsqueeze", graph.op("Less", self.token_ids, 0), [2])
        return graph.op("Where", is_image, image_rows, embeddings)

    def wanted_tokens(self, x: str) -> str:
        """Drop the tokens whose logits are not wanted, which spares the output layer most of a prompt."""
        start = self.graph.op("Gather", self._first_logit, [0])
        return self.graph.op("Slice", x, start, [_TO_THE_END], [1])


class LanguageModel(ABC):
    """A decoder-only model, which can stand alone or be the text model of a model that also sees."""

    config_class: ClassVar[type[Config]]
    """The schema of its config, which must have `hidden_size` and `tie_word_embeddings`."""

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def write(self, scope: NameScope, head_scope: NameScope, *, with_images: bool = False) -> None:
        """Write the whole graph, from `DecoderInputs` to the output `logits` and the cache's outputs.

        `scope` has the embeddings and the blocks, and `head_scope` has the output layer unless that is tied.
        """
