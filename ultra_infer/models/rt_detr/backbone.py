"""RT-DETR's backbone: a ResNet with a stem of three convolutions, whose shortcuts average before they narrow."""

from ultra_infer import nn
from ultra_infer.models import resnet
from ultra_infer.models.rt_detr.config import BackboneConfig


class Block:
    """A few convolutions, whose result is added to their input."""

    def __init__(
        self, scope: nn.NameScope, config: BackboneConfig, in_channels: int, out_channels: int, stride: int
    ) -> None:
        self.scope = scope
        self.activation = config.hidden_act
        self.averages_shortcut = stride > 1
        shortcut_scope = scope / "shortcut.1" if self.averages_shortcut else scope / "shortcut"
        self.shortcut: nn.ConvBatchNorm | None = None
        if in_channels != out_channels or shortcut_scope.has("convolution.weight"):
            self.shortcut = resnet.conv_layer(shortcut_scope, in_channels, out_channels, kernel=1)
        self.layers = resnet.block_layers(scope / "layer", config, in_channels, out_channels, stride)

    def __call__(self, x: str) -> str:
        residual = x
        if self.averages_shortcut:
            residual = self.scope.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
        if self.shortcut:
            residual = self.shortcut(residual)
        for layer in self.layers:
            x = layer(x)
        return nn.activate(self.scope, self.activation, self.scope.op("Add", x, residual))


def feature_maps(scope: nn.NameScope, config: BackboneConfig, pixels: str) -> list[tuple[str, int]]:
    """Return the map of each stage in `out_indices`, with its number of channels."""
    x = pixels
    channels = config.num_channels
    half = config.embedding_size // 2
    for index, (width, stride) in enumerate([(half, 2), (half, 1), (config.embedding_size, 1)]):
        layer_scope = scope / "embedder.embedder" / index
        x = resnet.conv_layer(layer_scope, channels, width, kernel=3, stride=stride, activation=config.hidden_act)(x)
        channels = width
    x = scope.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])

    maps = []
    for stage, (width, depth) in enumerate(zip(config.hidden_sizes, config.depths, strict=True)):
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            x = Block(scope / "encoder.stages" / stage / "layers" / index, config, channels, width, stride)(x)
            channels = width
        if stage + 1 in config.out_indices:
            maps.append((x, channels))
    return maps
