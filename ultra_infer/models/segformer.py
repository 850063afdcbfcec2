"""SegFormer (Xie et al., 2021): a transformer of stages that each shrink the map, and a head of linear layers."""

from typing import Literal, Self

import numpy as np
import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

from ultra_infer import nn

_NORM_EPSILON = 1e-5
"""transformers does not read the config's `layer_norm_eps`, and leaves PyTorch's default."""


class Config(nn.Config):
    """The config.json of a SegFormer. Each list has a value for each stage, and the defaults are those of B0."""

    unimplemented_keys = frozenset({"auto_map", "quantization_config"})

    num_channels: PositiveInt = 3
    num_encoder_blocks: PositiveInt = 4
    depths: list[PositiveInt] = Field([2, 2, 2, 2])
    sr_ratios: list[PositiveInt] = Field([8, 4, 2, 1])
    hidden_sizes: list[PositiveInt] = Field([32, 64, 160, 256])
    patch_sizes: list[PositiveInt] = Field([7, 3, 3, 3])
    strides: list[PositiveInt] = Field([4, 2, 2, 2])
    num_attention_heads: list[PositiveInt] = Field([1, 2, 5, 8])
    mlp_ratios: list[PositiveFloat] = Field([4, 4, 4, 4])
    hidden_act: nn.Activation = "gelu"
    decoder_hidden_size: PositiveInt = 256
    reshape_last_stage: Literal[True] = True

    @pydantic.model_validator(mode="after")
    def _check_one_value_per_stage(self) -> Self:
        for name, value in self:
            if isinstance(value, list) and len(value) != self.num_encoder_blocks:
                raise ValueError(f"{name} must have num_encoder_blocks values")
        return self


class Attention:
    """Self-attention whose keys and values come from a map that a strided convolution has made smaller."""

    def __init__(self, scope: nn.NameScope, size: int, heads: int, reduction: int) -> None:
        self.scope = scope / "self"
        self.size = size
        self.heads = heads
        self.reduction = reduction
        self.query = nn.Linear(self.scope / "query", size, size)
        self.key = nn.Linear(self.scope / "key", size, size)
        self.value = nn.Linear(self.scope / "value", size, size)
        self.output = nn.Linear(scope / "output.dense", size, size)

    def __call__(self, x: str, map_size: str) -> str:
        context = self._reduced(x, map_size) if self.reduction > 1 else x
        query, key, value = self.query(x), self.key(context), self.value(context)
        return self.output(nn.attend(self.scope, query, key, value, size=self.size, heads=self.heads))

    def _reduced(self, x: str, map_size: str) -> str:
        window = (self.reduction, self.reduction)
        convolution = nn.Conv2d(self.scope / "sr", self.size, self.size, window, stride=window)
        reduced = convolution(nn.feature_map_of(self.scope, x, self.size, map_size))
        return nn.LayerNorm(self.scope / "layer_norm", self.size, _NORM_EPSILON)(
            nn.cells_of(self.scope, reduced, self.size)
        )


class MixMLP:
    """An MLP with a depthwise convolution in it, which is all that tells the model where a cell is."""

    def __init__(self, scope: nn.NameScope, size: int, width: int, activation: nn.Activation) -> None:
        self.scope = scope
        self.width = width
        self.activation = activation
        self.dense1 = nn.Linear(scope / "dense1", size, width)
        self.depthwise = nn.Conv2d(scope / "dwconv.dwconv", width, width, (3, 3), padding=1, groups=width)
        self.dense2 = nn.Linear(scope / "dense2", width, size)

    def __call__(self, x: str, map_size: str) -> str:
        mixed = self.depthwise(nn.feature_map_of(self.scope, self.dense1(x), self.width, map_size))
        return self.dense2(nn.activate(self.scope, self.activation, nn.cells_of(self.scope, mixed, self.width)))


class Block:
    """Attention and then the MLP, each with a norm before it and a residual connection around it."""

    def __init__(self, scope: nn.NameScope, config: Config, stage: int) -> None:
        size = config.hidden_sizes[stage]
        self.scope = scope
        self.layer_norm_1 = nn.LayerNorm(scope / "layer_norm_1", size, _NORM_EPSILON)
        self.attention = Attention(
            scope / "attention", size, config.num_attention_heads[stage], config.sr_ratios[stage]
        )
        self.layer_norm_2 = nn.LayerNorm(scope / "layer_norm_2", size, _NORM_EPSILON)
        self.mlp = MixMLP(scope / "mlp", size, int(size * config.mlp_ratios[stage]), config.hidden_act)

    def __call__(self, x: str, map_size: str) -> str:
        x = self.scope.op("Add", self.attention(self.layer_norm_1(x), map_size), x)
        return self.scope.op("Add", self.mlp(self.layer_norm_2(x), map_size), x)


class Stage:
    """An embedding of patches that overlap, some blocks, and a norm."""

    def __init__(self, scope: nn.NameScope, config: Config, stage: int) -> None:
        in_channels = config.hidden_sizes[stage - 1] if stage else config.num_channels
        patch = config.patch_sizes[stage]
        stride = config.strides[stage]
        embeddings = scope / "patch_embeddings" / stage
        self.scope = embeddings
        self.size = size = config.hidden_sizes[stage]
        self.projection = nn.Conv2d(
            embeddings / "proj", in_channels, size, (patch, patch), stride=(stride, stride), padding=patch // 2
        )
        self.patch_norm = nn.LayerNorm(embeddings / "layer_norm", size, _NORM_EPSILON)
        self.blocks = [Block(scope / "block" / stage / index, config, stage) for index in range(config.depths[stage])]
        self.norm = nn.LayerNorm(scope / "layer_norm" / stage, size, _NORM_EPSILON)

    def __call__(self, feature_map: str) -> tuple[str, str]:
        """Return the stage's cells, and the height and width of their map."""
        patches = self.projection(feature_map)
        map_size = self.scope.op("Shape", patches, start=2)
        x = self.patch_norm(nn.cells_of(self.scope, patches, self.size))
        for block in self.blocks:
            x = block(x, map_size)
        return self.norm(x), map_size


def decode(scope: nn.NameScope, config: Config, stages: list[tuple[str, str]], classes: int) -> str:
    """Return the logits, in the size of the first stage's map. Each stage is projected and enlarged to that."""
    size = config.decoder_hidden_size
    _, largest_size = stages[0]
    maps = []
    for stage, (cells, map_size) in enumerate(stages):
        projected = nn.Linear(scope / "linear_c" / stage / "proj", config.hidden_sizes[stage], size)(cells)
        feature_map = nn.feature_map_of(scope, projected, size, map_size)
        if stage:
            shape = scope.op("Concat", scope.op("Shape", feature_map, end=2), largest_size, axis=0)
            feature_map = scope.op("Resize", feature_map, None, None, shape, mode="linear")
        maps.append(feature_map)

    fuse = nn.ConvBatchNorm(
        scope / "linear_fuse", scope / "batch_norm", len(maps) * size, size, kernel=1, activation="relu"
    )
    return nn.Conv2d(scope / "classifier", size, classes, (1, 1))(fuse(scope.op("Concat", *reversed(maps), axis=1)))


def build(checkpoint: nn.Checkpoint) -> None:
    """Write a semantic segmenter."""
    config = checkpoint.parse(Config)
    classes = len(checkpoint.labels)
    checkpoint.ignore("num_batches_tracked")
    with checkpoint.graph() as root:
        feature_map = root.graph.input("pixel_values", np.float32, ["batch", config.num_channels, "height", "width"])
        stages: list[tuple[str, str]] = []
        for index in range(config.num_encoder_blocks):
            if stages:
                cells, map_size = stages[-1]
                feature_map = nn.feature_map_of(root, cells, config.hidden_sizes[index - 1], map_size)
            stages.append(Stage(root / "segformer.encoder", config, index)(feature_map))
        logits = decode(root / "decode_head", config, stages, classes)
        root.graph.output(logits, "logits", np.float32, ["batch", classes, "rows", "columns"])


FAMILY = nn.Family(
    "segformer", {"SegformerForSemanticSegmentation": nn.Architecture("segment", build, fits=Config.accepts)}
)
