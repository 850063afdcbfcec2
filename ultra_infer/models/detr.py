"""DETR (Carion et al., 2020) on a ResNet with timm's names, as the original checkpoints have it."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from ultra_infer.base.settings import StrictModel
from ultra_infer.graph import GraphBuilder
from ultra_infer.models.architecture import Architecture
from ultra_infer.models.checkpoint import Weights
from ultra_infer.models.layers import Activation, activate, convolve, layer_norm, linear, self_attention
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import labels_of, parse_config

_DEPTHS = {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3)}
_BACKBONE = "model.backbone.conv_encoder.model"
_TRAINING = ("_cost", "_coefficient", "_layerdrop", "_std", "auxiliary_loss", "use_pretrained_backbone")


class DetrConfig(StrictModel):
    backbone: Literal["resnet50", "resnet101"] = "resnet50"
    d_model: PositiveInt = 256
    num_queries: PositiveInt = 100
    encoder_layers: PositiveInt = 6
    encoder_attention_heads: PositiveInt = 8
    encoder_ffn_dim: PositiveInt = 2048
    decoder_layers: PositiveInt = 6
    decoder_attention_heads: PositiveInt = 8
    decoder_ffn_dim: PositiveInt = 2048
    activation_function: Activation = "relu"
    position_embedding_type: Literal["sine"] = "sine"
    dilation: Literal[False] = False
    scale_embedding: Literal[False] = False
    use_timm_backbone: Literal[True] = True
    backbone_config: None = None
    num_channels: Literal[3] = 3
    is_encoder_decoder: bool = True
    # The model reads none of these.
    max_position_embeddings: Any = None
    num_hidden_layers: Any = None
    backbone_kwargs: Any = None


class Detr:
    def __init__(self, g: GraphBuilder, weights: Weights, config: DetrConfig) -> None:
        self.g, self.weights, self.config, self.size = g, weights, config, config.d_model

    def write(self, classes: int) -> None:
        g, config, size = self.g, self.config, self.size
        x = self.backbone(g.input("pixel_values", np.float32, ["batch", 3, "height", "width"]))
        with g.scope(name := "model.input_projection"):
            filters = g.weight("weight", self.weights.get(f"{name}.weight", size, 2048, 1, 1))
            x = g.op("Conv", x, filters, g.weight("bias", self.weights.get(f"{name}.bias", size)), kernel_shape=[1, 1])
        places = self.positions(x)
        memory = g.op("Transpose", g.op("Reshape", x, [0, size, -1]), perm=[0, 2, 1])
        for name in (f"model.encoder.layers.{index}" for index in range(config.encoder_layers)):
            placed = g.op("Add", memory, places)
            memory = self.attend(f"{name}.self_attn", memory, placed, placed, memory, config.encoder_attention_heads)
            memory = self.feed_forward(name, memory, config.encoder_ffn_dim)
        queries = g.weight(
            "queries", self.weights.get("model.query_position_embeddings.weight", config.num_queries, size)
        )
        x = g.op("Expand", 0.0, g.op("Concat", g.op("Shape", memory, end=1), [config.num_queries, size], axis=0))
        keys, heads = g.op("Add", memory, places), config.decoder_attention_heads
        for name in (f"model.decoder.layers.{index}" for index in range(config.decoder_layers)):
            placed = g.op("Add", x, queries)
            x = self.attend(f"{name}.self_attn", x, placed, placed, x, heads)
            x = self.attend(f"{name}.encoder_attn", x, g.op("Add", x, queries), keys, memory, heads)
            x = self.feed_forward(name, x, config.decoder_ffn_dim)
        x = self.norm("model.decoder.layernorm", x)
        logits = self.linear("class_labels_classifier", x, size, classes + 1)
        for index in range(2):
            x = g.op("Relu", self.linear(f"bbox_predictor.layers.{index}", x, size, size))
        boxes = g.op("Sigmoid", self.linear("bbox_predictor.layers.2", x, size, 4))
        g.output(logits, "logits", np.float32, ["batch", config.num_queries, classes + 1])
        g.output(boxes, "pred_boxes", np.float32, ["batch", config.num_queries, 4])

    def backbone(self, x: str) -> str:
        def layer(at: str, names: tuple[str, str], x: str, *sizes: int, then: Activation | None = "relu") -> str:
            return convolve(self.g, self.weights, f"{_BACKBONE}.{at}", names, x, *sizes, then=then)

        x, width = layer("", ("conv1", "bn1"), x, 3, 64, 7, 2), 64
        x = self.g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, depth in enumerate(_DEPTHS[self.config.backbone]):
            for index in range(depth):
                at, narrow, stride = f"layer{stage + 1}.{index}.", 64 << stage, 2 if stage and not index else 1
                y = layer(at, ("conv1", "bn1"), x, width, narrow, 1, 1)
                y = layer(at, ("conv2", "bn2"), y, narrow, narrow, 3, stride)
                y = layer(at, ("conv3", "bn3"), y, narrow, 4 * narrow, 1, 1, then=None)
                if not index:
                    x = layer(at, ("downsample.0", "downsample.1"), x, width, 4 * narrow, 1, stride, then=None)
                x, width = self.g.op("Relu", self.g.op("Add", y, x)), 4 * narrow
        return x

    def positions(self, features: str) -> str:
        """[cells, size]: waves of the row, and then of the column, each as a share of its side."""
        g, half = self.g, self.size // 2
        rates = math.tau / 10000 ** (np.arange(half) // 2 * 2 / half)
        phases, angles = np.arange(self.size) % 2 * math.pi / 2, []
        for axis, spread in ((2, [1, 2]), (3, [0, 2])):
            side = g.op("Cast", g.op("Gather", g.op("Shape", features), axis), to=1)
            shares = g.op("Div", g.op("Range", 1.0, g.op("Add", side, 1.0), 1.0), side)
            own = np.pad(rates, (0, half) if axis == 2 else (half, 0)).astype(np.float32)
            angles.append(g.op("Mul", g.op("Unsqueeze", shares, spread), own))
        return g.op(
            "Reshape", g.op("Sin", g.op("Add", g.op("Add", *angles), phases.astype(np.float32))), [-1, self.size]
        )

    def attend(self, name: str, x: str, query: str, key: str, value: str, heads: int) -> str:
        sources = {"q": query, "k": key, "v": value}
        parts = [self.linear(f"{name}.{part}_proj", source, self.size, self.size) for part, source in sources.items()]
        with self.g.scope(name):
            y = self_attention(self.g, parts, 0, self.size, heads)
        y = self.linear(f"{name}.out_proj", y, self.size, self.size)
        return self.norm(f"{name}_layer_norm", self.g.op("Add", y, x))

    def feed_forward(self, name: str, x: str, wide: int) -> str:
        y = activate(self.g, self.config.activation_function, self.linear(f"{name}.fc1", x, self.size, wide))
        return self.norm(
            f"{name}.final_layer_norm", self.g.op("Add", self.linear(f"{name}.fc2", y, wide, self.size), x)
        )

    def linear(self, name: str, x: str, size_in: int, size_out: int) -> str:
        return linear(self.g, self.weights, name, x, size_in, size_out)

    def norm(self, name: str, x: str) -> str:
        return layer_norm(self.g, self.weights, name, x, self.size, 1e-5)


def _fits(folder: ModelFolder) -> bool:
    values = folder.json("config.json")
    return values.get("backbone") in _DEPTHS and not (values.get("dilation") or values.get("backbone_config"))


def build(folder: ModelFolder, output: Path, precision: str | None) -> None:
    values = {key: value for key, value in folder.json("config.json").items() if not key.endswith(_TRAINING)}
    config, weights = parse_config(DetrConfig, values, f"config.json of {folder.name}"), Weights(folder)
    with GraphBuilder(output / "model.onnx") as g, weights.converting("num_batches_tracked"):
        Detr(g, weights, config).write(len(labels_of(values)))


ARCHITECTURES = {"DetrForObjectDetection": Architecture("detect", build, fits=_fits)}
