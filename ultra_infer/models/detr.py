"""DETR (Carion et al., 2020): a ResNet, a transformer encoder over its features, and a decoder of object queries.

The ResNet's weights have timm's names, as in the original checkpoints.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from ultra_infer import nn
from ultra_infer.models import timm_resnet

_BACKBONES = ("resnet50", "resnet101")
_NORM_EPSILON = 1e-5
_POSITION_TEMPERATURE = 10000
_ONNX_FLOAT = 1
_TRAINING_KEY_ENDINGS = ("_cost", "_coefficient", "_layerdrop", "_std", "auxiliary_loss", "use_pretrained_backbone")


class Config(nn.Config):
    """The config.json of a DETR, without the keys that concern its training."""

    backbone: Literal["resnet50", "resnet101"] = "resnet50"
    d_model: PositiveInt = 256
    num_queries: PositiveInt = 100
    encoder_layers: PositiveInt = 6
    encoder_attention_heads: PositiveInt = 8
    encoder_ffn_dim: PositiveInt = 2048
    decoder_layers: PositiveInt = 6
    decoder_attention_heads: PositiveInt = 8
    decoder_ffn_dim: PositiveInt = 2048
    activation_function: nn.Activation = "relu"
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


def sine_positions(scope: nn.NameScope, feature_map: str, size: int) -> str:
    """Return the position of each cell of a feature map, as [cells, size].

    The first half holds waves of the cell's row, and the second waves of its column, each as a share of its side.
    """
    op = scope.graph.op
    half = size // 2
    frequencies = math.tau / _POSITION_TEMPERATURE ** (np.arange(half) // 2 * 2 / half)

    def angles_along(axis: int, new_axes: list[int], padding: tuple[int, int]) -> str:
        """Return the angles of one axis, which fill their half of the features and are zero in the other."""
        side = op("Cast", op("Gather", op("Shape", feature_map), axis), to=_ONNX_FLOAT)
        shares = op("Div", op("Range", 1.0, op("Add", side, 1.0), 1.0), side)
        return op("Mul", op("Unsqueeze", shares, new_axes), np.pad(frequencies, padding).astype(np.float32))

    row_angles = angles_along(axis=2, new_axes=[1, 2], padding=(0, half))
    column_angles = angles_along(axis=3, new_axes=[0, 2], padding=(half, 0))
    # Every second feature is a cosine, which is a sine a quarter of a turn ahead.
    phases = (np.arange(size) % 2 * math.pi / 2).astype(np.float32)
    waves = op("Sin", op("Add", op("Add", row_angles, column_angles), phases))
    return op("Reshape", waves, [-1, size])


class Attention:
    """Multi-head attention. Queries, keys and values come apart, since only the first two carry positions."""

    def __init__(self, scope: nn.NameScope, size: int, heads: int) -> None:
        self.scope = scope
        self.size = size
        self.heads = heads
        self.q_proj = nn.Linear(scope / "q_proj", size, size)
        self.k_proj = nn.Linear(scope / "k_proj", size, size)
        self.v_proj = nn.Linear(scope / "v_proj", size, size)
        self.out_proj = nn.Linear(scope / "out_proj", size, size)

    def __call__(self, query: str, key: str, value: str) -> str:
        attended = nn.attend(
            self.scope, self.q_proj(query), self.k_proj(key), self.v_proj(value), size=self.size, heads=self.heads
        )
        return self.out_proj(attended)


class EncoderBlock:
    """Self-attention among the cells and then an MLP, each followed by a residual sum and a norm."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        size = config.d_model
        self.graph = scope.graph
        self.self_attn = Attention(scope / "self_attn", size, config.encoder_attention_heads)
        self.self_attn_layer_norm = nn.LayerNorm(scope / "self_attn_layer_norm", size, _NORM_EPSILON)
        self.mlp = nn.MLP(scope, size, config.encoder_ffn_dim, config.activation_function)
        self.final_layer_norm = nn.LayerNorm(scope / "final_layer_norm", size, _NORM_EPSILON)

    def __call__(self, x: str, positions: str) -> str:
        op = self.graph.op
        positioned = op("Add", x, positions)
        x = self.self_attn_layer_norm(op("Add", self.self_attn(positioned, positioned, x), x))
        return self.final_layer_norm(op("Add", self.mlp(x), x))


class DecoderBlock:
    """Self-attention among the object queries, their attention to the encoder's cells, and an MLP."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        size = config.d_model
        self.graph = scope.graph
        self.self_attn = Attention(scope / "self_attn", size, config.decoder_attention_heads)
        self.self_attn_layer_norm = nn.LayerNorm(scope / "self_attn_layer_norm", size, _NORM_EPSILON)
        self.encoder_attn = Attention(scope / "encoder_attn", size, config.decoder_attention_heads)
        self.encoder_attn_layer_norm = nn.LayerNorm(scope / "encoder_attn_layer_norm", size, _NORM_EPSILON)
        self.mlp = nn.MLP(scope, size, config.decoder_ffn_dim, config.activation_function)
        self.final_layer_norm = nn.LayerNorm(scope / "final_layer_norm", size, _NORM_EPSILON)

    def __call__(self, x: str, query_positions: str, positioned_cells: str, cells: str) -> str:
        op = self.graph.op
        positioned = op("Add", x, query_positions)
        x = self.self_attn_layer_norm(op("Add", self.self_attn(positioned, positioned, x), x))
        positioned = op("Add", x, query_positions)
        x = self.encoder_attn_layer_norm(op("Add", self.encoder_attn(positioned, positioned_cells, cells), x))
        return self.final_layer_norm(op("Add", self.mlp(x), x))


class Model:
    """The backbone and the transformer, from pixels to the final state of each object query."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        self.scope = scope
        self.config = config
        self.backbone = timm_resnet.Backbone(
            scope / "backbone.conv_encoder.model", timm_resnet.VARIANTS[config.backbone], config.num_channels
        )
        self.input_projection = nn.Conv2d(
            scope / "input_projection", self.backbone.out_channels, config.d_model, (1, 1)
        )
        self.encoder = [EncoderBlock(scope / "encoder.layers" / i, config) for i in range(config.encoder_layers)]
        self.decoder = [DecoderBlock(scope / "decoder.layers" / i, config) for i in range(config.decoder_layers)]
        self.layernorm = nn.LayerNorm(scope / "decoder.layernorm", config.d_model, _NORM_EPSILON)

    def __call__(self, pixels: str) -> str:
        graph = self.scope.graph
        size = self.config.d_model
        feature_map = self.input_projection(self.backbone(pixels))
        positions = sine_positions(self.scope, feature_map, size)
        cells = graph.op("Transpose", graph.op("Reshape", feature_map, [0, size, -1]), perm=[0, 2, 1])
        for encoder_block in self.encoder:
            cells = encoder_block(cells, positions)

        # The object queries start as zeros, and only their learned positions tell them apart.
        queries_shape = [self.config.num_queries, size]
        query_positions = graph.weight("queries", self.scope.read("query_position_embeddings.weight", *queries_shape))
        batch = graph.op("Shape", cells, end=1)
        x = graph.op("Expand", 0.0, graph.op("Concat", batch, queries_shape, axis=0))
        positioned_cells = graph.op("Add", cells, positions)
        for decoder_block in self.decoder:
            x = decoder_block(x, query_positions, positioned_cells, cells)
        return self.layernorm(x)


def box_logits(scope: nn.NameScope, x: str, size: int) -> str:
    """Return what an MLP of three layers gives for each query. Its sigmoid is a centre, a width and a height."""
    for index in range(2):
        x = scope.graph.op("Relu", nn.Linear(scope / "layers" / index, size, size)(x))
    return nn.Linear(scope / "layers" / 2, size, 4)(x)


def build(checkpoint: nn.Checkpoint) -> None:
    """Write an object detector, which gives a class and a box for each query."""
    values = {key: value for key, value in checkpoint.config.items() if not key.endswith(_TRAINING_KEY_ENDINGS)}
    config = checkpoint.parse(Config, values)
    classes = len(checkpoint.labels) + 1  # The last one means "no object".
    checkpoint.ignore("num_batches_tracked")
    with checkpoint.graph() as root:
        model = Model(root / "model", config)
        classifier = nn.Linear(root / "class_labels_classifier", config.d_model, classes)

        x = model(root.graph.input("pixel_values", np.float32, ["batch", config.num_channels, "height", "width"]))
        logits = classifier(x)
        boxes = root.op("Sigmoid", box_logits(root / "bbox_predictor", x, config.d_model))
        root.graph.output(logits, "logits", np.float32, ["batch", config.num_queries, classes])
        root.graph.output(boxes, "pred_boxes", np.float32, ["batch", config.num_queries, 4])


def has_timm_resnet(config: Mapping[str, Any]) -> bool:
    """Return whether the backbone is one of timm's plain ResNets, which are the only ones written here."""
    return config.get("backbone") in _BACKBONES and not (config.get("dilation") or config.get("backbone_config"))


FAMILY = nn.Family("detr", {"DetrForObjectDetection": nn.Architecture("detect", build, fits=has_timm_resnet)})
