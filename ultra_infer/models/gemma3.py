"""Gemma 3 (Gemma Team, 2025): a decoder with five local layers, which see a sliding window, before each global one.

Local and global layers have rotary positions of different bases. Attention and the MLP have a norm both before and
after them, and each query head and key head has one too.

Of the models that also see, only the language model is built, so they take no pictures.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import pydantic
from pydantic import PositiveFloat, PositiveInt

from ultra_infer import nn
from ultra_infer.models import llama

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
"""What transformers calls the two kinds of layer."""


class Config(llama.Config):
    """The config.json of a Gemma 3, or its `text_config`, which leaves out any size that has its default."""

    default_context: ClassVar[int] = 131072
    unimplemented_keys = llama.UNIMPLEMENTED_KEYS

    vocab_size: PositiveInt = 262208
    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_hidden_layers: PositiveInt = 26
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_activation: nn.Activation = "gelu_pytorch_tanh"
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: PositiveInt | None = 4096
    sliding_window_pattern: PositiveInt = 6
    """One in this many layers is global, where `layer_types` does not say which are."""
    local_rope_parameters: nn.RopeParameters
    """The rotary settings of the local layers. `rope_parameters` are those of the global ones."""
    rope_local_base_freq: PositiveFloat = 10_000.0
    final_logit_softcapping: PositiveFloat | None = None
    tie_word_embeddings: bool = True
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    @classmethod
    def gather_rope_parameters(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Give each kind of layer its rotary settings. `rope_theta` and `rope_scaling` are for the global ones."""
        by_layer_type = values.get("rope_parameters") or {}
        if not isinstance(by_layer_type, Mapping) or not set(by_layer_type) <= {_LOCAL, _GLOBAL}:
            raise ValueError(f"rope_parameters must have its settings under {_GLOBAL} and {_LOCAL}")
        global_values = {**values, "rope_parameters": by_layer_type.get(_GLOBAL)}
        local_values = {"rope_theta": values.get("rope_local_base_freq"), "rope_parameters": by_layer_type.get(_LOCAL)}
        gathered = nn.RopeParameters.gather(global_values, default_theta=1_000_000.0)
        gathered["local_rope_parameters"] = nn.RopeParameters.gather(local_values)["rope_parameters"]
        return gathered

    @property
    def activation(self) -> nn.Activation:
        """The activation of the MLP's gate, which makes it a GeGLU."""
        return self.hidden_activation

    @property
    def attention_scale(self) -> float:
        """The factor on attention's scores, which need not follow from the head size."""
        return 1 / math.sqrt(self.query_pre_attn_scalar)

    def is_local(self, layer: int) -> bool:
        """Return whether this layer sees only a sliding window."""
        if self.layer_types:
            return self.layer_types[layer] == _LOCAL
        return (layer + 1) % self.sliding_window_pattern != 0

    def attention_window(self, layer: int) -> int | None:
        """Return the window for a local layer, and None for a global one."""
        return self.sliding_window if self.is_local(layer) else None


def _norm(scope: nn.NameScope, size: int, config: llama.Config) -> nn.RMSNorm:
    """Return Gemma's RMS norm, whose weights are stored as their difference from one."""
    return nn.RMSNorm(scope, size, config.rms_norm_eps, weight_offset=1.0)


class Attention(llama.Attention):
    """Llama's attention, with `q_norm` and `k_norm` before the rotation."""

    def __init__(self, scope: nn.NameScope, config: llama.Config, layer: int) -> None:
        super().__init__(scope, config, layer)
        self.q_norm = nn.HeadNorm(_norm(scope / "q_norm", config.head_size, config), self.heads)
        self.k_norm = nn.HeadNorm(_norm(scope / "k_norm", config.head_size, config), self.key_heads)

    def __call__(self, x: str, rotary: nn.Rotary, cache: llama.Cache) -> str:
        mask = cache.causal_mask(self.window)
        query, key, value = self.qkv_proj(x)
        query = rotary(self.scope, self.q_norm(query), heads=self.heads)
        key = rotary(self.scope, self.k_norm(key), heads=self.key_heads)
        attended = cache.attend(self.scope, self.layer, query, key, value, mask, heads=self.heads, scale=self.scale)
        return self.o_proj(attended)


class Block(llama.Block):
    """Attention and then the MLP, each between two norms and with a residual connection around the three."""

    def __init__(self, scope: nn.NameScope, config: llama.Config, layer: int) -> None:
        size = config.hidden_size
        self.scope = scope
        self.input_layernorm = _norm(scope / "input_layernorm", size, config)
        self.self_attn = Attention(scope / "self_attn", config, layer)
        self.post_attention_layernorm = _norm(scope / "post_attention_layernorm", size, config)
        self.pre_feedforward_layernorm = _norm(scope / "pre_feedforward_layernorm", size, config)
        self.mlp = llama.MLP(scope / "mlp", config)
        self.post_feedforward_layernorm = _norm(scope / "post_feedforward_layernorm", size, config)

    def __call__(self, x: str, rotary: nn.Rotary, cache: llama.Cache) -> str:
        attended = self.self_attn(self.input_layernorm(x), rotary, cache)
        x = self.scope.op("Add", x, self.post_attention_layernorm(attended))
        transformed = self.mlp(self.pre_feedforward_layernorm(x))
        return self.scope.op("Add", x, self.post_feedforward_layernorm(transformed))


class Model(llama.Model):
    """Scaled embeddings, a stack of local and global blocks, a last norm, and the output layer."""

    config_class = Config
    block_class = Block
    config: Config

    def scale_embeddings(self, scope: nn.NameScope, x: str) -> str:
        """Multiply the embeddings by the root of their size."""
        return scope.op("Mul", x, math.sqrt(self.config.hidden_size))

    def rotaries(self, scope: nn.NameScope, positions: str) -> list[nn.Rotary]:
        """Return one rotary embedding for the local layers, and another for the global ones."""
        config = self.config

        @functools.cache  # The layers of one kind share their tables, and a kind that no layer has gets none.
        def rotary(is_local: bool) -> nn.Rotary:
            rope = config.local_rope_parameters if is_local else config.rope_parameters
            return nn.Rotary(scope.graph, rope, positions, head_size=config.head_size, context=config.context)

        return [rotary(config.is_local(layer)) for layer in range(config.num_hidden_layers)]

    def final_norm(self, scope: nn.NameScope) -> nn.RMSNorm:
        """Return the norm that follows the last block."""
        return _norm(scope / "norm", self.config.hidden_size, self.config)

    def logits(self, scope: nn.NameScope, x: str, embedding: nn.TokenEmbedding) -> str:
        """Return the logits, which tanh keeps below `final_logit_softcapping` if that is set."""
        logits = super().logits(scope, x, embedding)
        cap = self.config.final_logit_softcapping
        if cap is None:
            return logits
        return scope.op("Mul", scope.op("Tanh", scope.op("Div", logits, cap)), cap)


class MultimodalConfig(nn.Config):
    """The config.json of a Gemma 3 that also sees. The keys about pictures play no part in its language model."""

    unimplemented_keys = ("quantization_config",)

    text_config: dict[str, Any] = pydantic.Field(default_factory=dict)
    tie_word_embeddings: bool = True


def build_language_model(checkpoint: nn.Checkpoint) -> None:
    """Write the language model of a checkpoint that also has a vision encoder."""
    config = checkpoint.parse(MultimodalConfig)
    # This class of transformers ties the output layer by its own key, and never caps the logits.
    overrides = {"tie_word_embeddings": config.tie_word_embeddings, "final_logit_softcapping": None}
    model = Model(checkpoint.parse(Config, config.text_config | overrides))
    checkpoint.ignore("vision_tower.", "multi_modal_projector.")
    with checkpoint.graph(nn.DECODER, nn.DECODER_OPSET) as root:
        model.write(root / "language_model" / "model", root / "language_model" / "lm_head")


_LANGUAGE_MODEL_ALONE = nn.Architecture(
    "generate", build_language_model, weight_precisions=nn.WEIGHT_PRECISIONS, cpu_roles=(nn.DECODER,)
)

FAMILY = nn.Family(
    "gemma3_text",
    {"Gemma3ForCausalLM": llama.CAUSAL_LM, "Gemma3ForConditionalGeneration": _LANGUAGE_MODEL_ALONE},
    language_model=Model,
    default_context=Config.default_context,
)
