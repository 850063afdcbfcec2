"""The Vision Transformer (Dosovitskiy et al., 2020): a pre-norm encoder over a picture's patches and a class token."""

from typing import Self

import numpy as np
import pydantic
from pydantic import PositiveFloat, PositiveInt

from ultra_infer import nn


class Config(nn.Config):
    """The config.json of a ViT. The defaults are ViT-B/16."""

    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    intermediate_size: PositiveInt = 3072
    hidden_act: nn.Activation = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] = 224
    patch_size: PositiveInt | tuple[PositiveInt, PositiveInt] = 16
    num_channels: PositiveInt = 3
    qkv_bias: bool = True
    # These belong to the masked-image decoder and the pooler, which a classifier does not have.
    encoder_stride: int = 16
    pooler_output_size: int | None = None
    pooler_act: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self

    @property
    def image_shape(self) -> tuple[int, int]:
        """The height and width of a picture."""
        return _height_and_width(self.image_size)

    @property
    def patch_shape(self) -> tuple[int, int]:
        """The height and width of a patch."""
        return _height_and_width(self.patch_size)

    @property
    def patches(self) -> int:
        """The number of patches in a picture."""
        rows = self.image_shape[0] // self.patch_shape[0]
        columns = self.image_shape[1] // self.patch_shape[1]
        return rows * columns

    @property
    def tokens(self) -> int:
        """The length of the encoder's sequence: the class token, and then the patches."""
        return 1 + self.patches


def _height_and_width(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


class Embeddings:
    """The class token and a projection of each patch, with their learned positions added."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        self.scope = scope
        self.config = config
        self.projection = nn.Conv2d(
            scope.with_weights_of("patch_embeddings.projection"),
            config.num_channels,
            config.hidden_size,
            config.patch_shape,
            stride=config.patch_shape,
        )

    def __call__(self, pixels: str) -> str:
        scope = self.scope
        size = self.config.hidden_size
        patches = scope.op("Reshape", self.projection(pixels), [0, size, self.config.patches])
        patches = scope.op("Transpose", patches, perm=[0, 2, 1])
        # The class token is added together with its position, onto a row of zeros before the patches.
        x = scope.op("Pad", patches, [0, 1, 0, 0, 0, 0])
        positions = scope.read("position_embeddings", 1, self.config.tokens, size).copy()
        positions[:, :1] += scope.read("cls_token", 1, 1, size)
        return scope.op("Add", x, scope.weight("positions", positions))


class Attention:
    """Multi-head self-attention. `tokens` is the length of the sequence, if that is fixed."""

    def __init__(self, scope: nn.NameScope, size: int, heads: int, *, bias: bool, tokens: int | None = None) -> None:
        self.scope = scope / "attention"
        self.size = size
        self.heads = heads
        self.tokens = tokens
        self.query = nn.Linear(self.scope / "query", size, size, bias=bias)
        self.key = nn.Linear(self.scope / "key", size, size, bias=bias)
        self.value = nn.Linear(self.scope / "value", size, size, bias=bias)
        self.output = nn.Linear(scope / "output.dense", size, size)

    def __call__(self, x: str, queried: str | None = None) -> str:
        """Return the result for each token of `x`, or only for those of `queried`."""
        query = self.query(queried or x)
        tokens = None if queried else self.tokens
        attended = nn.attend(
            self.scope, query, self.key(x), self.value(x), size=self.size, heads=self.heads, tokens=tokens
        )
        return self.output(attended)


class MLP:
    """Two linear layers with an activation between them."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        self.scope = scope
        self.activation = config.hidden_act
        self.intermediate = nn.Linear(scope / "intermediate.dense", config.hidden_size, config.intermediate_size)
        self.output = nn.Linear(scope / "output.dense", config.intermediate_size, config.hidden_size)

    def __call__(self, x: str) -> str:
        return self.output(nn.activate(self.scope, self.activation, self.intermediate(x)))


class Block:
    """Attention and then the MLP, each with a norm before it and a residual connection around it."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        self.scope = scope
        self.layernorm_before = nn.LayerNorm(scope / "layernorm_before", config.hidden_size, config.layer_norm_eps)
        self.attention = Attention(
            scope / "attention",
            config.hidden_size,
            config.num_attention_heads,
            bias=config.qkv_bias,
            tokens=config.tokens,
        )
        self.layernorm_after = nn.LayerNorm(scope / "layernorm_after", config.hidden_size, config.layer_norm_eps)
        self.mlp = MLP(scope, config)

    def __call__(self, x: str) -> str:
        x = self.scope.op("Add", self.attention(self.layernorm_before(x)), x)
        return self._feed_forward(x)

    def class_token(self, x: str) -> str:
        """Return the result for the first token alone, as [batch, 1, size]. That spares most of the block's work."""
        normalised = self.layernorm_before(x)
        attended = self.attention(normalised, queried=self.scope.op("Gather", normalised, [0], axis=1))
        return self._feed_forward(self.scope.op("Add", attended, self.scope.op("Gather", x, [0], axis=1)))

    def _feed_forward(self, x: str) -> str:
        return self.scope.op("Add", self.mlp(self.layernorm_after(x)), x)


class Model:
    """The encoder, from pixels to the final state of the class token."""

    def __init__(self, scope: nn.NameScope, config: Config) -> None:
        self.graph = scope.graph
        self.is_quantised = scope.precision == "int8"
        self.embeddings = Embeddings(scope / "embeddings", config)
        self.blocks = [Block(scope / "encoder.layer" / index, config) for index in range(config.num_hidden_layers)]
        self.layernorm = nn.LayerNorm(scope / "layernorm", config.hidden_size, config.layer_norm_eps)

    def __call__(self, pixels: str) -> str:
        x = self.embeddings(pixels)
        *blocks, last_block = self.blocks
        for block in blocks:
            x = block(x)
        # Batch jobs know a model by its bytes, so the fp32 graph stays as it is.
        x = last_block.class_token(x) if self.is_quantised else last_block(x)
        class_token = self.graph.op("Gather", x, 0, axis=1)
        return self.layernorm(class_token)


def build(checkpoint: nn.Checkpoint) -> None:
    """Write an image classifier, which is a linear layer on the class token."""
    config = checkpoint.parse(Config)
    classes = len(checkpoint.labels)
    checkpoint.ignore("vit.pooler.", "mask_token")
    with checkpoint.graph() as root:
        encoder = Model(root.for_many_tokens() / "vit", config)
        classifier = nn.Linear(root / "classifier", config.hidden_size, classes)

        pixels = root.graph.input("pixel_values", np.float32, ["batch", config.num_channels, *config.image_shape])
        root.graph.output(classifier(encoder(pixels)), "logits", np.float32, ["batch", classes])


_ARCHITECTURE = nn.Architecture("classify", build, weight_precisions=nn.ENCODER_PRECISIONS, cpu_roles=("model",))

FAMILY = nn.Family("vit", {"ViTForImageClassification": _ARCHITECTURE})
