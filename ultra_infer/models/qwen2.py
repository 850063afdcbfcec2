"""Qwen2 (Yang et al., 2024): a Llama with biases on its queries, keys and values, and optional sliding windows."""

from typing import ClassVar

from pydantic import PositiveInt

from ultra_infer import nn
from ultra_infer.models import llama


class Config(llama.Config):
    """The config.json of a Qwen2 or a Qwen2.5."""

    default_context: ClassVar[int] = 32768
    unimplemented_keys = llama.UNIMPLEMENTED_KEYS

    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28
    """How many layers at the start see the whole context, where `layer_types` does not say which do."""

    @property
    def has_qkv_bias(self) -> bool:
        """The query, key and value projections always have a bias."""
        return True

    @property
    def has_output_bias(self) -> bool:
        """The output projection never has one."""
        return False

    def attention_window(self, layer: int) -> int | None:
        """Return the window if windows are switched on and this layer slides, and otherwise None."""
        return self.sliding_window if self.use_sliding_window and self._slides(layer) else None

    def _slides(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "sliding_attention"
        return layer >= self.max_window_layers


class Model(llama.Model):
    """Llama's layers, with Qwen2's config."""

    config_class = Config


FAMILY = nn.Family(
    "qwen2",
    {"Qwen2ForCausalLM": llama.CAUSAL_LM, "Qwen2Model": llama.EMBEDDER},
    language_model=Model,
    default_context=Config.default_context,
)
