"""ResNet (He et al., 2015), as transformers lays it out."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
import pydantic
from pydantic import PositiveInt

from ultra_infer.base.settings import StrictModel
from ultra_infer.graph import GraphBuilder
from ultra_infer.models.architecture import Architecture
from ultra_infer.models.checkpoint import Weights
from ultra_infer.models.layers import Activation, activate, convolve, linear
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import labels_of, parse_config


class ResNetConfig(StrictModel):
    num_channels: PositiveInt = 3
    embedding_size: PositiveInt = 64
    hidden_sizes: list[PositiveInt] = pydantic.Field([256, 512, 1024, 2048], min_length=1)
    depths: list[PositiveInt] = pydantic.Field([3, 4, 6, 3])
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: Activation = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False
    # These choose what a backbone returns, and a classifier does not read them.
    out_features: list[str] | None = None
    out_indices: list[int] | None = None
    stage_names: list[str] | None = None

    @pydantic.model_validator(mode="after")
    def _one_depth_per_stage(self) -> Self:
        if len(self.depths) != len(self.hidden_sizes):
            raise ValueError("depths and hidden_sizes must have the same length")
        return self


class ResNet:
    """The backbone. `prefix` is where its weights are in the checkpoint."""

    def __init__(self, g: GraphBuilder, weights: Weights, config: ResNetConfig, prefix: str) -> None:
        self.g, self.weights, self.config, self.prefix = g, weights, config, prefix

    def __call__(self, x: str) -> str:
        config, width = self.config, self.config.embedding_size
        x = self.convolve(f"{self.prefix}.embedder.embedder", x, config.num_channels, width, 7, 2, config.hidden_act)
        x = self.g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, (size, depth) in enumerate(zip(config.hidden_sizes, config.depths, strict=True)):
            for index in range(depth):
                stride = 2 if index == 0 and (stage > 0 or config.downsample_in_first_stage) else 1
                x = self.block(f"{self.prefix}.encoder.stages.{stage}.layers.{index}", x, width, size, stride)
                width = size
        return x

    def block(self, name: str, x: str, size_in: int, size_out: int, stride: int) -> str:
        shortcut = x
        if size_in != size_out or stride != 1:
            shortcut = self.convolve(f"{name}.shortcut", x, size_in, size_out, 1, stride)
        if self.config.layer_type == "basic":
            layers = [(size_out, 3, stride), (size_out, 3, 1)]
        else:
            first, second = (stride, 1) if self.config.downsample_in_bottleneck else (1, stride)
            layers = [(size_out // 4, 1, first), (size_out // 4, 3, second), (size_out, 1, 1)]
        for index, (size, kernel, step) in enumerate(layers):
            # transformers applies hidden_act only after the sum; inside a block it is always ReLU.
            activation: Activation | None = "relu" if index < len(layers) - 1 else None
            x = self.convolve(f"{name}.layer.{index}", x, size_in, size, kernel, step, activation)
            size_in = size
        with self.g.scope(name):
            return activate(self.g, self.config.hidden_act, self.g.op("Add", x, shortcut))

    def convolve(
        self,
        name: str,
        x: str,
        size_in: int,
        size_out: int,
        kernel: int,
        stride: int,
        then: Activation | None = None,
    ) -> str:
        names = ("convolution", "normalization")
        return convolve(self.g, self.weights, f"{name}.", names, x, size_in, size_out, kernel, stride, then=then)


def build(folder: ModelFolder, output: Path, precision: str | None) -> None:
    values = folder.json("config.json")
    config, classes = (
        parse_config(ResNetConfig, values, f"config.json of {folder.name}"),
        len(labels_of(values)),
    )
    weights = Weights(folder)
    with GraphBuilder(output / "model.onnx") as g, weights.converting("num_batches_tracked"):
        x = g.input("pixel_values", np.float32, ["batch", config.num_channels, "height", "width"])
        x = ResNet(g, weights, config, "resnet")(x)
        x = g.op("Flatten", g.op("GlobalAveragePool", x))
        x = linear(g, weights, "classifier.1", x, config.hidden_sizes[-1], classes)
        g.output(x, "logits", np.float32, ["batch", classes])


ARCHITECTURES = {"ResNetForImageClassification": Architecture("classify", build)}
