"""Qwen3 (Yang et al., 2025): a Qwen2 that drops the biases, and normalises each query head and key head instead."""

from typing import ClassVar

from ultra_infer import nn
from ultra_infer.models import llama, qwen2

_DEFAULT_HEAD_SIZE = 128


class Config(qwen2.Config):
    """The config.json of a Qwen3. Its sliding windows are Qwen2's."""

    default_context: ClassVar[int] = 32768
    unimplemented_keys = llama.UNIMPLEMENTED_KEYS

    @property
    def head_size(self) -> int:
        """The width of one head, which does not follow from `hidden_size`."""
        return self.head_dim or _DEFAULT_HEAD_SIZE

    @property
    def has_qkv_bias(self) -> bool:
        """Attention has biases only where the config asks for them."""
        return self.attention_bias

    @property
    def has_output_bias(self) -> bool:
        """Attention has biases only where the config asks for them."""
        return self.attention_bias


class Attention(llama.Attention):
    """Llama's attention, with `q_norm` and `k_norm` before the rotation."""

    def __init__(self, scope: nn.NameScope, config: llama.Config, layer: int) -> None:
        super().__init__(scope, config, layer)
        self.q_norm = nn.HeadNorm(nn.RMSNorm(scope / "q_norm", config.head_size, config.rms_norm_eps), self.heads)
        self.k_norm = nn.HeadNorm(nn.RMSNorm(scope / "k_norm", config.head_size, config.rms_norm_eps), self.key_heads)

    def __call__(self, x: str, rotary: nn.Rotary, cache: llama.Cache) -> str:
        mask = cache.causal_mask(self.window)
        query, key, value = self.qkv_proj(x)
        query = rotary(self.scope, self.q_norm(query), heads=self.heads)
        key = rotary(self.scope, self.k_norm(key), heads=self.key_heads)
        return self.o_proj(cache.attend(self.scope, self.layer, query, key, value, mask, heads=self.heads))


class Block(llama.Block):
    """Llama's block, with Qwen3's attention."""

    attention_class = Attention


class Model(llama.Model):
    """Llama's stack of blocks, with Qwen3's."""

    config_class = Config
    block_class = Block


FAMILY = nn.Family(
    "qwen3",
    {"Qwen3ForCausalLM": llama.CAUSAL_LM, "Qwen3Model": llama.EMBEDDER},
    language_model=Model,
    default_context=Config.default_context,
)
