"""DINOv2 (Oquab et al., 2023): a ViT whose residual branches are scaled, and which takes pictures of any size."""

import math
from typing import Self

import numpy as np
import pydantic
from pydantic import PositiveFloat, PositiveInt

from ultra_infer import nn
from ultra_infer.models import vit

_GATED_WIDTH_MULTIPLE = 8


class Config(nn.Config):
    """The config.json of a DINOv2. The defaults are those of its base size."""

    unimplemented_keys = frozenset({"auto_map", "quantization_config"})

    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    mlp_ratio: PositiveFloat = 4
    hidden_act: nn.Activation = "gelu"
    layer_norm_eps: PositiveFloat = 1e-6
    image_size: PositiveInt = 224
    """The size that its positions were learned for."""
    patch_size: PositiveInt = 14
    num_channels: PositiveInt = 3
    qkv_bias: bool = True
    use_swiglu_ffn: bool = False

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self


class Embeddings:
    """The class token and a projection of each patch. The patches' learned positions are stretched to the picture."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        patch = (config.patch_size, config.patch_size)
        self.scope = scope
        self.config = config
        self.projection = nn.Conv2d(
            scope / "patch_embeddings.projection", config.num_channels, config.hidden_size, patch, stride=patch
        )

    def __call__(self, pixels: str) -> str:
        scope = self.scope
        size = self.config.hidden_size
        side = self.config.image_size // self.config.patch_size
        positions = scope.read("position_embeddings", 1, 1 + side * side, size)
        learned_grid = scope.weight("positions", positions[:, 1:].reshape(1, side, side, size).transpose(0, 3, 1, 2))
        class_token = scope.weight("class_token", scope.read("cls_token", 1, 1, size) + positions[:, :1])

        patches = self.projection(pixels)
        grid_shape = scope.op("Concat", [1, size], scope.op("Shape", patches, start=2), axis=0)
        grid = scope.op("Resize", learned_grid, None, None, grid_shape, mode="cubic")
        cells = nn.cells_of(scope, scope.op("Add", patches, grid), size)
        rows = scope.op("Concat", scope.op("Shape", pixels, end=1), [1, size], axis=0)
        return scope.op("Concat", scope.op("Expand", class_token, rows), cells, axis=1)


class GatedMLP:
    """SwiGLU (Shazeer, 2020), which the giant size has. One matrix holds both the gate and what it lets through."""

    def __init__(self, scope: nn.NameScope, size: int, ungated_width: int) -> None:
        self.scope = scope
        self.width = math.ceil(ungated_width * 2 // 3 / _GATED_WIDTH_MULTIPLE) * _GATED_WIDTH_MULTIPLE
        self.weights_in = nn.Linear(scope / "weights_in", size, 2 * self.width)
        self.weights_out = nn.Linear(scope / "weights_out", self.width, size)

    def __call__(self, x: str) -> str:
        both = self.weights_in(x)
        with self.scope.naming():
            gate, up = self.scope.graph.op_n(2, "Split", both, [self.width, self.width], axis=-1)
        return self.weights_out(self.scope.op("Mul", nn.activate(self.scope, "silu", gate), up))


class Block:
    """Attention and then the MLP, each with a norm before it, and a learned scale before its residual sum."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        size = config.hidden_size
        width = int(size * config.mlp_ratio)
        self.scope = scope
        self.size = size
        self.norm1 = nn.LayerNorm(scope / "norm1", size, config.layer_norm_eps)
        self.attention = vit.Attention(scope / "attention", size, config.num_attention_heads, bias=config.qkv_bias)
        self.norm2 = nn.LayerNorm(scope / "norm2", size, config.layer_norm_eps)
        self.mlp: GatedMLP | nn.MLP = nn.MLP(scope / "mlp", size, width, config.hidden_act)
        if config.use_swiglu_ffn:
            self.mlp = GatedMLP(scope / "mlp", size, width)

    def __call__(self, x: str) -> str:
        x = self.scope.op("Add", self._scaled("layer_scale1", self.attention(self.norm1(x))), x)
        return self.scope.op("Add", self._scaled("layer_scale2", self.mlp(self.norm2(x))), x)

    def _scaled(self, name: str, x: str) -> str:
        scope = self.scope / name
        return scope.op("Mul", x, scope.weight("lambda1", scope.read("lambda1", self.size)))


def encode(scope: nn.NameScope, config: Config) -> str:
    """Add the graph's input, and return the last state of the class token and of each patch."""
    pixels = scope.graph.input("pixel_values", np.float32, ["batch", config.num_channels, "height", "width"])
    x = Embeddings(scope / "embeddings", config)(pixels)
    for layer in range(config.num_hidden_layers):
        x = Block(scope / "encoder.layer" / layer, config)(x)
    return nn.LayerNorm(scope / "layernorm", config.hidden_size, config.layer_norm_eps)(x)


def build_embedder(checkpoint: nn.Checkpoint) -> None:
    """Write the bare encoder."""
    config = checkpoint.parse(Config)
    checkpoint.ignore("mask_token")
    with checkpoint.graph() as root:
        root.graph.output(
            encode(root, config), "last_hidden_state", np.float32, ["batch", "tokens", config.hidden_size]
        )


def build_classifier(checkpoint: nn.Checkpoint) -> None:
    """Write an image classifier, which is a linear layer on the class token and the mean of the patches."""
    config = checkpoint.parse(Config)
    classes = len(checkpoint.labels)
    checkpoint.ignore("mask_token")
    with checkpoint.graph() as root:
        states = encode(root / "dinov2", config)
        patches = root.op("Slice", states, [1], [np.iinfo(np.int32).max], [1])
        mean_patch = root.op("ReduceMean", patches, axes=[1], keepdims=0)
        features = root.op("Concat", root.op("Gather", states, 0, axis=1), mean_patch, axis=1)
        logits = nn.Linear(root / "classifier", 2 * config.hidden_size, classes)(features)
        root.graph.output(logits, "logits", np.float32, ["batch", classes])


FAMILY = nn.Family(
    "dinov2",
    {
        "Dinov2Model": nn.Architecture("embed_image", build_embedder, fits=Config.accepts, yields_to_onnx=True),
        "Dinov2ForImageClassification": nn.Architecture("classify", build_classifier, fits=Config.accepts),
    },
    image_processor="Bit",
)
