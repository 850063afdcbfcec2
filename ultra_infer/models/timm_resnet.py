"""ResNet (He et al., 2015) as timm lays it out, with its wide, ResNeXt and D variants (He et al., 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from ultra_infer import nn

_STEM_CHANNELS = 64
_BOTTLENECK_EXPANSION = 4
_USUAL_BASE_WIDTH = 64


@dataclass(frozen=True)
class Variant:
    """What one of timm's names stands for, since its config.json has only the name."""

    depths: tuple[int, int, int, int]
    has_bottlenecks: bool = True
    groups: int = 1
    base_width: int = _USUAL_BASE_WIDTH
    """The channels of each group in the first stage's 3x3 convolutions."""
    is_d: bool = False
    """Whether the stem is three 3x3 convolutions, and a shortcut averages before it narrows."""


_PLAIN_VARIANTS = {
    "resnet18": Variant((2, 2, 2, 2), has_bottlenecks=False),
    "resnet26": Variant((2, 2, 2, 2)),
    "resnet34": Variant((3, 4, 6, 3), has_bottlenecks=False),
    "resnet50": Variant((3, 4, 6, 3)),
    "resnet101": Variant((3, 4, 23, 3)),
    "resnet152": Variant((3, 8, 36, 3)),
}
VARIANTS = {
    **_PLAIN_VARIANTS,
    **{f"{name}d": replace(variant, is_d=True) for name, variant in _PLAIN_VARIANTS.items()},
    "wide_resnet50_2": Variant((3, 4, 6, 3), base_width=128),
    "wide_resnet101_2": Variant((3, 4, 23, 3), base_width=128),
    "resnext50_32x4d": Variant((3, 4, 6, 3), groups=32, base_width=4),
    "resnext101_32x8d": Variant((3, 4, 23, 3), groups=32, base_width=8),
}


class ModelArguments(nn.Config):
    """The arguments that the model was made with. Any further one would make it another model than its name says."""

    num_classes: PositiveInt | None = None
    in_chans: PositiveInt | None = None
    global_pool: Literal["avg"] = "avg"
    drop_rate: float | None = None
    drop_path_rate: float | None = None


class Config(nn.Config):
    """The config.json of a timm classifier."""

    architecture: str
    num_classes: PositiveInt
    global_pool: Literal["avg"] = "avg"
    model_args: ModelArguments = ModelArguments()
    pretrained_cfg: Mapping[str, Any]
    # The graph does not depend on these.
    num_features: Any = None
    label_names: Any = None
    label_descriptions: Any = None


class Block:
    """Two 3x3 convolutions, or a 3x3 between two 1x1, whose result is added to their input."""

    def __init__(self, scope: nn.NameScope, variant: Variant, in_channels: int, planes: int, stride: int) -> None:
        def conv(number: int, inputs: int, outputs: int, **settings: Any) -> nn.ConvBatchNorm:
            return nn.ConvBatchNorm(scope / f"conv{number}", scope / f"bn{number}", inputs, outputs, **settings)

        self.graph = scope.graph
        if variant.has_bottlenecks:
            self.out_channels = _BOTTLENECK_EXPANSION * planes
            width = planes * variant.base_width // _USUAL_BASE_WIDTH * variant.groups
            self.layers = [
                conv(1, in_channels, width, kernel=1, activation="relu"),
                conv(2, width, width, kernel=3, stride=stride, groups=variant.groups, activation="relu"),
                conv(3, width, self.out_channels, kernel=1),
            ]
        else:
            self.out_channels = planes
            self.layers = [
                conv(1, in_channels, planes, kernel=3, stride=stride, activation="relu"),
                conv(2, planes, planes, kernel=3),
            ]

        self.averages_shortcut = variant.is_d and stride > 1
        self.shortcut: nn.ConvBatchNorm | None = None
        if in_channels != self.out_channels:
            first = 1 if variant.is_d else 0  # The pooling has the number 0.
            self.shortcut = nn.ConvBatchNorm(
                scope / "downsample" / first,
                scope / "downsample" / (first + 1),
                in_channels,
                self.out_channels,
                kernel=1,
                stride=1 if variant.is_d else stride,
            )

    def __call__(self, x: str) -> str:
        features = x
        for layer in self.layers:
            features = layer(features)
        if self.averages_shortcut:
            x = self.graph.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
        residual = self.shortcut(x) if self.shortcut else x
        return self.graph.op("Relu", self.graph.op("Add", features, residual))


def stem_layers(scope: nn.NameScope, variant: Variant, in_channels: int) -> list[nn.ConvBatchNorm]:
    """Return the convolutions before the first stage, which halve the picture."""
    if not variant.is_d:
        return [
            nn.ConvBatchNorm(
                scope / "conv1", scope / "bn1", in_channels, _STEM_CHANNELS, kernel=7, stride=2, activation="relu"
            )
        ]
    half = _STEM_CHANNELS // 2
    return [
        nn.ConvBatchNorm(
            scope / "conv1.0", scope / "conv1.1", in_channels, half, kernel=3, stride=2, activation="relu"
        ),
        nn.ConvBatchNorm(scope / "conv1.3", scope / "conv1.4", half, half, kernel=3, activation="relu"),
        nn.ConvBatchNorm(scope / "conv1.6", scope / "bn1", half, _STEM_CHANNELS, kernel=3, activation="relu"),
    ]


class Backbone:
    """The stem and the four stages, from pixels to the last feature map."""

    def __init__(self, scope: nn.NameScope, variant: Variant, in_channels: int) -> None:
        self.graph = scope.graph
        self.stem = stem_layers(scope, variant, in_channels)
        self.out_channels = _STEM_CHANNELS
        self.blocks = []
        for stage, depth in enumerate(variant.depths):
            planes = _STEM_CHANNELS * 2**stage
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                block = Block(scope / f"layer{stage + 1}" / index, variant, self.out_channels, planes, stride)
                self.blocks.append(block)
                self.out_channels = block.out_channels

    def __call__(self, x: str) -> str:
        for layer in self.stem:
            x = layer(x)
        x = self.graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
        for block in self.blocks:
            x = block(x)
        return x


def build(checkpoint: nn.Checkpoint) -> None:
    """Write an image classifier, which averages the backbone's features over the picture."""
    config = checkpoint.parse(Config)
    channels = config.model_args.in_chans or config.pretrained_cfg.get("input_size", [3])[0]
    checkpoint.ignore("num_batches_tracked")
    with checkpoint.graph() as root:
        backbone = Backbone(root, VARIANTS[config.architecture], channels)
        classifier = nn.Linear(root / "fc", backbone.out_channels, config.num_classes)

        pixels = root.graph.input("pixel_values", np.float32, ["batch", channels, "height", "width"])
        pooled = root.op("Flatten", root.op("GlobalAveragePool", backbone(pixels)))
        root.graph.output(classifier(pooled), "logits", np.float32, ["batch", config.num_classes])


_CLASSIFIER = nn.Architecture("classify", build, fits=Config.accepts, yields_to_onnx=True)
FAMILY = nn.Family("timm_resnet", {f"timm/{name}": _CLASSIFIER for name in VARIANTS})
