"""The layout and the configs of a diffusers pipeline, as diffusers and Optimum write them."""

from dataclasses import dataclass
from typing import Any

from ultra_infer.sources.folder import ModelFolder

INDEX_FILE = "model_index.json"
SCHEDULER_FILE = "scheduler/scheduler_config.json"
TOKENIZER_FILE = "tokenizer/tokenizer.json"

TEXT_ENCODER_GRAPH = "text_encoder/model.onnx"
UNET_GRAPH = "unet/model.onnx"
VAE_DECODER_GRAPH = "vae_decoder/model.onnx"

# The defaults for missing keys are those of Stable Diffusion 1.
_DEFAULT_VAE_BLOCKS = 4
_DEFAULT_SCALING_FACTOR = 0.18215
_DEFAULT_PROMPT_TOKENS = 77
_DEFAULT_PAD_TOKEN = "<|endoftext|>"


@dataclass(frozen=True)
class PipelineConfig:
    """What the configs of a pipeline's components say."""

    scheduler: dict[str, Any]
    """The scheduler's own config. It is empty if the folder has none."""
    sample_size: tuple[int, int] | None
    """The height and width of what the U-Net denoises: latent values if there is a VAE, and else pixels."""
    vae_scale: int
    """How many pixels along a side one latent value stands for."""
    scaling_factor: float
    """What latents are divided by before the VAE decodes them."""
    prompt_tokens: int
    """The most tokens that the text encoder reads."""
    pad_token: str


def is_pipeline(folder: ModelFolder) -> bool:
    return INDEX_FILE in folder


def read_config(folder: ModelFolder) -> PipelineConfig:
    """Read the configs of the components. A missing one counts as empty.

    A pipeline of only a U-Net may keep its configs in the folder's root.
    """
    sample_size = folder.first_json("unet/config.json", "config.json").get("sample_size")
    if isinstance(sample_size, int):
        sample_size = (sample_size, sample_size)

    vae = folder.first_json("vae/config.json", "vae_decoder/config.json")
    vae_blocks = len(vae["block_out_channels"]) if "block_out_channels" in vae else _DEFAULT_VAE_BLOCKS

    text_encoder = folder.first_json("text_encoder/config.json")
    tokenizer = folder.first_json("tokenizer/tokenizer_config.json")
    tokenizer |= folder.first_json("tokenizer/special_tokens_map.json")
    pad_token = tokenizer.get("pad_token") or _DEFAULT_PAD_TOKEN

    return PipelineConfig(
        scheduler=folder.first_json(SCHEDULER_FILE, "scheduler_config.json"),
        sample_size=sample_size,
        vae_scale=2 ** (vae_blocks - 1),  # Every block but the last doubles the size.
        scaling_factor=vae.get("scaling_factor", _DEFAULT_SCALING_FACTOR),
        prompt_tokens=text_encoder.get("max_position_embeddings", _DEFAULT_PROMPT_TOKENS),
        pad_token=pad_token["content"] if isinstance(pad_token, dict) else pad_token,
    )
