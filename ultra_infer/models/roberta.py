"""RoBERTa (Liu et al., 2019) and XLM-RoBERTa (Conneau et al., 2020): BERTs that number positions differently."""

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from ultra_infer import nn
from ultra_infer.models import bert

_ONNX_INT64 = 7


class Config(bert.Config):
    """The config.json of a RoBERTa."""

    unimplemented_keys = bert.UNIMPLEMENTED_KEYS

    vocab_size: PositiveInt = 50265
    pad_token_id: NonNegativeInt = 1

    @property
    def max_tokens(self) -> int:
        """The length of the longest text. The position table's first rows are not for tokens."""
        return self.max_position_embeddings - self.pad_token_id - 1


class Embeddings(bert.Embeddings):
    """BERT's embeddings, in which a padding token has a position of its own and is not counted."""

    config: Config

    def positions(self, inputs: nn.TextInputs) -> str:
        """Number the tokens from one past the padding id. Padding gets that id itself."""
        op = self.scope.op
        padding_id = self.config.pad_token_id
        is_padding = op("Equal", inputs.token_ids, padding_id)
        counts = op("CumSum", op("Cast", op("Not", is_padding), to=_ONNX_INT64), 1)
        return op("Where", is_padding, padding_id, op("Add", counts, padding_id))


class Model(bert.Model):
    """BERT's encoder, with these embeddings and a classifier that has its own hidden layer."""

    config_class: ClassVar[type[bert.Config]] = Config
    embeddings_class: ClassVar[type[bert.Embeddings]] = Embeddings
    prefix = "roberta"
    pretraining_heads = ("lm_head.",)

    def classify(self, first_token: str, classes: int) -> str:
        """Return the logits of a whole text, given the last state of its first token."""
        scope = self.root / "classifier"
        size = self.config.hidden_size
        hidden = scope.op("Tanh", nn.Linear(scope / "dense", size, size)(first_token))
        return nn.Linear(scope / "out_proj", size, classes)(hidden)


FAMILY = nn.Family("roberta", bert.architectures("Roberta", Model))
MULTILINGUAL_FAMILY = nn.Family("xlm-roberta", bert.architectures("XLMRoberta", Model))
