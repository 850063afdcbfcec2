"""Whisper (Radford et al., 2022): a pre-norm encoder-decoder whose encoder reads a log-mel spectrogram."""

import numpy as np
from pydantic import PositiveInt

from ultra_infer import nn
from ultra_infer.models import bart

_KERNEL = 3
_FRAMES_PER_POSITION = 2


class Config(bart.TransformerConfig):
    """The config.json of a Whisper. The defaults are Whisper tiny."""

    unimplemented_keys = bart.UNIMPLEMENTED_KEYS

    vocab_size: PositiveInt = 51865
    d_model: PositiveInt = 384
    encoder_layers: PositiveInt = 4
    encoder_attention_heads: PositiveInt = 6
    encoder_ffn_dim: PositiveInt = 1536
    decoder_layers: PositiveInt = 4
    decoder_attention_heads: PositiveInt = 6
    decoder_ffn_dim: PositiveInt = 1536
    num_mel_bins: PositiveInt = 80
    max_source_positions: PositiveInt = 1500
    max_target_positions: PositiveInt = 448


class Block(bart.Block):
    """BART's block, with each norm before its sublayer."""

    normalises_first = True


def _convolve(scope: nn.NameScope, x: str, in_channels: int, out_channels: int, stride: int) -> str:
    """Return a convolution along time, with a GELU after it."""
    filters = scope.weight("weight", scope.read("weight", out_channels, in_channels, _KERNEL))
    bias = scope.weight("bias", scope.read("bias", out_channels))
    x = scope.op("Conv", x, filters, bias, kernel_shape=[_KERNEL], strides=[stride], pads=[1, 1])
    return nn.activate(scope, "gelu", x)


def _position_table(scope: nn.NameScope, rows: int, size: int) -> str:
    return scope.weight("embed_positions", scope.read("embed_positions.weight", rows, size))


def write_encoder(model: nn.NameScope, config: Config) -> None:
    """Write the graph from one window's spectrogram to the keys and values of each decoder layer."""
    encoder = model / "encoder"
    size = config.d_model
    frames = config.max_source_positions * _FRAMES_PER_POSITION
    x = model.graph.input("input_features", np.float32, ["batch", config.num_mel_bins, frames])
    x = _convolve(encoder / "conv1", x, config.num_mel_bins, size, stride=1)
    x = _convolve(encoder / "conv2", x, size, size, stride=_FRAMES_PER_POSITION)
    x = encoder.op("Transpose", x, perm=[0, 2, 1])
    x = encoder.op("Add", x, _position_table(encoder, config.max_source_positions, size))
    for layer in range(config.encoder_layers):
        x = Block(encoder / "layers" / layer, config).encode(x, mask=None)
    x = nn.LayerNorm(encoder / "layer_norm", size, bart.NORM_EPSILON)(x)

    cross = config.cross_attention(config.max_source_positions)
    for layer in range(config.decoder_layers):
        Block(model / "decoder.layers" / layer, config).write_source(x, layer, cross)


def write_decoder(root: nn.NameScope, config: Config) -> None:
    """Write one step of the decoder."""
    graph = root.graph
    decoder = root / "model.decoder"
    size = config.d_model
    inputs = nn.DecoderInputs(graph)
    cross = config.cross_attention(config.max_source_positions)
    cache = nn.AttentionCache(
        inputs, layers=cross.layers, key_heads=cross.heads, head_size=cross.head_size, constants=cross.add_inputs(graph)
    )
    embed_tokens = nn.TokenEmbedding(
        decoder / "embed_tokens", root / "proj_out", config.vocab_size, size, tied=config.tie_word_embeddings
    )

    positions = decoder.op("Gather", _position_table(decoder, config.max_target_positions, size), cache.positions)
    x = decoder.op("Add", embed_tokens(inputs.token_ids), positions)
    for layer in range(config.decoder_layers):
        x = Block(decoder / "layers" / layer, config).decode(x, layer, cache, cross)
    x = nn.LayerNorm(decoder / "layer_norm", size, bart.NORM_EPSILON)(inputs.wanted_tokens(x))

    graph.output(embed_tokens.logits(x), "logits", np.float32, ["batch", "wanted", config.vocab_size])
    cache.write_outputs()
    graph.metadata[nn.CONTEXT_KEY] = str(config.max_target_positions)


def build(checkpoint: nn.Checkpoint) -> None:
    """Write the two graphs."""
    config = checkpoint.parse(Config)
    with checkpoint.graph(nn.ENCODER, nn.DECODER_OPSET) as root:
        write_encoder(root.for_many_tokens() / "model", config)
    with checkpoint.graph(nn.DECODER, nn.DECODER_OPSET) as root:
        write_decoder(root, config)


_ARCHITECTURE = nn.Architecture("transcribe", build, weight_precisions=nn.WEIGHT_PRECISIONS)

FAMILY = nn.Family("whisper", {"WhisperForConditionalGeneration": _ARCHITECTURE})
