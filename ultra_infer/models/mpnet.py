"""MPNet (Song et al., 2020): a RoBERTa without token types, whose attention also has a bias for relative positions."""

from typing import ClassVar, Literal

from pydantic import PositiveInt

from ultra_infer import nn
from ultra_infer.models import bert, roberta

_MAX_DISTANCE = 128


class Config(roberta.Config):
    """The config.json of an MPNet."""

    unimplemented_keys = bert.UNIMPLEMENTED_KEYS

    vocab_size: PositiveInt = 30527
    # transformers computes with these two values, whatever the config says.
    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32


class Embeddings(roberta.Embeddings):
    """The normalised sum of the vectors for a token and for its position."""

    has_token_types = False


class Block(bert.Block):
    """BERT's block."""

    names: ClassVar[dict[str, str]] = bert.Block.names | {
        "query": "attention.attn.q",
        "key": "attention.attn.k",
        "value": "attention.attn.v",
        "attention_output": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
    }


class Model(roberta.Model):
    """RoBERTa's encoder and classifier. All blocks share one bias."""

    config_class = Config
    embeddings_class = Embeddings
    block_class = Block
    prefix = "mpnet"
    config: Config

    def mask(self, inputs: nn.TextInputs) -> str:
        """Return the bias for relative positions, with the padding hidden."""
        bias = nn.RelativePositionBias(
            self.scope / "encoder.relative_attention_bias",
            heads=self.config.num_attention_heads,
            buckets=self.config.relative_attention_num_buckets,
            max_distance=_MAX_DISTANCE,
            bidirectional=True,
        )
        positions = inputs.positions()
        return self.scope.op("Add", bias(positions, positions), inputs.key_mask())


FAMILY = nn.Family("mpnet", bert.architectures("MPNet", Model))
