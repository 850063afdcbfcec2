"""RT-DETR's hybrid encoder: a transformer on the smallest map, and then convolutions down and up the pyramid."""

import numpy as np

from ultra_infer import nn
from ultra_infer.models import detr
from ultra_infer.models.rt_detr.config import Config

_BLOCKS_IN_A_FUSION = 3
_ONNX_FLOAT = 1


def cell_coordinates(scope: nn.NameScope, feature_map: str) -> tuple[str, str]:
    """Return the (column, row) of each cell of a map as [cells, 2], and the map's (width, height), in floats."""
    op = scope.op
    size = op("Shape", feature_map, start=2)
    height, width = op("Gather", size, 0), op("Gather", size, 1)
    columns = op("Expand", op("Unsqueeze", op("Range", 0, width, 1), [0]), size)
    rows = op("Expand", op("Unsqueeze", op("Range", 0, height, 1), [1]), size)
    coordinates = op("Concat", op("Reshape", columns, [-1, 1]), op("Reshape", rows, [-1, 1]), axis=1)
    return op("Cast", coordinates, to=_ONNX_FLOAT), op("Cast", op("Gather", size, [1, 0]), to=_ONNX_FLOAT)


def sine_positions(scope: nn.NameScope, config: Config, feature_map: str) -> str:
    """Return [cells, size]: sines and then cosines of each cell's row, and then the same of its column."""
    count = config.encoder_hidden_dim // 4
    frequencies = (config.positional_encoding_temperature ** -(np.arange(count) / count)).astype(np.float32)
    coordinates, _ = cell_coordinates(scope, feature_map)
    waves = []
    for axis in (1, 0):
        angles = scope.op("Mul", scope.op("Gather", coordinates, [axis], axis=1), frequencies)
        waves += [scope.op("Sin", angles), scope.op("Cos", angles)]
    return scope.op("Concat", *waves, axis=1)


def transform(scope: nn.NameScope, config: Config, feature_map: str) -> str:
    """Return a map after self-attention among its cells."""
    size = config.encoder_hidden_dim
    positions = sine_positions(scope, config, feature_map) if config.eval_size is None else None
    x = nn.cells_of(scope, feature_map, size)
    for index in range(config.encoder_layers):
        layer = scope / "layers" / index
        positioned = layer.op("Add", x, positions) if positions else x
        attended = detr.Attention(layer / "self_attn", size, config.encoder_attention_heads)(positioned, positioned, x)
        x = nn.LayerNorm(layer / "self_attn_layer_norm", size, config.layer_norm_eps)(layer.op("Add", attended, x))
        transformed = nn.MLP(layer, size, config.encoder_ffn_dim, config.encoder_activation_function)(x)
        x = nn.LayerNorm(layer / "final_layer_norm", size, config.layer_norm_eps)(layer.op("Add", transformed, x))
    return nn.feature_map_of(scope, x, size, scope.op("Shape", feature_map, start=2))


def conv_layer(
    scope: nn.NameScope,
    in_channels: int,
    out_channels: int,
    kernel: int,
    activation: nn.Activation | None,
    stride: int = 1,
) -> nn.ConvBatchNorm:
    """Return the layer whose weights are under `conv` and `norm`."""
    return nn.ConvBatchNorm(
        scope / "conv", scope / "norm", in_channels, out_channels, kernel=kernel, stride=stride, activation=activation
    )


def fuse(scope: nn.NameScope, config: Config, first: str, second: str) -> str:
    """Return one map for two of the same size. Half of the work goes through RepVGG blocks, and half around them."""
    size = config.encoder_hidden_dim
    width = int(size * config.hidden_expansion)
    activation = config.activation_function
    both = scope.op("Concat", first, second, axis=1)

    x = conv_layer(scope / "conv1", 2 * size, width, 1, activation)(both)
    for index in range(_BLOCKS_IN_A_FUSION):
        block = scope / "bottlenecks" / index
        wide = conv_layer(block / "conv1", width, width, 3, None)(x)
        narrow = conv_layer(block / "conv2", width, width, 1, None)(x)
        x = nn.activate(block, activation, block.op("Add", wide, narrow))
    x = scope.op("Add", x, conv_layer(scope / "conv2", 2 * size, width, 1, activation)(both))
    return x if width == size else conv_layer(scope / "conv3", width, size, 1, activation)(x)


def encode(scope: nn.NameScope, config: Config, maps: list[str]) -> list[str]:
    """Return the maps, from the largest to the smallest, after each has seen the others."""
    size = config.encoder_hidden_dim
    activation = config.activation_function
    maps = list(maps)
    for index, level in enumerate(config.encode_proj_layers):
        maps[level] = transform(scope / "encoder" / index, config, maps[level])

    for index, level in enumerate(range(len(maps) - 1, 0, -1)):
        maps[level] = conv_layer(scope / "lateral_convs" / index, size, size, 1, activation)(maps[level])
        doubled = scope.op(
            "Resize",
            maps[level],
            None,
            np.array([1, 1, 2, 2], np.float32),
            mode="nearest",
            nearest_mode="floor",
            coordinate_transformation_mode="asymmetric",
        )
        maps[level - 1] = fuse(scope / "fpn_blocks" / index, config, doubled, maps[level - 1])

    for level in range(len(maps) - 1):
        halved = conv_layer(scope / "downsample_convs" / level, size, size, 3, activation, stride=2)(maps[level])
        maps[level + 1] = fuse(scope / "pan_blocks" / level, config, halved, maps[level + 1])
    return maps
