"""Idefics3 (Laurençon et al., 2024), which SmolVLM is: a SigLIP encoder whose patches become a decoder's tokens."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from ultra_infer.base.settings import StrictModel
from ultra_infer.graph import GraphBuilder
from ultra_infer.models.architecture import Architecture
from ultra_infer.models.checkpoint import Weights
from ultra_infer.models.decoder import OPSET, WEIGHT_PRECISIONS, Decoder, DecoderConfig
from ultra_infer.models.layers import Activation, activate, layer_norm, linear, self_attention
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import parse_config


class VisionConfig(StrictModel):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    hidden_act: Activation = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6
    # Left from training: preprocessor_config.json has the sizes that count.
    use_base_siglip: bool = True
    size: Any = None
    max_image_size: Any = None


class TextConfig(DecoderConfig):
    # Left from the training code, which could also resample patches.
    use_resampler: Literal[False] = False
    qk_layer_norms: Literal[False] = False
    perceiver_config: Any = None
    pixel_shuffle_factor: int = 0
    neftune_noise_alpha: float = 0


class Idefics3Config(StrictModel):
    text_config: dict[str, Any]
    vision_config: dict[str, Any]
    scale_factor: PositiveInt = 2
    image_token_id: int = 128257
    tie_word_embeddings: bool = False
    vocab_size: int = 0


def build(folder: ModelFolder, output: Path, precision: str | None) -> None:
    source = f"config.json of {folder.name}"
    config = parse_config(Idefics3Config, folder.json("config.json"), source)
    tied = {"tie_word_embeddings": config.tie_word_embeddings}
    text = parse_config(TextConfig, {"model_type": "llama"} | config.text_config | tied, source)
    vision, weights = parse_config(VisionConfig, config.vision_config, source), Weights(folder)
    with weights.converting(*["lm_head."] * config.tie_word_embeddings):
        with GraphBuilder(output / "vision.onnx") as g:
            x = g.input("pixel_values", np.float32, [1, 3, vision.image_size, vision.image_size])
            x, tokens = _connect(
                g, weights, vision, _encode(g, weights, vision, x), config.scale_factor, text.hidden_size
            )
            g.output(x, "rows", np.float32, [1, tokens, text.hidden_size])
        with GraphBuilder(output / "decoder.onnx", OPSET) as g:
            Decoder(g, weights, text, "model.text_model", str(precision)).write(with_images=True)


def _encode(g: GraphBuilder, weights: Weights, config: VisionConfig, x: str) -> str:
    prefix, size, wide, patch = "model.vision_model", config.hidden_size, config.intermediate_size, config.patch_size
    tokens, epsilon = (config.image_size // patch) ** 2, config.layer_norm_eps
    with g.scope(name := f"{prefix}.embeddings"):
        filters = g.weight("weight", weights.get(f"{name}.patch_embedding.weight", size, 3, patch, patch))
        bias = g.weight("bias", weights.get(f"{name}.patch_embedding.bias", size))
        x = g.op("Conv", x, filters, bias, kernel_shape=[patch] * 2, strides=[patch] * 2)
        x = g.op("Transpose", g.op("Reshape", x, [0, size, tokens]), perm=[0, 2, 1])
        x = g.op("Add", x, g.weight("positions", weights.get(f"{name}.position_embedding.weight", tokens, size)))
    for index in range(config.num_hidden_layers):
        name = f"{prefix}.encoder.layers.{index}"
        y = layer_norm(g, weights, f"{name}.layer_norm1", x, size, epsilon)
        parts = [linear(g, weights, f"{name}.self_attn.{part}_proj", y, size, size) for part in "qkv"]
        with g.scope(f"{name}.self_attn"):
            y = self_attention(g, parts, tokens, size, config.num_attention_heads)
        x = g.op("Add", linear(g, weights, f"{name}.self_attn.out_proj", y, size, size), x)
        y = layer_norm(g, weights, f"{name}.layer_norm2", x, size, epsilon)
        y = activate(g, config.hidden_act, linear(g, weights, f"{name}.mlp.fc1", y, size, wide))
        x = g.op("Add", linear(g, weights, f"{name}.mlp.fc2", y, wide, size), x)
    return layer_norm(g, weights, f"{prefix}.post_layernorm", x, size, epsilon)


def _connect(
    g: GraphBuilder, weights: Weights, config: VisionConfig, x: str, scale: int, width: int
) -> tuple[str, int]:
    """Each square of `scale` patches a side becomes one token."""
    side, row = config.image_size // config.patch_size // scale, scale * config.hidden_size
    with g.scope("model.connector"):
        x = g.op("Transpose", g.op("Reshape", x, [side, scale, side, row]), perm=[0, 2, 1, 3])
        x = g.op("Reshape", x, [1, side * side, scale * row])
    return linear(
        g, weights, "model.connector.modality_projection.proj", x, scale * row, width, bias=False
    ), side * side


ARCHITECTURES = {
    "Idefics3ForConditionalGeneration": Architecture("generate", build, version=2, weight_precisions=WEIGHT_PRECISIONS)
}
