"""Idefics3 (Laurençon et al., 2024), which SmolVLM is: a SigLIP encoder whose patches become a decoder's tokens.

A picture is cut into square tiles, and the vision graph encodes each of them by itself.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from ultra_infer import nn
from ultra_infer.models import llama

_LONGEST_SIDE = 4096
"""Idefics3's processor scales a larger picture down to this."""
_TILE_BORDER = "<fake_token_around_image>"
_WHOLE_PICTURE = "<global-img>"


class Config(nn.Config):
    """The top level of an Idefics3's config.json."""

    text_config: dict[str, Any]
    vision_config: dict[str, Any]
    scale_factor: PositiveInt = 2
    """The side of the square of patches that becomes one token."""
    image_token_id: int = 128257
    tie_word_embeddings: bool = False
    vocab_size: int = 0


class VisionConfig(nn.Config):
    """The `vision_config`, which describes the SigLIP encoder."""

    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    hidden_act: nn.Activation = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6
    # These are left from training. preprocessor_config.json has the sizes that count.
    use_base_siglip: bool = True
    size: Any = None
    max_image_size: Any = None

    @property
    def patches_per_side(self) -> int:
        """The number of patches along one side of a tile."""
        return self.image_size // self.patch_size

    @property
    def patches(self) -> int:
        """The number of patches in a tile."""
        return self.patches_per_side**2


class TextTrainingConfig(nn.Config):
    """The keys of `text_config` that are left from the training code, which could also resample patches."""

    use_resampler: Literal[False] = False
    qk_layer_norms: Literal[False] = False
    perceiver_config: Any = None
    pixel_shuffle_factor: int = 0
    neftune_noise_alpha: float = 0


class Embeddings:
    """A projection of each patch, with its learned position added."""

    def __init__(self, scope: nn.NameScope, config: VisionConfig) -> None:
        self.scope = scope
        self.config = config
        patch = (config.patch_size, config.patch_size)
        self.patch_embedding = nn.Conv2d(
            scope.with_weights_of("patch_embedding"), config.num_channels, config.hidden_size, patch, stride=patch
        )

    def __call__(self, pixels: str) -> str:
        scope = self.scope
        x = scope.op("Reshape", self.patch_embedding(pixels), [0, self.config.hidden_size, self.config.patches])
        x = scope.op("Transpose", x, perm=[0, 2, 1])
        positions = scope.read("position_embedding.weight", self.config.patches, self.config.hidden_size)
        return scope.op("Add", x, scope.weight("positions", positions))


class Attention:
    """Multi-head self-attention among a tile's patches."""

    def __init__(self, scope: nn.NameScope, config: VisionConfig) -> None:
        size = config.hidden_size
        self.scope = scope
        self.config = config
        self.q_proj = nn.Linear(scope / "q_proj", size, size)
        self.k_proj = nn.Linear(scope / "k_proj", size, size)
        self.v_proj = nn.Linear(scope / "v_proj", size, size)
        self.out_proj = nn.Linear(scope / "out_proj", size, size)

    def __call__(self, x: str) -> str:
        attended = nn.attend(
            self.scope,
            self.q_proj(x),
            self.k_proj(x),
            self.v_proj(x),
            size=self.config.hidden_size,
            heads=self.config.num_attention_heads,
            tokens=self.config.patches,
        )
        return self.out_proj(attended)


class Block:
    """Attention and then an MLP, each with a norm before it and a residual connection around it."""

    def __init__(self, scope: nn.NameScope, config: VisionConfig) -> None:
        self.graph = scope.graph
        self.layer_norm1 = nn.LayerNorm(scope / "layer_norm1", config.hidden_size, config.layer_norm_eps)
        self.self_attn = Attention(scope / "self_attn", config)
        self.layer_norm2 = nn.LayerNorm(scope / "layer_norm2", config.hidden_size, config.layer_norm_eps)
        self.mlp = nn.MLP(scope / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act)

    def __call__(self, x: str) -> str:
        x = self.graph.op("Add", self.self_attn(self.layer_norm1(x)), x)
        return self.graph.op("Add", self.mlp(self.layer_norm2(x)), x)


class VisionModel:
    """The SigLIP encoder, from a tile's pixels to the final state of each patch."""

    def __init__(self, scope: nn.NameScope, config: VisionConfig) -> None:
        self.embeddings = Embeddings(scope / "embeddings", config)
        self.blocks = [Block(scope / "encoder.layers" / index, config) for index in range(config.num_hidden_layers)]
        self.post_layernorm = nn.LayerNorm(scope / "post_layernorm", config.hidden_size, config.layer_norm_eps)

    def __call__(self, pixels: str) -> str:
        x = self.embeddings(pixels)
        for block in self.blocks:
            x = block(x)
        return self.post_layernorm(x)


class Connector:
    """Joins each square of `scale` patches a side into one token (a pixel shuffle), and projects it for the decoder."""

    def __init__(self, scope: nn.NameScope, config: VisionConfig, scale: int, text_size: int) -> None:
        self.scope = scope
        self.scale = scale
        self.patch_features = config.hidden_size
        self.tokens_per_side = config.patches_per_side // scale
        self.tokens = self.tokens_per_side**2
        self.token_features = scale * scale * config.hidden_size
        self.projection = nn.Linear(scope / "modality_projection.proj", self.token_features, text_size, bias=False)

    def __call__(self, x: str) -> str:
        side = self.tokens_per_side
        x = self.scope.op("Reshape", x, [side, self.scale, side, self.scale * self.patch_features])
        x = self.scope.op("Transpose", x, perm=[0, 2, 1, 3])
        x = self.scope.op("Reshape", x, [1, self.tokens, self.token_features])
        return self.projection(x)


def build(checkpoint: nn.Checkpoint) -> None:
    """Write the vision graph, which turns one tile into tokens, and the decoder that reads them."""
    config = checkpoint.parse(Config)
    text_model = checkpoint.language_model(_decoder_config(checkpoint, config))
    text_size = text_model.config.hidden_size
    vision = checkpoint.parse(VisionConfig, config.vision_config)
    checkpoint.ignore("rotary_emb.inv_freq")
    if config.tie_word_embeddings:
        checkpoint.ignore("lm_head.")

    with checkpoint.graph(nn.VISION) as root:
        vision_model = VisionModel(root.for_many_tokens() / "model.vision_model", vision)
        connector = Connector(root / "model.connector", vision, config.scale_factor, text_size)
        tile = root.graph.input("pixel_values", np.float32, [1, 3, vision.image_size, vision.image_size])
        root.graph.output(connector(vision_model(tile)), "rows", np.float32, [1, connector.tokens, text_size])

    with checkpoint.graph(nn.DECODER, nn.DECODER_OPSET) as root:
        text_model.write(root / "model.text_model", root / "lm_head", with_images=True)


def _decoder_config(checkpoint: nn.Checkpoint, config: Config) -> Mapping[str, Any]:
    """Return `text_config` as the text model's own family reads it. It is a Llama unless it says otherwise."""
    values = {"model_type": llama.FAMILY.model_type} | config.text_config
    values["tie_word_embeddings"] = config.tie_word_embeddings
    training_values = {key: values.pop(key) for key in TextTrainingConfig.model_fields if key in values}
    checkpoint.parse(TextTrainingConfig, training_values)
    return values


class LongestEdge(nn.Config):
    """A size in preprocessor_config.json."""

    longest_edge: int = Field(ge=1, le=_LONGEST_SIDE)


class Tiling(nn.Tiling):
    """Idefics3's preprocessor_config.json. A picture becomes a grid of square tiles, and then one tile of it all."""

    do_resize: bool = True
    size: LongestEdge = LongestEdge(longest_edge=1456)
    """The size that a picture is scaled to before it is cut."""
    max_image_size: LongestEdge = LongestEdge(longest_edge=364)
    """The size of a tile."""
    do_image_splitting: bool = True
    resample: Literal[0, 1, 2, 3, 4, 5] = 1
    """One of Pillow's filters. The default is Lanczos."""
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True
    # Every picture is made RGB, and no tile needs padding.
    do_convert_rgb: bool = True
    do_pad: bool = True
    image_processor_type: str = ""
    processor_class: str = ""

    def layout(self, picture: nn.Picture, size: int | None, split: bool | None) -> Iterator[str | nn.Picture]:
        """Yield the grid's tiles, if the picture is split, and then the whole picture as one tile."""
        longest_side = size or self._default_longest_side(picture)
        if longest_side:
            picture = picture.resize(_scaled_size(picture.size, longest_side, even=True), self.resample)
        if split is None:
            split = self.do_image_splitting
        tile_side = self.max_image_size.longest_edge
        if split:
            columns, rows = _grid_size(picture.size, tile_side)
            picture = picture.resize((columns * tile_side, rows * tile_side), self.resample)
            if columns * rows > 1:
                yield from _grid_layout(picture, tile_side)
        yield _TILE_BORDER + _WHOLE_PICTURE
        yield picture.resize((tile_side, tile_side), self.resample)
        yield _TILE_BORDER

    def _default_longest_side(self, picture: nn.Picture) -> int | None:
        """Return the length to scale the picture's longer side to, or None to leave it as it is."""
        if self.do_resize:
            return self.size.longest_edge
        return _LONGEST_SIDE if max(picture.size) > _LONGEST_SIDE else None


def _grid_size(size: tuple[int, int], tile_side: int) -> tuple[int, int]:
    """Return the columns and rows of tiles that cover a picture, once its longer side is a whole number of tiles."""
    longest_side = math.ceil(max(size) / tile_side) * tile_side
    width, height = _scaled_size(size, longest_side, even=False)
    return math.ceil(width / tile_side), math.ceil(height / tile_side)


def _grid_layout(picture: nn.Picture, tile_side: int) -> Iterator[str | nn.Picture]:
    """Yield each tile after the token that names its place. A row ends a line, and the last row a paragraph."""
    rows = picture.height // tile_side
    columns = picture.width // tile_side
    for row in range(rows):
        for column in range(columns):
            left = column * tile_side
            top = row * tile_side
            yield f"{_TILE_BORDER}<row_{row + 1}_col_{column + 1}>"
            yield picture.crop((left, top, left + tile_side, top + tile_side))
        yield "\n" if row + 1 < rows else "\n\n"


def _scaled_size(size: tuple[int, int], longest_side: int, *, even: bool) -> tuple[int, int]:
    """Return the width and height at which the longer side has this length. `even` rounds the other up to even."""
    width, height = size
    aspect = width / height
    is_landscape = width >= height
    shorter_side = int(longest_side / aspect) if is_landscape else int(longest_side * aspect)
    if even:
        shorter_side += shorter_side % 2
    shorter_side = max(shorter_side, 1)
    return (longest_side, shorter_side) if is_landscape else (shorter_side, longest_side)


_ARCHITECTURE = nn.Architecture(
    "generate", build, version=4, weight_precisions=nn.WEIGHT_PRECISIONS, cpu_roles=(nn.VISION, nn.DECODER)
)

FAMILY = nn.Family("idefics3", {"Idefics3ForConditionalGeneration": _ARCHITECTURE}, tiling=Tiling)
