"""BERT (Devlin et al., 2019): a post-norm encoder with learned positions, and its heads for texts and for tokens.

Most text encoders are a variation of it, so their families subclass the parts in which they differ.
"""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal, Self

import numpy as np
import pydantic
from pydantic import PositiveFloat, PositiveInt

from ultra_infer import nn

UNIMPLEMENTED_KEYS = frozenset({"auto_map", "is_causal", "quantization_config"})
"""The keys that transformers reads from the config of any encoder like this one, and that we lack."""


class Config(nn.Config):
    """The config.json of a BERT. The defaults are BERT-base."""

    unimplemented_keys = UNIMPLEMENTED_KEYS

    vocab_size: PositiveInt = 30522
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    intermediate_size: PositiveInt = 3072
    hidden_act: nn.Activation = "gelu"
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self

    @property
    def max_tokens(self) -> int:
        """The length of the longest text."""
        return self.max_position_embeddings


class Embeddings:
    """The normalised sum of the vectors for a token, for its position, and for the text of a pair that it is in."""

    has_token_types: ClassVar[bool] = True

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        self.scope = scope
        self.config = config
        self.word_embeddings = nn.Embedding(scope / "word_embeddings", config.vocab_size, config.hidden_size)
        self.norm = nn.LayerNorm(scope / "LayerNorm", config.hidden_size, config.layer_norm_eps)

    def __call__(self, inputs: nn.TextInputs) -> str:
        config = self.config
        x = self.word_embeddings(inputs.token_ids)
        if self.has_token_types:
            # With one type there is no input for it, so a tokenizer that marks the second text does no harm.
            types = inputs.token_types() if config.type_vocab_size > 1 else 0
            x = self.scope.op("Add", x, self._look_up("token_type_embeddings", config.type_vocab_size, types))
        positions = self._look_up("position_embeddings", config.max_position_embeddings, self.positions(inputs))
        return self.norm(self.scope.op("Add", x, positions))

    def positions(self, inputs: nn.TextInputs) -> str:
        """Return the row of the position table for each token."""
        return inputs.positions()

    def _look_up(self, name: str, rows: int, ids: str | int) -> str:
        """Return rows of a table that is small, and so stays in float32."""
        scope = self.scope / name
        return scope.op("Gather", scope.weight("weight", scope.read("weight", rows, self.config.hidden_size)), ids)


class Block:
    """Attention and then the MLP, each with a residual connection around it and a norm after that."""

    names: ClassVar[dict[str, str]] = {
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "attention_output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    }
    """What the checkpoint calls each layer."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        size = config.hidden_size
        scopes = {part: scope / name for part, name in self.names.items()}
        self.scope = scope
        self.heads = config.num_attention_heads
        self.activation = config.hidden_act
        self.query = nn.Projection(scopes["query"], size, size, bias=True)
        self.key = nn.Projection(scopes["key"], size, size, bias=True)
        self.value = nn.Projection(scopes["value"], size, size, bias=True)
        self.attention_output = nn.Projection(scopes["attention_output"], size, size, bias=True)
        self.attention_norm = nn.LayerNorm(scopes["attention_norm"], size, config.layer_norm_eps)
        self.up = nn.Projection(scopes["up"], size, config.intermediate_size, bias=True)
        self.down = nn.Projection(scopes["down"], config.intermediate_size, size, bias=True)
        self.mlp_norm = nn.LayerNorm(scopes["mlp_norm"], size, config.layer_norm_eps)

    def __call__(self, x: str, mask: str) -> str:
        scope = self.scope
        attended = nn.self_attention(scope, self.query(x), self.key(x), self.value(x), mask, heads=self.heads)
        x = self.attention_norm(scope.op("Add", self.attention_output(attended), x))
        transformed = self.down(nn.activate(scope, self.activation, self.up(x)))
        return self.mlp_norm(scope.op("Add", transformed, x))


class Model:
    """Embeddings and a stack of blocks. `root` is the scope of the whole checkpoint, which may have a head."""

    config_class: ClassVar[type[Config]] = Config
    embeddings_class: ClassVar[type[Embeddings]] = Embeddings
    block_class: ClassVar[type[Block]] = Block
    prefix: ClassVar[str] = "bert"
    """The name of the encoder in a checkpoint that has a head."""
    blocks_name: ClassVar[str] = "encoder.layer"
    pretraining_heads: ClassVar[tuple[str, ...]] = ("cls.predictions.", "cls.seq_relationship.")

    def __init__(self, root: nn.NameScope, config: Config) -> None:
        has_prefix = root.has(f"{self.prefix}.embeddings.word_embeddings.weight")
        self.root = root
        self.scope = (root / self.prefix if has_prefix else root).for_many_tokens()
        self.config = config

    def __call__(self) -> str:
        """Add the graph's inputs, and return the last state of each token."""
        inputs = nn.TextInputs(self.scope.graph, self.config.max_tokens)
        x = self.embeddings_class(self.scope / "embeddings", self.config)(inputs)
        mask = self.mask(inputs)
        for layer in range(self.config.num_hidden_layers):
            block = self.block_class(self.scope / self.blocks_name / layer, self.config)
            x = block(x, mask)
        return x

    def mask(self, inputs: nn.TextInputs) -> str:
        """Return what every block adds to its attention's scores."""
        return inputs.padding_mask()

    def classify(self, first_token: str, classes: int) -> str:
        """Return the logits of a whole text, given the last state of its first token."""
        size = self.config.hidden_size
        pooled = self.scope.op("Tanh", nn.Linear(self.scope / "pooler.dense", size, size)(first_token))
        return nn.Linear(self.root / "classifier", size, classes)(pooled)


def _parse(model_class: type[Model], checkpoint: nn.Checkpoint) -> Config:
    """Return the checked config, and pass over the weights that some of the heads never read."""
    checkpoint.ignore(
        "embeddings.position_ids", "embeddings.token_type_ids", "pooler.dense.", *model_class.pretraining_heads
    )
    return checkpoint.parse(model_class.config_class)


def build_encoder(model_class: type[Model], checkpoint: nn.Checkpoint) -> None:
    """Write the encoder alone, as sentence-transformers uses it whatever head the checkpoint has."""
    config = _parse(model_class, checkpoint)
    checkpoint.ignore("classifier.")
    with checkpoint.graph(opset=nn.DECODER_OPSET) as root:
        states = model_class(root, config)()
        root.graph.output(states, "last_hidden_state", np.float32, ["batch", "tokens", config.hidden_size])


def build_text_classifier(model_class: type[Model], checkpoint: nn.Checkpoint) -> None:
    """Write the encoder with a head on its first token."""
    config = _parse(model_class, checkpoint)
    classes = len(checkpoint.labels)
    with checkpoint.graph(opset=nn.DECODER_OPSET) as root:
        model = model_class(root, config)
        first_token = root.op("Gather", model(), 0, axis=1)
        root.graph.output(model.classify(first_token, classes), "logits", np.float32, ["batch", classes])


def build_token_classifier(model_class: type[Model], checkpoint: nn.Checkpoint) -> None:
    """Write the encoder with a linear layer on each token."""
    config = _parse(model_class, checkpoint)
    classes = len(checkpoint.labels)
    with checkpoint.graph(opset=nn.DECODER_OPSET) as root:
        classifier = nn.Linear(root / "classifier", config.hidden_size, classes)
        root.graph.output(classifier(model_class(root, config)()), "logits", np.float32, ["batch", "tokens", classes])


def architectures(stem: str, model_class: type[Model]) -> dict[str, nn.Architecture]:
    """Return the encoder and its heads, under the names of transformers' classes that start with `stem`."""
    encoder = nn.Architecture(
        "embed",
        partial(build_encoder, model_class),
        weight_precisions=nn.ENCODER_PRECISIONS,
        fits=model_class.config_class.accepts,
        yields_to_onnx=True,
    )
    text_classifier = replace(encoder, task="classify_text", build=partial(build_text_classifier, model_class))
    cross_encoder = replace(text_classifier, task="rerank")
    token_classifier = replace(encoder, task="tag", build=partial(build_token_classifier, model_class))
    return {
        f"{stem}Model": encoder,
        f"{stem}ForMaskedLM": encoder,
        f"{stem}ForSequenceClassification": replace(text_classifier, alternatives=(cross_encoder, encoder)),
        f"{stem}ForTokenClassification": replace(token_classifier, alternatives=(encoder,)),
    }


FAMILY = nn.Family("bert", architectures("Bert", Model))
