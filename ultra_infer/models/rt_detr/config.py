"""The config.json of an RT-DETR."""

from typing import Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ultra_infer import nn
from ultra_infer.models import resnet


class BackboneConfig(resnet.Config):
    """The section `backbone_config`."""

    model_type: Literal["rt_detr_resnet"] = "rt_detr_resnet"
    downsample_in_first_stage: Literal[False] = False
    out_indices: list[int] = Field([2, 3, 4])
    """The stages, from 1, whose maps the encoder gets."""


class Config(nn.Config):
    """The keys that decide the graph. The defaults are those of the model with a ResNet-50."""

    unimplemented_keys = frozenset({"auto_map", "quantization_config"})

    backbone_config: dict[str, Any] | None = None
    backbone: None = None
    batch_norm_eps: float = Field(1e-5, ge=1e-5, le=1e-5)
    """Only this value is taken, since `nn.ConvBatchNorm` has no other."""
    layer_norm_eps: PositiveFloat = 1e-5
    is_encoder_decoder: bool = True

    encoder_hidden_dim: PositiveInt = Field(256, multiple_of=4)
    encoder_layers: NonNegativeInt = 1
    encoder_ffn_dim: PositiveInt = 1024
    encoder_attention_heads: PositiveInt = 8
    encode_proj_layers: list[NonNegativeInt] = Field([2])
    """The levels that go through a transformer."""
    positional_encoding_temperature: PositiveFloat = 10000
    encoder_activation_function: nn.Activation = "gelu"
    activation_function: nn.Activation = "silu"
    hidden_expansion: PositiveFloat = 1.0
    normalize_before: Literal[False] = False
    eval_size: Any = None
    """If this is set, transformers gives the encoder no positions."""

    d_model: PositiveInt = 256
    num_queries: PositiveInt = 300
    num_feature_levels: PositiveInt = 3
    decoder_layers: PositiveInt = 6
    decoder_ffn_dim: PositiveInt = 1024
    decoder_attention_heads: PositiveInt = 8
    decoder_n_points: PositiveInt = 4
    decoder_activation_function: nn.Activation = "relu"
    learn_initial_query: Literal[False] = False
    with_box_refine: Literal[True] = True
    use_focal_loss: Literal[True] = True

    @pydantic.model_validator(mode="after")
    def _check_levels(self) -> Self:
        levels = len((self.backbone_config or {}).get("out_indices") or BackboneConfig().out_indices)
        if self.num_feature_levels != levels or max(self.encode_proj_layers, default=0) >= levels:
            raise ValueError("num_feature_levels and encode_proj_layers must fit the backbone's out_indices")
        return self
