"""Granite (IBM, 2024): a Llama with the four multipliers of the maximal update parametrisation.

They scale the embeddings, attention's scores, what each layer adds to the residual stream, and the logits.

Granite 4 calls itself a hybrid, whose layers may be Mamba's and whose MLP may have experts beside it. Its dense models
have neither, and those are built.
"""

from collections.abc import Mapping
from typing import Any, Self

import pydantic
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from ultra_infer import nn
from ultra_infer.models import llama

_ATTENTION_LAYER_TYPES = ("attention", "full_attention")
"""What transformers 4 and transformers 5 call a hybrid's layer that has attention. Any other has Mamba."""


class Config(llama.Config):
    """The config.json of a Granite 3."""

    unimplemented_keys = llama.UNIMPLEMENTED_KEYS

    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    @property
    def attention_scale(self) -> float:
        """The factor on attention's scores, which takes the place of the usual one."""
        return self.attention_multiplier


class Block(llama.Block):
    """Llama's block, in which the results of attention and of the MLP are scaled before they are added."""

    def __init__(self, scope: nn.NameScope, config: Config, layer: int) -> None:
        super().__init__(scope, config, layer)
        self.residual_multiplier = config.residual_multiplier

    def __call__(self, x: str, rotary: nn.Rotary, cache: llama.Cache) -> str:
        x = self._add_scaled(x, self.self_attn(self.input_layernorm(x), rotary, cache))
        return self._add_scaled(x, self.mlp(self.post_attention_layernorm(x)))

    def _add_scaled(self, residual: str, update: str) -> str:
        return self.scope.op("Add", residual, self.scope.op("Mul", update, self.residual_multiplier))


class Model(llama.Model):
    """Llama's stack of blocks, with scaled embeddings and logits."""

    config_class = Config
    block_class = Block
    config: Config

    def scale_embeddings(self, scope: nn.NameScope, x: str) -> str:
        """Multiply the embeddings by `embedding_multiplier`."""
        return scope.op("Mul", x, self.config.embedding_multiplier)

    def logits(self, scope: nn.NameScope, x: str, embedding: nn.TokenEmbedding) -> str:
        """Divide Llama's logits by `logits_scaling`."""
        return scope.op("Div", super().logits(scope, x, embedding), self.config.logits_scaling)


class HybridConfig(Config):
    """The config.json of a Granite 4. The keys of Mamba and of the experts' router play no part in a dense one."""

    unimplemented_keys = llama.UNIMPLEMENTED_KEYS | {"layers_block_type"}

    shared_intermediate_size: PositiveInt = 1024
    num_local_experts: NonNegativeInt = 8
    position_embedding_type: str | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_mamba(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        layer_types = values.get("layer_types")  # Without this key, every layer is Mamba's.
        if not isinstance(layer_types, list) or any(kind not in _ATTENTION_LAYER_TYPES for kind in layer_types):
            raise ValueError("layer_types: it has Mamba layers, and only attention layers are built")
        return {**values, "layer_types": ["full_attention"] * len(layer_types)}

    @pydantic.model_validator(mode="after")
    def _refuse_experts(self) -> Self:
        if self.num_local_experts:
            raise ValueError(
                f"num_local_experts: it has {self.num_local_experts} experts, and only a dense MLP is built"
            )
        return self

    @property
    def mlp_size(self) -> int:
        """The width of the shared MLP. `intermediate_size` is that of an expert."""
        return self.shared_intermediate_size

    def has_rotary_positions(self, layer: int) -> bool:
        """Return whether the model has rotary positions. Otherwise it has none of any kind."""
        return self.position_embedding_type == "rope"


class SharedMLP(llama.MLP):
    """Llama's MLP, whose gate and up projections are stored as one matrix."""

    def __init__(self, scope: nn.NameScope, config: llama.Config) -> None:
        super().__init__(scope, config)
        widths = {"gate": config.mlp_size, "up": config.mlp_size}
        self.gate_up_proj = nn.FusedProjection(scope, config.hidden_size, widths, stored_as="input_linear")
        self.down_proj = nn.Projection(scope / "output_linear", config.mlp_size, config.hidden_size)


class HybridBlock(Block):
    """Granite's block, with the MLP that all tokens share."""

    def __init__(self, scope: nn.NameScope, config: Config, layer: int) -> None:
        super().__init__(scope, config, layer)
        self.mlp = SharedMLP(scope / "shared_mlp", config)


class HybridModel(Model):
    """Granite's stack of blocks, with those of Granite 4."""

    config_class = HybridConfig
    block_class = HybridBlock
    down_projection = "shared_mlp.output_linear"


FAMILY = nn.Family(
    "granite", {"GraniteForCausalLM": llama.CAUSAL_LM}, language_model=Model, default_context=Config.default_context
)
HYBRID_FAMILY = nn.Family(
    "granitemoehybrid",
    {"GraniteMoeHybridForCausalLM": llama.CAUSAL_LM},
    language_model=HybridModel,
    default_context=Config.default_context,
)
