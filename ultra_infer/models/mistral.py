"""Mistral (Jiang et al., 2023): a Llama whose layers attend to a sliding window of tokens."""

from typing import ClassVar

from pydantic import PositiveInt

from ultra_infer import nn
from ultra_infer.models import llama


class Config(llama.Config):
    """The config.json of a Mistral. Later releases set `sliding_window` to null, and see the whole context."""

    default_context: ClassVar[int] = 131072
    unimplemented_keys = llama.UNIMPLEMENTED_KEYS

    sliding_window: PositiveInt | None = 4096

    @property
    def has_qkv_bias(self) -> bool:
        """Attention has no biases, whatever `attention_bias` says."""
        return False

    @property
    def has_output_bias(self) -> bool:
        """Attention has no biases, whatever `attention_bias` says."""
        return False

    def attention_window(self, layer: int) -> int | None:
        """Return the window, which every layer has unless `layer_types` says otherwise."""
        sees_all = self.layer_types and self.layer_types[layer] == "full_attention"
        return None if sees_all else self.sliding_window


class Model(llama.Model):
    """Llama's layers, with Mistral's config."""

    config_class = Config


FAMILY = nn.Family(
    "mistral",
    {"MistralForCausalLM": llama.CAUSAL_LM, "MistralModel": llama.EMBEDDER},
    language_model=Model,
    default_context=Config.default_context,
)
