"""T5 (Raffel et al., 2020): a pre-norm encoder-decoder without biases, which knows positions only by their distances.

Its later versions, such as Flan-T5, gate the MLP and have an output layer of their own.
"""

from typing import Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from ultra_infer import nn

_MAX_SOURCE_TOKENS = 2048
"""Relative positions set no limit, but the bias takes memory for each pair of tokens."""

_ACTIVATIONS: dict[str, nn.Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gated-gelu": "gelu_new",
    "gated-relu": "relu",
    "gated-silu": "silu",
}


class Config(nn.Config):
    """The config.json of a T5. The defaults are T5-small."""

    unimplemented_keys = ("auto_map", "quantization_config")

    is_encoder_decoder: bool = True
    vocab_size: PositiveInt = 32128
    d_model: PositiveInt = 512
    d_kv: PositiveInt = 64
    d_ff: PositiveInt = 2048
    num_layers: PositiveInt = 6
    num_decoder_layers: PositiveInt | None = None
    num_heads: PositiveInt = 8
    n_positions: PositiveInt = 512
    relative_attention_num_buckets: PositiveInt = 32
    relative_attention_max_distance: PositiveInt = 128
    layer_norm_epsilon: PositiveFloat = 1e-6
    feed_forward_proj: Literal["relu", "gelu", "gated-gelu", "gated-relu", "gated-silu"] = "relu"
    dense_act_fn: nn.Activation | None = None
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None

    @property
    def scales_outputs(self) -> bool:
        """Whether the last states are scaled down before the output layer, as in the versions that tie that layer."""
        return self.tie_word_embeddings if self.scale_decoder_outputs is None else self.scale_decoder_outputs

    def cross_attention(self) -> nn.CrossAttention:
        """Return what joins the two graphs. T5 never scales its scores."""
        layers = self.num_decoder_layers or self.num_layers
        return nn.CrossAttention(layers=layers, heads=self.num_heads, head_size=self.d_kv, scale=1.0)


def _norm(scope: nn.NameScope, config: Config) -> nn.RMSNorm:
    return nn.RMSNorm(scope, config.d_model, config.layer_norm_epsilon)


class Attention:
    """The norm before an attention, and its four projections. `name` is what the checkpoint calls it in `scope`."""

    def __init__(self, scope: nn.NameScope, name: str, config: Config) -> None:
        size = config.d_model
        heads_size = config.num_heads * config.d_kv
        self.scope = scope / name
        self.layer_norm = _norm(scope / "layer_norm", config)
        self.q = nn.Projection(self.scope / "q", size, heads_size)
        self.k = nn.Projection(self.scope / "k", size, heads_size)
        self.v = nn.Projection(self.scope / "v", size, heads_size)
        self.o = nn.Projection(self.scope / "o", heads_size, size)


class MLP:
    """A norm and a feed-forward layer, which may be gated."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        self.scope = scope / "DenseReluDense"
        self.config = config
        self.layer_norm = _norm(scope / "layer_norm", config)

    def __call__(self, x: str) -> str:
        config = self.config
        activation = config.dense_act_fn or _ACTIVATIONS[config.feed_forward_proj]
        x = self.layer_norm(x)
        if config.feed_forward_proj.startswith("gated-"):
            gate = nn.activate(self.scope, activation, self._up("wi_0", x))
            hidden = self.scope.op("Mul", gate, self._up("wi_1", x))
        else:
            hidden = nn.activate(self.scope, activation, self._up("wi", x))
        return nn.Projection(self.scope / "wo", config.d_ff, config.d_model)(hidden)

    def _up(self, name: str, x: str) -> str:
        return nn.Projection(self.scope / name, self.config.d_model, self.config.d_ff)(x)


class EncoderBlock:
    """Attention over the whole source and then the MLP, each with a residual connection around it."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        self.scope = scope
        self.heads = config.num_heads
        self.attention = Attention(scope / "layer.0", "SelfAttention", config)
        self.mlp = MLP(scope / "layer.1", config)

    def __call__(self, x: str, mask: str) -> str:
        attention = self.attention
        normalised = attention.layer_norm(x)
        query, key, value = attention.q(normalised), attention.k(normalised), attention.v(normalised)
        attended = nn.self_attention(attention.scope, query, key, value, mask, heads=self.heads, scale=1.0)
        x = self.scope.op("Add", x, attention.o(attended))
        return self.scope.op("Add", x, self.mlp(x))


class DecoderBlock:
    """Causal attention, attention to the source, and the MLP, each with a residual connection around it."""

    def __init__(self, root: nn.NameScope, config: Config, layer: int) -> None:
        self.scope = root / "decoder.block" / layer
        self.layer = layer
        self.cross = config.cross_attention()
        self.self_attention = Attention(self.scope / "layer.0", "SelfAttention", config)
        self.cross_attention = Attention(self.scope / "layer.1", "EncDecAttention", config)
        self.mlp = MLP(self.scope / "layer.2", config)

    def write_source(self, encoded: str) -> None:
        """In the encoder's graph, write the keys and values that this block will attend to."""
        attention = self.cross_attention
        self.cross.write_source(attention.scope, self.layer, attention.k(encoded), attention.v(encoded))

    def __call__(self, x: str, mask: str, cache: nn.AttentionCache) -> str:
        attention = self.self_attention
        normalised = attention.layer_norm(x)
        query, key, value = attention.q(normalised), attention.k(normalised), attention.v(normalised)
        attended = cache.attend(attention.scope, self.layer, query, key, value, mask, heads=self.cross.heads, scale=1.0)
        x = self.scope.op("Add", x, attention.o(attended))

        attention = self.cross_attention
        attended = self.cross.attend(attention.scope, self.layer, attention.q(attention.layer_norm(x)))
        x = self.scope.op("Add", x, attention.o(attended))
        return self.scope.op("Add", x, self.mlp(x))


def _position_bias(stack: nn.NameScope, config: Config, bidirectional: bool) -> nn.RelativePositionBias:
    """Return the bias that the first block of the encoder or of the decoder stores for all of its blocks."""
    return nn.RelativePositionBias(
        stack / "block.0.layer.0.SelfAttention.relative_attention_bias",
        heads=config.num_heads,
        buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        bidirectional=bidirectional,
    )


def _token_table(root: nn.NameScope, stack: str) -> nn.NameScope:
    """Return the scope of the encoder's or the decoder's embeddings. A shared table has any one of its names."""
    names = [f"{stack}.embed_tokens", "shared", "encoder.embed_tokens", "decoder.embed_tokens"]
    return root / next((name for name in names if root.has(f"{name}.weight")), "shared")


def write_encoder(root: nn.NameScope, config: Config) -> None:
    """Write the graph from a text's tokens to the keys and values of each decoder layer."""
    encoder = root / "encoder"
    inputs = nn.TextInputs(root.graph, max(config.n_positions, _MAX_SOURCE_TOKENS))
    positions = inputs.positions()
    key_mask = inputs.key_mask()
    mask = root.op("Add", _position_bias(encoder, config, bidirectional=True)(positions, positions), key_mask)

    x = nn.Embedding(_token_table(root, "encoder"), config.vocab_size, config.d_model)(inputs.token_ids)
    for layer in range(config.num_layers):
        x = EncoderBlock(encoder / "block" / layer, config)(x, mask)
    x = _norm(encoder / "final_layer_norm", config)(x)

    cross = config.cross_attention()
    for layer in range(cross.layers):
        DecoderBlock(root, config, layer).write_source(x)
    cross.write_mask(root.graph, key_mask)


def write_decoder(root: nn.NameScope, config: Config) -> None:
    """Write one step of the decoder."""
    graph = root.graph
    decoder = root / "decoder"
    inputs = nn.DecoderInputs(graph)
    cross = config.cross_attention()
    cache = nn.AttentionCache(
        inputs, layers=cross.layers, key_heads=cross.heads, head_size=cross.head_size, constants=cross.add_inputs(graph)
    )
    mask = cache.biased_causal_mask(_position_bias(decoder, config, bidirectional=False))
    # As in transformers, the output layer is the table unless the checkpoint stores another.
    table = _token_table(root, "decoder")
    embed_tokens = nn.TokenEmbedding(table, root / "lm_head", config.vocab_size, config.d_model, tied=True)

    x = embed_tokens(inputs.token_ids)
    for layer in range(cross.layers):
        x = DecoderBlock(root, config, layer)(x, mask, cache)
    x = _norm(decoder / "final_layer_norm", config)(inputs.wanted_tokens(x))
    if config.scales_outputs:
        x = root.op("Mul", x, config.d_model**-0.5)

    graph.output(embed_tokens.logits(x), "logits", np.float32, ["batch", "wanted", config.vocab_size])
    cache.write_outputs()
    graph.metadata[nn.CONTEXT_KEY] = str(config.n_positions)


def build(checkpoint: nn.Checkpoint) -> None:
    """Write the two graphs."""
    config = checkpoint.parse(Config)
    checkpoint.ignore("shared.", "EncDecAttention.relative_attention_bias.")
    with checkpoint.graph(nn.ENCODER, nn.DECODER_OPSET) as root:
        write_encoder(root, config)
    with checkpoint.graph(nn.DECODER, nn.DECODER_OPSET) as root:
        write_decoder(root, config)


_ARCHITECTURE = nn.Architecture("generate", build, weight_precisions=nn.WEIGHT_PRECISIONS)

FAMILY = nn.Family("t5", {"T5ForConditionalGeneration": _ARCHITECTURE})
