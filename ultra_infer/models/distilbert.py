"""DistilBERT (Sanh et al., 2019): a BERT without token types or a pooler, under other names."""

from collections.abc import Mapping
from typing import Any, ClassVar

import pydantic
from pydantic import PositiveInt

from ultra_infer import nn
from ultra_infer.models import bert

_BERT_NAMES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
}
_UNREAD_KEYS = ("intermediate_size", "hidden_act", "layer_norm_eps")
"""A checkpoint that was distilled from a BERT may keep these, and transformers does not read them."""


class Config(bert.Config):
    """The config.json of a DistilBERT."""

    unimplemented_keys = bert.UNIMPLEMENTED_KEYS | set(_BERT_NAMES)

    num_hidden_layers: PositiveInt = 6

    @pydantic.model_validator(mode="before")
    @classmethod
    def _use_bert_names(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        renamed = {_BERT_NAMES[key]: value for key, value in values.items() if key in _BERT_NAMES}
        return renamed | {key: value for key, value in values.items() if key not in (*_BERT_NAMES, *_UNREAD_KEYS)}


class Embeddings(bert.Embeddings):
    """The normalised sum of the vectors for a token and for its position."""

    has_token_types = False


class Block(bert.Block):
    """BERT's block."""

    names: ClassVar[dict[str, str]] = {
        "query": "attention.q_lin",
        "key": "attention.k_lin",
        "value": "attention.v_lin",
        "attention_output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "up": "ffn.lin1",
        "down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    }


class Model(bert.Model):
    """BERT's encoder, with a classifier whose hidden layer has a ReLU."""

    config_class = Config
    embeddings_class = Embeddings
    block_class = Block
    prefix = "distilbert"
    blocks_name = "transformer.layer"
    pretraining_heads = ("vocab_transform.", "vocab_layer_norm.", "vocab_projector.")

    def classify(self, first_token: str, classes: int) -> str:
        """Return the logits of a whole text, given the last state of its first token."""
        size = self.config.hidden_size
        hidden = self.root.op("Relu", nn.Linear(self.root / "pre_classifier", size, size)(first_token))
        return nn.Linear(self.root / "classifier", size, classes)(hidden)


FAMILY = nn.Family("distilbert", bert.architectures("DistilBert", Model))
