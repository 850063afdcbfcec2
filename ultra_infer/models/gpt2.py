"""GPT-2 (Radford et al., 2019): a pre-norm decoder with learned positions, multi-head attention and a plain MLP.

Its fully connected layers are transformers' Conv1D, which has a bias and stores its matrix transposed.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import pydantic
from pydantic import PositiveFloat, PositiveInt

from ultra_infer import nn
from ultra_infer.models import llama

_OUTLIER_FEATURES = 16

_OTHER_NAMES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
"""transformers also reads four sizes under the names that other families give them, and those win."""


class Config(nn.Config):
    """The config.json of a GPT-2."""

    default_context: ClassVar[int] = 1024
    unimplemented_keys = llama.UNIMPLEMENTED_KEYS | {"sliding_window", "layer_types", *_OTHER_NAMES}

    vocab_size: PositiveInt = 50257
    n_positions: PositiveInt = default_context
    n_embd: PositiveInt = 768
    n_layer: PositiveInt = 12
    n_head: PositiveInt = 12
    n_inner: PositiveInt | None = None
    activation_function: nn.Activation = "gelu_new"
    layer_norm_epsilon: PositiveFloat = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    reorder_and_upcast_attn: bool = False
    """This only keeps attention in float32 while a model is trained in float16."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _use_own_names(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        own = {key: value for key, value in values.items() if key not in _OTHER_NAMES}
        return own | {_OTHER_NAMES[key]: value for key, value in values.items() if key in _OTHER_NAMES}

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.n_embd % self.n_head:
            raise ValueError("n_head must divide n_embd")
        return self

    @property
    def hidden_size(self) -> int:
        """The width of the residual stream."""
        return self.n_embd

    @property
    def head_size(self) -> int:
        """The width of one head."""
        return self.n_embd // self.n_head

    @property
    def mlp_size(self) -> int:
        """The width of the MLP's hidden layer."""
        return self.n_inner or 4 * self.n_embd

    def attention_scale(self, layer: int) -> float:
        """Return the factor on this layer's attention scores."""
        scale = 1 / math.sqrt(self.head_size) if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale


class Attention:
    """Causal multi-head attention."""

    def __init__(self, scope: nn.NameScope, config: Config, layer: int) -> None:
        size = config.n_embd
        self.scope = scope
        self.layer = layer
        self.heads = config.n_head
        self.scale = config.attention_scale(layer)
        widths = {"query": size, "key": size, "value": size}
        self.c_attn = nn.FusedProjection(scope, size, widths, bias=True, stored_as="c_attn", transposed=True)
        self.c_proj = nn.Projection(scope / "c_proj", size, size, bias=True, transposed=True)

    def __call__(self, x: str, cache: nn.AttentionCache) -> str:
        mask = cache.causal_mask()
        query, key, value = self.c_attn(x)
        attended = cache.attend(self.scope, self.layer, query, key, value, mask, heads=self.heads, scale=self.scale)
        return self.c_proj(attended)


class MLP:
    """Two fully connected layers with an activation between them."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        self.scope = scope
        self.activation = config.activation_function
        self.c_fc = nn.Projection(scope / "c_fc", config.n_embd, config.mlp_size, bias=True, transposed=True)
        self.c_proj = nn.Projection(scope / "c_proj", config.mlp_size, config.n_embd, bias=True, transposed=True)

    def __call__(self, x: str) -> str:
        return self.c_proj(nn.activate(self.scope, self.activation, self.c_fc(x)))


class Block:
    """Attention and then the MLP, each with a norm before it and a residual connection around it."""

    def __init__(self, scope: nn.NameScope, config: Config, layer: int) -> None:
        self.scope = scope
        self.ln_1 = nn.LayerNorm(scope / "ln_1", config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(scope / "attn", config, layer)
        self.ln_2 = nn.LayerNorm(scope / "ln_2", config.n_embd, config.layer_norm_epsilon)
        self.mlp = MLP(scope / "mlp", config)

    def __call__(self, x: str, cache: nn.AttentionCache) -> str:
        x = self.scope.op("Add", x, self.attn(self.ln_1(x), cache))
        return self.scope.op("Add", x, self.mlp(self.ln_2(x)))


class Model(nn.LanguageModel):
    """Token and position embeddings, a stack of blocks, a last norm, and the output layer."""

    config_class = Config
    config: Config

    def write(self, scope: nn.NameScope, head_scope: nn.NameScope, *, with_images: bool = False) -> None:
        """Write one step of the decoder, from the new tokens and the cache to their logits and the longer cache."""
        config = self.config
        size = config.n_embd
        inputs = nn.DecoderInputs(scope.graph)
        cache = nn.AttentionCache(inputs, layers=config.n_layer, key_heads=config.n_head, head_size=config.head_size)
        wte = nn.TokenEmbedding(scope / "wte", head_scope, config.vocab_size, size, tied=config.tie_word_embeddings)
        ln_f = nn.LayerNorm(scope / "ln_f", size, config.layer_norm_epsilon)

        x = wte(inputs.token_ids)
        if with_images:
            x = inputs.insert_images(x, size)
        x = scope.op("Add", x, self._embed_positions(scope / "wpe", cache.positions))
        for layer in range(config.n_layer):
            block = Block(scope / "h" / layer, config, layer)
            x = block(x, cache)

        # The last norm makes a few features hundreds of times as large as the others.
        gains = np.abs(ln_f.scope.read("weight", size))
        outliers = np.argsort(-gains, kind="stable")[:_OUTLIER_FEATURES].tolist()
        logits = wte.logits(ln_f(inputs.wanted_tokens(x)), outliers)
        scope.graph.output(logits, "logits", np.float32, ["batch", "wanted", config.vocab_size])
        cache.write_outputs()

    def _embed_positions(self, scope: nn.NameScope, positions: str) -> str:
        """Look up the learned vector of each position. The table is small, so it stays in float32."""
        table = scope.weight("weight", scope.read("weight", self.config.n_positions, self.config.n_embd))
        return scope.op("Gather", table, positions)


def build(checkpoint: nn.Checkpoint) -> None:
    """Write the language model. The first checkpoints were saved without the prefix `transformer`."""
    model = Model(checkpoint.parse(Config))
    checkpoint.ignore(".attn.bias", ".attn.masked_bias")  # These hold the causal mask.
    with checkpoint.graph(nn.DECODER, nn.DECODER_OPSET) as root:
        scope = root if root.has("wpe.weight") else root / "transformer"
        model.write(scope, root / "lm_head")


_ARCHITECTURE = nn.Architecture("generate", build, weight_precisions=nn.WEIGHT_PRECISIONS, cpu_roles=(nn.DECODER,))

FAMILY = nn.Family(
    "gpt2", {"GPT2LMHeadModel": _ARCHITECTURE}, language_model=Model, default_context=Config.default_context
)
