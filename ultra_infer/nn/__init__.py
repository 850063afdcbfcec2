"""Layers that write ONNX, and all else that a model family is made of.

A layer is made with its place in the checkpoint and its sizes. Calling it adds its weights and nodes to the graph.
A tensor is passed around as its name, so every layer takes and returns strings. docs/families.md is the guide.
"""

from ultra_infer.nn.activations import Activation, activate
from ultra_infer.nn.attention import AttentionCache, attend
from ultra_infer.nn.checkpoint import Checkpoint
from ultra_infer.nn.config import Config
from ultra_infer.nn.cross_attention import CrossAttention
from ultra_infer.nn.decoder import (
    CONTEXT_KEY,
    DECODER,
    DECODER_OPSET,
    FIRST_LOGIT,
    IMAGE_ROWS,
    DecoderInputs,
    LanguageModel,
)
from ultra_infer.nn.encoder import ENCODER, ENCODER_PRECISIONS, TextInputs, UncachedAttention, self_attention
from ultra_infer.nn.family import Architecture, Family
from ultra_infer.nn.layers import (
    MLP,
    Conv2d,
    ConvBatchNorm,
    HeadNorm,
    LayerNorm,
    Linear,
    RMSNorm,
    cells_of,
    feature_map_of,
)
from ultra_infer.nn.name_scope import NameScope
from ultra_infer.nn.projections import WEIGHT_PRECISIONS, Embedding, FusedProjection, Projection, TokenEmbedding
from ultra_infer.nn.relative_positions import RelativePositionBias
from ultra_infer.nn.rotary import RopeParameters, Rotary
from ultra_infer.nn.tiling import VISION, Picture, Tiling

__all__ = [
    "CONTEXT_KEY",
    "DECODER",
    "DECODER_OPSET",
    "ENCODER",
    "ENCODER_PRECISIONS",
    "FIRST_LOGIT",
    "IMAGE_ROWS",
    "MLP",
    "VISION",
    "WEIGHT_PRECISIONS",
    "Activation",
    "Architecture",
    "AttentionCache",
    "Checkpoint",
    "Config",
    "Conv2d",
    "ConvBatchNorm",
    "CrossAttention",
    "DecoderInputs",
    "Embedding",
    "Family",
    "FusedProjection",
    "HeadNorm",
    "LanguageModel",
    "LayerNorm",
    "Linear",
    "NameScope",
    "Picture",
    "Projection",
    "RMSNorm",
    "RelativePositionBias",
    "RopeParameters",
    "Rotary",
    "TextInputs",
    "Tiling",
    "TokenEmbedding",
    "UncachedAttention",
    "activate",
    "attend",
    "cells_of",
    "feature_map_of",
    "self_attention",
]
