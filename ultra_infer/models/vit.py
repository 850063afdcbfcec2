"""The Vision Transformer (Dosovitskiy et al., 2020), as transformers lays it out."""

import math
from pathlib import Path
from typing import Self

import numpy as np
import pydantic
from pydantic import PositiveFloat, PositiveInt

from ultra_infer.base.settings import StrictModel
from ultra_infer.graph import GraphBuilder
from ultra_infer.models.architecture import Architecture
from ultra_infer.models.checkpoint import Weights
from ultra_infer.models.layers import Activation, activate, layer_norm, linear, self_attention
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import labels_of, parse_config


class ViTConfig(StrictModel):
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    intermediate_size: PositiveInt = 3072
    hidden_act: Activation = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] = 224
    patch_size: PositiveInt | tuple[PositiveInt, PositiveInt] = 16
    num_channels: PositiveInt = 3
    qkv_bias: bool = True
    # These belong to the masked-image decoder and the pooler, which a classifier does not have.
    encoder_stride: int = 16
    pooler_output_size: int | None = None
    pooler_act: str | None = None

    @pydantic.model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self


def build(folder: ModelFolder, output: Path, precision: str | None) -> None:
    values = folder.json("config.json")
    config, classes = parse_config(ViTConfig, values, f"config.json of {folder.name}"), len(labels_of(values))
    weights = Weights(folder)
    with GraphBuilder(output / "model.onnx") as g, weights.converting("vit.pooler.", "mask_token"):
        x = g.input("pixel_values", np.float32, ["batch", config.num_channels, *_pair(config.image_size)])
        x, tokens = _embed(g, weights, config, x)
        for index in range(config.num_hidden_layers):
            x = _layer(g, weights, config, f"vit.encoder.layer.{index}", x, tokens)
        x = g.op("Gather", x, 0, axis=1)
        x = layer_norm(g, weights, "vit.layernorm", x, config.hidden_size, config.layer_norm_eps)
        x = linear(g, weights, "classifier", x, config.hidden_size, classes)
        g.output(x, "logits", np.float32, ["batch", classes])


def _pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _embed(g: GraphBuilder, weights: Weights, config: ViTConfig, x: str) -> tuple[str, int]:
    """The class token and the patches, with their positions; and how many tokens that makes."""
    name, size, patch = "vit.embeddings", config.hidden_size, _pair(config.patch_size)
    patches = math.prod(side // step for side, step in zip(_pair(config.image_size), patch, strict=True))
    filters = weights.get(f"{name}.patch_embeddings.projection.weight", size, config.num_channels, *patch)
    bias = weights.get(f"{name}.patch_embeddings.projection.bias", size)
    # The class token is added together with its position, onto a row of zeros.
    positions = weights.get(f"{name}.position_embeddings", 1, patches + 1, size).copy()
    positions[:, :1] += weights.get(f"{name}.cls_token", 1, 1, size)
    with g.scope(name):
        x = g.op("Conv", x, g.weight("weight", filters), g.weight("bias", bias), kernel_shape=patch, strides=patch)
        x = g.op("Transpose", g.op("Reshape", x, [0, size, patches]), perm=[0, 2, 1])
        return g.op("Add", g.op("Pad", x, [0, 1, 0, 0, 0, 0]), g.weight("positions", positions)), patches + 1


def _layer(g: GraphBuilder, weights: Weights, config: ViTConfig, name: str, x: str, tokens: int) -> str:
    size, wide, epsilon = config.hidden_size, config.intermediate_size, config.layer_norm_eps
    y = layer_norm(g, weights, f"{name}.layernorm_before", x, size, epsilon)
    y = _attend(g, weights, config, f"{name}.attention.attention", y, tokens)
    y = linear(g, weights, f"{name}.attention.output.dense", y, size, size)
    with g.scope(name):
        x = g.op("Add", y, x)
    y = layer_norm(g, weights, f"{name}.layernorm_after", x, size, epsilon)
    y = linear(g, weights, f"{name}.intermediate.dense", y, size, wide)
    with g.scope(name):
        y = activate(g, config.hidden_act, y)
    y = linear(g, weights, f"{name}.output.dense", y, wide, size)
    with g.scope(name):
        return g.op("Add", y, x)


def _attend(g: GraphBuilder, weights: Weights, config: ViTConfig, name: str, x: str, tokens: int) -> str:
    size, heads = config.hidden_size, config.num_attention_heads
    parts = [linear(g, weights, f"{name}.{p}", x, size, size, config.qkv_bias) for p in ("query", "key", "value")]
    with g.scope(name):
        return self_attention(g, parts, tokens, size, heads)


ARCHITECTURES = {"ViTForImageClassification": Architecture("classify", build)}
