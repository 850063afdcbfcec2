"""Llama (Touvron et al., 2023): a pre-norm decoder with grouped-query attention, rotary positions and a gated MLP.

Most decoders are a variation of it, so their families subclass the parts in which they differ.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
import pydantic
from pydantic import PositiveFloat, PositiveInt

from ultra_infer import nn

Cache: TypeAlias = nn.AttentionCache | nn.UncachedAttention
"""What a block attends through: a KV cache when it generates, and none when it embeds."""

_SHARE_KEPT_AT_INT8 = 0.2
_SHARE_KEPT_BY_A_WIDE_MODEL = 0.1
_WIDE_HIDDEN_SIZE = 1024
"""A narrower model loses more by int4, and gains little speed from it."""
_VALUE_PROJECTION = "self_attn.v_proj"

_UNIMPLEMENTED = """
    attention_chunk_size is_causal kv_sharing_modes num_kv_shared_layers original_max_position_embeddings
    partial_rotary_factor per_layer_config quantization_config
    decoder generator text_config vision_aspect_ratio vision_feature_layer vision_feature_select_strategy
"""
UNIMPLEMENTED_KEYS = frozenset(_UNIMPLEMENTED.split())
"""The keys that transformers reads from the config of any decoder like this one, and that we lack."""


class Config(nn.Config):
    """The config.json of a Llama."""

    default_context: ClassVar[int] = 2048
    default_rope_theta: ClassVar[float] = 10_000.0
    unimplemented_keys = UNIMPLEMENTED_KEYS

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: nn.Activation = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt | None = None
    rope_parameters: nn.RopeParameters
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_interleaved: Literal[False] = False
    use_mrope: Literal[False] = False
    # Checkpoints that were converted from another family keep these keys, and a Llama does not read them.
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 0
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    # These only say how the model was trained, or by what.
    pretraining_tp: int = 1
    is_llama_config: bool = True
    unsloth_fixed: bool = False
    unsloth_version: str = ""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _gather_rope_parameters(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return cls.gather_rope_parameters(values)

    @classmethod
    def gather_rope_parameters(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return a config's values with the rotary settings under `rope_parameters`, however they were written."""
        return nn.RopeParameters.gather(values, default_theta=cls.default_rope_theta)

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.key_heads or self.head_size % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        return self

    @pydantic.model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each of num_hidden_layers")
        return self

    @property
    def key_heads(self) -> int:
        """The number of key and value heads, each of which serves a group of query heads."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """The width of one head."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def query_size(self) -> int:
        """The width of all query heads together."""
        return self.num_attention_heads * self.head_size

    @property
    def key_size(self) -> int:
        """The width of all key heads together, and that of the value heads."""
        return self.key_heads * self.head_size

    @property
    def has_qkv_bias(self) -> bool:
        """Whether the query, key and value projections have a bias."""
        return self.attention_bias

    @property
    def has_output_bias(self) -> bool:
        """Whether attention's output projection has a bias."""
        return self.attention_bias

    @property
    def activation(self) -> nn.Activation:
        """The activation of the MLP's gate."""
        return self.hidden_act

    @property
    def mlp_size(self) -> int:
        """The width of the MLP's hidden layer."""
        return self.intermediate_size

    @property
    def context(self) -> int:
        """The most positions that a sequence may have."""
        return self.max_position_embeddings or self.default_context

    @property
    def attention_scale(self) -> float | None:
        """The factor on attention's scores, or None for one over the root of the head size."""
        return None

    def has_rotary_positions(self, layer: int) -> bool:
        """Return whether this layer rotates its queries and keys."""
        return True

    def attention_window(self, layer: int) -> int | None:
        """Return how many tokens a query of this layer sees, or None if it sees all before it."""
        return None


class Attention:
    """Causal grouped-query attention with rotary positions."""

    def __init__(self, scope: nn.NameScope, config: Config, layer: int) -> None:
        self.scope = scope
        self.layer = layer
        self.heads = config.num_attention_heads
        self.key_heads = config.key_heads
        self.window = config.attention_window(layer)
        self.scale = config.attention_scale
        self.is_rotary = config.has_rotary_positions(layer)
        widths = {"q_proj": config.query_size, "k_proj": config.key_size, "v_proj": config.key_size}
        self.qkv_proj = nn.FusedProjection(scope, config.hidden_size, widths, bias=config.has_qkv_bias)
        self.o_proj = nn.Projection(
            scope / "o_proj", config.query_size, config.hidden_size, bias=config.has_output_bias
        )

    def __call__(self, x: str, rotary: nn.Rotary, cache: Cache) -> str:
        mask = cache.causal_mask(self.window)
        query, key, value = self.qkv_proj(x)
        if self.is_rotary:
            query = rotary(self.scope, query, heads=self.heads)
            key = rotary(self.scope, key, heads=self.key_heads)
        attended = cache.attend(self.scope, self.layer, query, key, value, mask, heads=self.heads, scale=self.scale)
        return self.o_proj(attended)


class MLP:
    """A gated feed-forward layer, which is SwiGLU with the usual activation."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        self.scope = scope
        self.activation = config.activation
        widths = {"gate_proj": config.intermediate_size, "up_proj": config.intermediate_size}
        self.gate_up_proj = nn.FusedProjection(scope, config.hidden_size, widths, bias=config.mlp_bias)
        self.down_proj = nn.Projection(
            scope / "down_proj", config.intermediate_size, config.hidden_size, bias=config.mlp_bias
        )

    def __call__(self, x: str) -> str:
        gate, up = self.gate_up_proj(x)
        gate = nn.activate(self.scope, self.activation, gate)
        return self.down_proj(self.scope.op("Mul", gate, up))


class Block:
    """Attention and then the MLP, each with a norm before it and a residual connection around it."""

    attention_class: ClassVar[type[Attention]] = Attention
    mlp_class: ClassVar[type[MLP]] = MLP

    def __init__(self, scope: nn.NameScope, config: Config, layer: int) -> None:
        self.scope = scope
        self.input_layernorm = nn.RMSNorm(scope / "input_layernorm", config.hidden_size, config.rms_norm_eps)
        self.self_attn = self.attention_class(scope / "self_attn", config, layer)
        self.post_attention_layernorm = nn.RMSNorm(
            scope / "post_attention_layernorm", config.hidden_size, config.rms_norm_eps
        )
        self.mlp = self.mlp_class(scope / "mlp", config)

    def __call__(self, x: str, rotary: nn.Rotary, cache: Cache) -> str:
        x = self.scope.op("Add", x, self.self_attn(self.input_layernorm(x), rotary, cache))
        return self.scope.op("Add", x, self.mlp(self.post_attention_layernorm(x)))


class Model(nn.LanguageModel):
    """Token embeddings, a stack of blocks, a last norm, and the output layer."""

    config_class: ClassVar[type[Config]] = Config
    block_class: ClassVar[type[Block]] = Block
    qkv_projection: ClassVar[str] = "self_attn.q_proj"
    """The name, within a block, of the projection whose precision the queries, keys and values share."""
    down_projection: ClassVar[str] = "mlp.down_proj"
    """The name, within a block, of the MLP's last projection."""
    config: Config

    def write(self, scope: nn.NameScope, head_scope: nn.NameScope, *, with_images: bool = False) -> None:
        """Write one step of the decoder, from the new tokens and the cache to their logits and the longer cache."""
        config = self.config
        graph = scope.graph
        if scope.precision == "int4":
            kept = self._layers_kept_at_int8_on_a_cpu(scope) if scope.centres_int4 else self._layers_kept_at_int8()
            scope = scope.keeping_int8(kept)

        inputs = nn.DecoderInputs(graph)
        embed_tokens = nn.TokenEmbedding(
            scope / "embed_tokens", head_scope, config.vocab_size, config.hidden_size, tied=config.tie_word_embeddings
        )
        x = embed_tokens(inputs.token_ids)
        if with_images:
            x = inputs.insert_images(x, config.hidden_size)
        x = self.scale_embeddings(scope, x)

        layers = config.num_hidden_layers
        cache = nn.AttentionCache(inputs, layers=layers, key_heads=config.key_heads, head_size=config.head_size)
        for layer, rotary in enumerate(self.rotaries(scope, cache.positions)):
            block = self.block_class(scope / "layers" / layer, config, layer)
            x = block(x, rotary, cache)

        x = inputs.wanted_tokens(x)
        embed_tokens.write_output_layer()  # Batch jobs know a model by its bytes, so the weights keep their order.
        graph.output(self.logits(scope, x, embed_tokens), "logits", np.float32, ["batch", "wanted", config.vocab_size])
        cache.write_outputs()

    def write_encoder(self, scope: nn.NameScope) -> None:
        """Write the blocks for whole texts, with no cache and no output layer, as an embedding model uses them."""
        config = self.config
        inputs = nn.TextInputs(scope.graph, config.context)
        embed_tokens = nn.Embedding(scope / "embed_tokens", config.vocab_size, config.hidden_size)
        x = self.scale_embeddings(scope, embed_tokens(inputs.token_ids))

        attention = nn.UncachedAttention(inputs, key_heads=config.key_heads)
        for layer, rotary in enumerate(self.rotaries(scope, attention.positions)):
            block = self.block_class(scope / "layers" / layer, config, layer)
            x = block(x, rotary, attention)

        states = self.final_norm(scope)(x)
        scope.graph.output(states, "last_hidden_state", np.float32, ["batch", "tokens", config.hidden_size])

    def scale_embeddings(self, scope: nn.NameScope, x: str) -> str:
        """Return the input of the first block, given the embeddings. A Llama takes them as they are."""
        return x

    def rotaries(self, scope: nn.NameScope, positions: str) -> list[nn.Rotary]:
        """Return the rotary embedding of each layer. A Llama's layers share one."""
        config = self.config
        rope = config.rope_parameters
        rotary = nn.Rotary(scope.graph, rope, positions, head_size=config.head_size, context=config.context)
        return [rotary] * config.num_hidden_layers

    def final_norm(self, scope: nn.NameScope) -> nn.RMSNorm:
        """Return the norm that follows the last block."""
        return nn.RMSNorm(scope / "norm", self.config.hidden_size, self.config.rms_norm_eps)

    def logits(self, scope: nn.NameScope, x: str, embedding: nn.TokenEmbedding) -> str:
        """Return the logits, given the output of the last block."""
        return embedding.logits(self.final_norm(scope)(x))

    def _layers_kept_at_int8(self) -> list[str]:
        """Return the projections that keep 8 bits in an int4 model: those that lose most, up to a share of all."""
        config = self.config
        layers = range(config.num_hidden_layers)
        qkv_width = config.query_size + 2 * config.key_size
        qkv_projections = [(f"layers.{layer}.{self.qkv_projection}", qkv_width) for layer in layers]
        down_projections = [(f"layers.{layer}.{self.down_projection}", config.mlp_size) for layer in reversed(layers)]
        return self._within_share(_SHARE_KEPT_AT_INT8, [*down_projections[:2], *qkv_projections, *down_projections[2:]])

    def _layers_kept_at_int8_on_a_cpu(self, scope: nn.NameScope) -> list[str]:
        """Return the projections that keep 8 bits in a CPU's int4 model. They are chosen by reading the weights.

        The values lose more than the queries and the keys. The MLPs that lose most are the few that write massive
        activations, and those have weights that stand far out.
        """
        config = self.config
        layers = range(config.num_hidden_layers)

        def peak_of(name: str) -> float:
            if not scope.has(f"{name}.weight"):
                return 0.0
            weight = scope.read(f"{name}.weight", config.hidden_size, config.mlp_size)
            return float(np.abs(weight).max() / (np.abs(weight).mean() or 1))

        names = sorted((f"layers.{layer}.{self.down_projection}" for layer in layers), key=peak_of, reverse=True)
        down_projections = [(name, config.mlp_size) for name in names]
        if scope.has(f"layers.0.{_VALUE_PROJECTION}.weight"):
            values = [(f"layers.{layer}.{_VALUE_PROJECTION}", config.key_size) for layer in layers]
        else:
            qkv_width = config.query_size + 2 * config.key_size
            values = [(f"layers.{layer}.{self.qkv_projection}", qkv_width) for layer in layers]
        share = _SHARE_KEPT_BY_A_WIDE_MODEL if config.hidden_size >= _WIDE_HIDDEN_SIZE else _SHARE_KEPT_AT_INT8
        return self._within_share(share, [*down_projections[:3], *values, *down_projections[3:]])

    def _within_share(self, share: float, projections: list[tuple[str, int]]) -> list[str]:
        """Return the first of these projections that together have at most this share of the blocks' weights.

        Every projection has `hidden_size` on one side, so each comes with the width of its other side.
        """
        config = self.config
        block_width = 2 * config.query_size + 2 * config.key_size + 3 * config.mlp_size
        budget = share * config.num_hidden_layers * block_width
        kept = []
        for name, width in projections:
            if width <= budget:
                budget -= width
                kept.append(name)
        return kept


def build(checkpoint: nn.Checkpoint) -> None:
    """Write a causal language model. As in transformers, the checkpoint's `model_type` says whose layers it has."""
    model = checkpoint.language_model(checkpoint.config)
    checkpoint.ignore("rotary_emb.inv_freq")
    if model.config.tie_word_embeddings:
        checkpoint.ignore("lm_head.")
    with checkpoint.graph(nn.DECODER, nn.DECODER_OPSET) as root:
        model.write(root / "model", root / "lm_head")


def build_embedder(checkpoint: nn.Checkpoint) -> None:
    """Write a language model without its output layer. Such a checkpoint may lack the prefix `model`."""
    model = checkpoint.language_model(checkpoint.config)
    if not isinstance(model, Model):
        raise checkpoint.unsupported(f"the family {checkpoint.config['model_type']} builds no embedding model")
    checkpoint.ignore("rotary_emb.inv_freq", "lm_head.")
    with checkpoint.graph(opset=nn.DECODER_OPSET) as root:
        model.write_encoder(root if root.has("norm.weight") else root / "model")


def _is_plain_and_causal(config: Mapping[str, Any]) -> bool:
    """Return whether an embedding model runs its family's own layers. Some bring code that makes them see ahead."""
    sees_ahead = config.get("use_bidirectional_attention") or config.get("is_causal") is False
    return not sees_ahead and "auto_map" not in config


EMBEDDER = nn.Architecture(
    "embed", build_embedder, weight_precisions=nn.ENCODER_PRECISIONS, fits=_is_plain_and_causal, yields_to_onnx=True
)
"""The architecture of any such family's checkpoints that have no output layer."""

CAUSAL_LM = nn.Architecture(
    "generate",
    build,
    version=4,
    weight_precisions=nn.WEIGHT_PRECISIONS,
    cpu_roles=(nn.DECODER,),
    alternatives=(EMBEDDER,),
)
"""The architecture of any family whose checkpoints keep a language model under `model` and `lm_head`."""

FAMILY = nn.Family(
    "llama",
    {"LlamaForCausalLM": CAUSAL_LM, "LlamaModel": EMBEDDER},
    language_model=Model,
    default_context=Config.default_context,
)
