"""OLMo 2 (Team OLMo, 2024), as a model family in a package of its own.

It is a Llama with two changes: queries and keys are normalised, and a block's norms come after attention and the MLP.
"""

from pydantic import PositiveFloat

from ultra_infer import nn
from ultra_infer.models import llama


class Config(llama.Config):
    """The config.json of an OLMo 2."""

    rms_norm_eps: PositiveFloat = 1e-5


class Attention(llama.Attention):
    """Llama's attention, with one norm over all query heads together and one over all key heads."""

    def __init__(self, scope: nn.NameScope, config: llama.Config, layer: int) -> None:
        super().__init__(scope, config, layer)
        self.q_norm = nn.RMSNorm(scope / "q_norm", config.query_size, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(scope / "k_norm", config.key_size, config.rms_norm_eps)

    def __call__(self, x: str, rotary: nn.Rotary, cache: nn.AttentionCache) -> str:
        query, key, value = self.qkv_proj(x)
        query = rotary(self.scope, self.q_norm(query), heads=self.heads)
        key = rotary(self.scope, self.k_norm(key), heads=self.key_heads)
        mask = cache.causal_mask()
        return self.o_proj(cache.attend(self.scope, self.layer, query, key, value, mask, heads=self.heads))


class Block(llama.Block):
    """Attention and then the MLP. The result of each is normalised before it joins the residual stream."""

    def __init__(self, scope: nn.NameScope, config: llama.Config, layer: int) -> None:
        size = config.hidden_size
        self.scope = scope
        self.self_attn = Attention(scope / "self_attn", config, layer)
        self.post_attention_layernorm = nn.RMSNorm(scope / "post_attention_layernorm", size, config.rms_norm_eps)
        self.mlp = llama.MLP(scope / "mlp", config)
        self.post_feedforward_layernorm = nn.RMSNorm(scope / "post_feedforward_layernorm", size, config.rms_norm_eps)

    def __call__(self, x: str, rotary: nn.Rotary, cache: nn.AttentionCache) -> str:
        x = self.scope.op("Add", x, self.post_attention_layernorm(self.self_attn(x, rotary, cache)))
        return self.scope.op("Add", x, self.post_feedforward_layernorm(self.mlp(x)))


class Model(llama.Model):
    """Llama's stack of blocks, with OLMo 2's."""

    config_class = Config
    block_class = Block


FAMILY = nn.Family(
    "olmo2", {"Olmo2ForCausalLM": llama.CAUSAL_LM}, language_model=Model, default_context=Config.default_context
)
