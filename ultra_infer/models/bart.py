"""BART (Lewis et al., 2020): a post-norm encoder-decoder with learned positions.

Whisper has the same attention and the same names, so its family builds on these parts.
"""

import math
from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np
import pydantic
from pydantic import PositiveInt

from ultra_infer import nn

NORM_EPSILON = 1e-5
UNIMPLEMENTED_KEYS = frozenset({"auto_map", "quantization_config"})

_POSITION_OFFSET = 2
"""The position table has two unused rows before that of the first token."""


class TransformerConfig(nn.Config):
    """The sizes of an encoder-decoder. The defaults are BART-large."""

    is_encoder_decoder: bool = True
    vocab_size: PositiveInt = 50265
    d_model: PositiveInt = 1024
    encoder_layers: PositiveInt = 12
    encoder_attention_heads: PositiveInt = 16
    encoder_ffn_dim: PositiveInt = 4096
    decoder_layers: PositiveInt = 12
    decoder_attention_heads: PositiveInt = 16
    decoder_ffn_dim: PositiveInt = 4096
    activation_function: nn.Activation = "gelu"
    tie_word_embeddings: bool = True

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.d_model % self.encoder_attention_heads or self.d_model % self.decoder_attention_heads:
            raise ValueError("d_model must be a multiple of encoder_attention_heads and of decoder_attention_heads")
        return self

    def cross_attention(self, source_length: int | None = None) -> nn.CrossAttention:
        """Return what joins the two graphs."""
        heads = self.decoder_attention_heads
        return nn.CrossAttention(
            layers=self.decoder_layers, heads=heads, head_size=self.d_model // heads, source_length=source_length
        )


class Config(TransformerConfig):
    """The config.json of a BART."""

    unimplemented_keys = UNIMPLEMENTED_KEYS

    max_position_embeddings: PositiveInt = 1024
    scale_embedding: bool = False


class Attention:
    """The four projections of an attention, whichever keys and values it reads."""

    def __init__(self, scope: nn.NameScope, size: int) -> None:
        self.scope = scope
        self.q_proj = nn.Projection(scope / "q_proj", size, size, bias=True)
        self.k_proj = nn.Projection(scope / "k_proj", size, size, bias=scope.has("k_proj.bias"))
        self.v_proj = nn.Projection(scope / "v_proj", size, size, bias=True)
        self.out_proj = nn.Projection(scope / "out_proj", size, size, bias=True)


class Block:
    """A block of the encoder or of the decoder. Each of its sublayers has a residual connection and a norm."""

    normalises_first: ClassVar[bool] = False

    def __init__(self, scope: nn.NameScope, config: TransformerConfig) -> None:
        self.scope = scope
        self.config = config
        self.self_attn = Attention(scope / "self_attn", config.d_model)
        self.encoder_attn = Attention(scope / "encoder_attn", config.d_model)

    def encode(self, x: str, mask: str | None) -> str:
        """Write an encoder's block: attention over the whole source, and the MLP."""
        attention = self.self_attn

        def attend(x: str) -> str:
            query, key, value = attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)
            heads = self.config.encoder_attention_heads
            return attention.out_proj(nn.self_attention(attention.scope, query, key, value, mask, heads=heads))

        x = self._sublayer(x, attend, "self_attn_layer_norm")
        return self._mlp(x, self.config.encoder_ffn_dim)

    def write_source(self, encoded: str, layer: int, cross: nn.CrossAttention) -> None:
        """In the encoder's graph, write the keys and values that this block of the decoder will attend to."""
        attention = self.encoder_attn
        cross.write_source(attention.scope, layer, attention.k_proj(encoded), attention.v_proj(encoded))

    def decode(self, x: str, layer: int, cache: nn.AttentionCache, cross: nn.CrossAttention) -> str:
        """Write a decoder's block: causal attention, attention to the source, and the MLP."""

        def attend_to_past(x: str) -> str:
            attention = self.self_attn
            query, key, value = attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)
            heads = self.config.decoder_attention_heads
            attended = cache.attend(attention.scope, layer, query, key, value, cache.causal_mask(), heads=heads)
            return attention.out_proj(attended)

        def attend_to_source(x: str) -> str:
            attention = self.encoder_attn
            return attention.out_proj(cross.attend(attention.scope, layer, attention.q_proj(x)))

        x = self._sublayer(x, attend_to_past, "self_attn_layer_norm")
        x = self._sublayer(x, attend_to_source, "encoder_attn_layer_norm")
        return self._mlp(x, self.config.decoder_ffn_dim)

    def _mlp(self, x: str, hidden_size: int) -> str:
        fc1 = nn.Projection(self.scope / "fc1", self.config.d_model, hidden_size, bias=True)
        fc2 = nn.Projection(self.scope / "fc2", hidden_size, self.config.d_model, bias=True)

        def transform(x: str) -> str:
            return fc2(nn.activate(self.scope, self.config.activation_function, fc1(x)))

        return self._sublayer(x, transform, "final_layer_norm")

    def _sublayer(self, x: str, function: Callable[[str], str], norm_name: str) -> str:
        norm = nn.LayerNorm(self.scope / norm_name, self.config.d_model, NORM_EPSILON)
        if self.normalises_first:
            return self.scope.op("Add", function(norm(x)), x)
        return norm(self.scope.op("Add", function(x), x))


def _token_table(model: nn.NameScope, part: str) -> nn.NameScope:
    """Return the scope of the encoder's or the decoder's embeddings. A shared table has any one of its names."""
    names = [f"{part}.embed_tokens", "shared", "encoder.embed_tokens", "decoder.embed_tokens"]
    return model / next((name for name in names if model.has(f"{name}.weight")), "shared")


def _add_positions(scope: nn.NameScope, config: Config, embeddings: str, positions: str) -> str:
    """Return the input of the first block."""
    size = config.d_model
    if config.scale_embedding:
        embeddings = scope.op("Mul", embeddings, math.sqrt(size))
    table = scope.read("embed_positions.weight", config.max_position_embeddings + _POSITION_OFFSET, size)
    learned = scope.op("Gather", scope.weight("embed_positions", table[_POSITION_OFFSET:]), positions)
    return nn.LayerNorm(scope / "layernorm_embedding", size, NORM_EPSILON)(scope.op("Add", embeddings, learned))


def write_encoder(model: nn.NameScope, config: Config) -> None:
    """Write the graph from a text's tokens to the keys and values of each decoder layer."""
    encoder = model / "encoder"
    inputs = nn.TextInputs(model.graph, config.max_position_embeddings)
    embed_tokens = nn.Embedding(_token_table(model, "encoder"), config.vocab_size, config.d_model)
    x = _add_positions(encoder, config, embed_tokens(inputs.token_ids), inputs.positions())
    mask = inputs.padding_mask()
    for layer in range(config.encoder_layers):
        x = Block(encoder / "layers" / layer, config).encode(x, mask)

    cross = config.cross_attention()
    for layer in range(config.decoder_layers):
        Block(model / "decoder.layers" / layer, config).write_source(x, layer, cross)
    cross.write_mask(model.graph, inputs.key_mask())


def write_decoder(root: nn.NameScope, config: Config) -> None:
    """Write one step of the decoder."""
    graph = root.graph
    decoder = root / "model.decoder"
    inputs = nn.DecoderInputs(graph)
    cross = config.cross_attention()
    cache = nn.AttentionCache(
        inputs, layers=cross.layers, key_heads=cross.heads, head_size=cross.head_size, constants=cross.add_inputs(graph)
    )
    table = _token_table(root / "model", "decoder")
    embed_tokens = nn.TokenEmbedding(
        table, root / "lm_head", config.vocab_size, config.d_model, tied=config.tie_word_embeddings
    )

    x = _add_positions(decoder, config, embed_tokens(inputs.token_ids), cache.positions)
    for layer in range(config.decoder_layers):
        x = Block(decoder / "layers" / layer, config).decode(x, layer, cache, cross)
    logits = embed_tokens.logits(inputs.wanted_tokens(x))
    if root.has("final_logits_bias"):
        logits = root.op("Add", logits, root.weight("bias", root.read("final_logits_bias", 1, config.vocab_size)))

    graph.output(logits, "logits", np.float32, ["batch", "wanted", config.vocab_size])
    cache.write_outputs()
    graph.metadata[nn.CONTEXT_KEY] = str(config.max_position_embeddings)


def build(checkpoint: nn.Checkpoint) -> None:
    """Write the two graphs."""
    config = checkpoint.parse(Config)
    checkpoint.ignore("model.shared.", "coder.version")
    with checkpoint.graph(nn.ENCODER, nn.DECODER_OPSET) as root:
        write_encoder(root.for_many_tokens() / "model", config)
    with checkpoint.graph(nn.DECODER, nn.DECODER_OPSET) as root:
        write_decoder(root, config)


_ARCHITECTURE = nn.Architecture("generate", build, weight_precisions=nn.WEIGHT_PRECISIONS)

FAMILY = nn.Family("bart", {"BartForConditionalGeneration": _ARCHITECTURE})
