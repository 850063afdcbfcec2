"""ResNet (He et al., 2015), as transformers lays it out: a stem, stages of residual blocks, and a linear classifier."""

from typing import Literal, Self

import numpy as np
import pydantic
from pydantic import PositiveInt

from ultra_infer import nn

_BOTTLENECK_REDUCTION = 4


class Config(nn.Config):
    """The config.json of a ResNet. The defaults are ResNet-50."""

    num_channels: PositiveInt = 3
    embedding_size: PositiveInt = 64
    hidden_sizes: list[PositiveInt] = pydantic.Field([256, 512, 1024, 2048], min_length=1)
    depths: list[PositiveInt] = pydantic.Field([3, 4, 6, 3])
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: nn.Activation = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False
    # These choose what a backbone returns, and a classifier does not read them.
    out_features: list[str] | None = None
    out_indices: list[int] | None = None
    stage_names: list[str] | None = None

    @pydantic.model_validator(mode="after")
    def _check_one_depth_per_stage(self) -> Self:
        if len(self.depths) != len(self.hidden_sizes):
            raise ValueError("depths and hidden_sizes must have the same length")
        return self


def conv_layer(
    scope: nn.NameScope,
    in_channels: int,
    out_channels: int,
    *,
    kernel: int,
    stride: int = 1,
    activation: nn.Activation | None = None,
) -> nn.ConvBatchNorm:
    """Return the layer whose weights transformers keeps under `convolution` and `normalization`."""
    return nn.ConvBatchNorm(
        scope.with_weights_of("convolution"),
        scope / "normalization",
        in_channels,
        out_channels,
        kernel=kernel,
        stride=stride,
        activation=activation,
    )


def basic_layers(scope: nn.NameScope, in_channels: int, out_channels: int, stride: int) -> list[nn.ConvBatchNorm]:
    """Return the two 3x3 convolutions of a block of ResNet-18 or ResNet-34."""
    return [
        conv_layer(scope / 0, in_channels, out_channels, kernel=3, stride=stride, activation="relu"),
        conv_layer(scope / 1, out_channels, out_channels, kernel=3),
    ]


def bottleneck_layers(
    scope: nn.NameScope, in_channels: int, out_channels: int, stride: int, downsample_first: bool
) -> list[nn.ConvBatchNorm]:
    """Return the convolutions of a deeper ResNet's block: a 1x1 that narrows, a 3x3, and a 1x1 that widens."""
    width = out_channels // _BOTTLENECK_REDUCTION
    first_stride = stride if downsample_first else 1
    second_stride = 1 if downsample_first else stride
    return [
        conv_layer(scope / 0, in_channels, width, kernel=1, stride=first_stride, activation="relu"),
        conv_layer(scope / 1, width, width, kernel=3, stride=second_stride, activation="relu"),
        conv_layer(scope / 2, width, out_channels, kernel=1),
    ]


def block_layers(
    scope: nn.NameScope, config: Config, in_channels: int, out_channels: int, stride: int
) -> list[nn.ConvBatchNorm]:
    """Return a block's convolutions, of the kind that the config names."""
    if config.layer_type == "basic":
        return basic_layers(scope, in_channels, out_channels, stride)
    return bottleneck_layers(scope, in_channels, out_channels, stride, config.downsample_in_bottleneck)


class Block:
    """A few convolutions, whose result is added to their input.

    transformers applies `hidden_act` only after the sum. Between the convolutions there is always a ReLU.
    """

    def __init__(self, scope: nn.NameScope, config: Config, in_channels: int, out_channels: int, stride: int) -> None:
        self.scope = scope
        self.activation = config.hidden_act
        self.shortcut: nn.ConvBatchNorm | None = None
        if in_channels != out_channels or stride != 1:
            self.shortcut = conv_layer(scope / "shortcut", in_channels, out_channels, kernel=1, stride=stride)
        self.layers = block_layers(scope / "layer", config, in_channels, out_channels, stride)

    def __call__(self, x: str) -> str:
        residual = self.shortcut(x) if self.shortcut else x
        for layer in self.layers:
            x = layer(x)
        return nn.activate(self.scope, self.activation, self.scope.op("Add", x, residual))


class Model:
    """The backbone, from pixels to the last stage's feature map."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        self.graph = scope.graph
        channels = config.embedding_size
        self.stem = conv_layer(
            scope / "embedder.embedder", config.num_channels, channels, kernel=7, stride=2, activation=config.hidden_act
        )
        self.blocks = []
        for stage, (out_channels, depth) in enumerate(zip(config.hidden_sizes, config.depths, strict=True)):
            stage_scope = scope / "encoder.stages" / stage
            downsamples = stage > 0 or config.downsample_in_first_stage
            for index in range(depth):
                stride = 2 if downsamples and index == 0 else 1
                self.blocks.append(Block(stage_scope / "layers" / index, config, channels, out_channels, stride))
                channels = out_channels

    def __call__(self, pixels: str) -> str:
        x = self.graph.op("MaxPool", self.stem(pixels), kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
        for block in self.blocks:
            x = block(x)
        return x


def build(checkpoint: nn.Checkpoint) -> None:
    """Write an image classifier, which averages the backbone's features over the picture."""
    config = checkpoint.parse(Config)
    classes = len(checkpoint.labels)
    checkpoint.ignore("num_batches_tracked")
    with checkpoint.graph() as root:
        backbone = Model(root / "resnet", config)
        classifier = nn.Linear(root / "classifier.1", config.hidden_sizes[-1], classes)

        pixels = root.graph.input("pixel_values", np.float32, ["batch", config.num_channels, "height", "width"])
        pooled = root.op("Flatten", root.op("GlobalAveragePool", backbone(pixels)))
        root.graph.output(classifier(pooled), "logits", np.float32, ["batch", classes])


FAMILY = nn.Family(
    "resnet", {"ResNetForImageClassification": nn.Architecture("classify", build)}, image_processor="ConvNext"
)
