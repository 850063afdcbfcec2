"""The decoder of Llama, Mistral, Qwen2 and Qwen3, as transformers lays it out."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pydantic
from pydantic import PositiveFloat, PositiveInt

from ultra_infer.base.settings import StrictModel
from ultra_infer.contract.state import StateSpec, StateTensor
from ultra_infer.graph import GraphBuilder
from ultra_infer.graph.attention import write_mask, write_positions
from ultra_infer.graph.quantising import Matrix
from ultra_infer.models.architecture import Architecture
from ultra_infer.models.checkpoint import Weights
from ultra_infer.models.layers import Activation, activate
from ultra_infer.models.rotary import Rope, tables
from ultra_infer.nn import FIRST_LOGIT, IMAGE_ROWS
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import parse_config

OPSET = 23
WEIGHT_PRECISIONS = ("int8", "int4", "fp16", "fp32", "bf16")
_SHARE_IN_8_BITS = 0.2
DEFAULT_CONTEXTS = {"llama": 2048, "mistral": 131072, "qwen2": 32768, "qwen3": 32768}


class DecoderConfig(StrictModel):
    model_type: Literal["llama", "mistral", "qwen2", "qwen3"]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Activation = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    max_position_embeddings: PositiveInt | None = None
    rope_parameters: Rope
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_interleaved: Literal[False] = False
    use_mrope: Literal[False] = False
    # These only say how the model was trained, or by what.
    pretraining_tp: int = 1
    is_llama_config: bool = True
    unsloth_fixed: bool = False
    unsloth_version: str = ""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """transformers 4 kept the base and the scaling apart, and once called the scaling's kind `type`."""
        rest = dict(values)
        rope = {"rope_theta": rest.pop("rope_theta", None), **(rest.pop("rope_scaling", None) or {})}
        rope |= rest.get("rope_parameters") or {}
        rope = {"rope_type": rope.pop("type", None)} | rope
        window = {"sliding_window": 4096} if rest.get("model_type") != "llama" else {}
        return window | rest | {"rope_parameters": {key: value for key, value in rope.items() if value is not None}}

    @pydantic.model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.num_attention_heads % self.key_heads or self.head_size % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        return self

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or (128 if self.model_type == "qwen3" else self.hidden_size // self.num_attention_heads)

    def window(self, layer: int) -> int | None:
        if self.model_type in ("llama", "mistral"):
            return self.sliding_window if self.model_type == "mistral" else None
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if self.use_sliding_window and slides else None


class Decoder:
    """`prefix` is where its weights are in the checkpoint."""

    def __init__(self, g: GraphBuilder, weights: Weights, config: DecoderConfig, prefix: str, precision: str) -> None:
        self.g, self.weights, self.config, self.prefix = g, weights, config, prefix
        self.precision = "fp32" if precision == "bf16" else precision  # The engine rounds those itself.
        self.delicate = _delicate(config, prefix) if precision == "int4" else set()

    def write(self, with_images: bool = False) -> None:
        g, config, size = self.g, self.config, self.config.hidden_size
        ids, lengths = g.input("input_ids", np.int64, ["batch", "new"]), g.input("lengths", np.int64, ["batch"])
        first = g.input(FIRST_LOGIT, np.int64, ["batch"])
        # Four bits are too few for the two matrices that touch the vocabulary.
        outer = "int8" if self.precision == "int4" else self.precision
        table = self.matrix(f"{self.prefix}.embed_tokens", config.vocab_size, size, precision=outer)
        x = table.look_up(ids)
        if with_images:
            rows = g.input(IMAGE_ROWS, np.float32, ["batch", "new", size])
            x = g.op("Where", g.op("Unsqueeze", g.op("Less", ids, 0), [2]), rows, x)
        caches = [
            [StateTensor(f"past.{layer}.{part}", f"present.{layer}.{part}", 2) for part in ("key", "value")]
            for layer in range(config.num_hidden_layers)
        ]
        spec = StateSpec(tuple(tensor for pair in caches for tensor in pair), ids, lengths=lengths)
        for tensor in spec.tensors:
            g.input(tensor.input, np.float32, ["batch", config.key_heads, "past", config.head_size])
        positions, key_positions = write_positions(g, ids, lengths, spec.tensors[0].input)
        mask = functools.cache(lambda window: write_mask(g, positions, key_positions, window))
        context = config.max_position_embeddings or DEFAULT_CONTEXTS[config.model_type]
        angles = map(g.weight, ("cos", "sin"), tables(config.rope_parameters, config.head_size, context))
        rotation, presents = [*angles, positions], []
        for layer, cache in enumerate(caches):
            name = f"{self.prefix}.layers.{layer}"
            y = self.norm(f"{name}.input_layernorm", x, size)
            y, *kept = self.attend(f"{name}.self_attn", y, rotation, mask(config.window(layer)), cache)
            x = self.add(name, x, y)
            x = self.add(
                name, x, self.feed_forward(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x, size))
            )
            presents += kept
        x = g.op("Slice", x, g.op("Gather", first, [0]), [2**31 - 1], [1])
        head = table if config.tie_word_embeddings else self.matrix("lm_head", config.vocab_size, size, precision=outer)
        logits = head.project(self.norm(f"{self.prefix}.norm", x, size))
        g.output(logits, "logits", np.float32, ["batch", "wanted", config.vocab_size])
        for present, tensor in zip(presents, spec.tensors, strict=True):
            g.output(present, tensor.output, np.float32, ["batch", config.key_heads, "total", config.head_size])
        g.metadata |= spec.to_metadata()

    def attend(self, name: str, x: str, rotation: list[str], mask: str, cache: list[StateTensor]) -> list[str]:
        g, config, size = self.g, self.config, self.config.head_size
        heads = {"q": config.num_attention_heads, "k": config.key_heads, "v": config.key_heads}
        widths = {f"{part}_proj": count * size for part, count in heads.items()}
        biased = config.attention_bias and config.model_type in ("llama", "qwen3")
        *turned, value = self.linear(name, widths, x, config.hidden_size, biased or config.model_type == "qwen2")
        for index, part in enumerate("qk"):
            if config.model_type == "qwen3":
                y = self.norm(f"{name}.{part}_norm", g.op("Reshape", turned[index], [0, 0, heads[part], size]), size)
                turned[index] = g.op("Reshape", y, [0, 0, heads[part] * size])
            with g.scope(name):
                turned[index] = g.op("RotaryEmbedding", turned[index], *rotation, num_heads=heads[part])
        with g.scope(name):
            pasts = [tensor.input for tensor in cache]
            y, *presents = g.op_n(
                3, "Attention", *turned, value, mask, *pasts, q_num_heads=heads["q"], kv_num_heads=heads["k"]
            )
        return [*self.linear(name, {"o_proj": config.hidden_size}, y, heads["q"] * size, biased), *presents]

    def feed_forward(self, name: str, x: str) -> str:
        size, wide, biased = self.config.hidden_size, self.config.intermediate_size, self.config.mlp_bias
        gate, up = self.linear(name, {"gate_proj": wide, "up_proj": wide}, x, size, biased)
        with self.g.scope(name):
            x = self.g.op("Mul", activate(self.g, self.config.hidden_act, gate), up)
        return self.linear(name, {"down_proj": size}, x, wide, biased)[0]

    def linear(self, name: str, widths: Mapping[str, int], x: str, size: int, biased: bool) -> list[str]:
        """Projections of one input run as one, which reads it once."""

        def joined(kind: str, *columns: int) -> Any:
            return np.concatenate(
                [self.weights.get(f"{name}.{part}.{kind}", n, *columns) for part, n in widths.items()]
            )

        with self.g.scope(f"{name}.{'+'.join(widths)}"):
            precision = "int8" if f"{name}.{next(iter(widths))}" in self.delicate else self.precision
            x = Matrix(self.g, joined("weight", size), precision).project(x)
            x = self.g.op("Add", x, self.g.weight("bias", joined("bias"))) if biased else x
            return self.g.op_n(len(widths), "Split", x, list(widths.values()), axis=2) if len(widths) > 1 else [x]

    def matrix(self, name: str, rows: int, columns: int, precision: str) -> Matrix:
        with self.g.scope(name):
            return Matrix(self.g, self.weights.get(f"{name}.weight", rows, columns), precision)

    def norm(self, name: str, x: str, size: int) -> str:
        with self.g.scope(name):
            scale = self.g.weight("weight", self.weights.get(f"{name}.weight", size))
            return self.g.op("RMSNormalization", x, scale, epsilon=self.config.rms_norm_eps)

    def add(self, name: str, x: str, y: str) -> str:
        with self.g.scope(name):
            return self.g.op("Add", x, y)


def _delicate(config: DecoderConfig, prefix: str) -> set[str]:
    """The projections that keep 8 bits in an int4 model: those that lose most, up to a share of the layers' weights."""
    layers, wide = config.num_hidden_layers, config.intermediate_size
    queries = config.num_attention_heads * config.head_size
    joined = queries + 2 * config.key_heads * config.head_size
    attention = [(f"{layer}.self_attn.q_proj", joined) for layer in range(layers)]
    last_first = [(f"{layer}.mlp.down_proj", wide) for layer in reversed(range(layers))]
    room, names = _SHARE_IN_8_BITS * layers * (joined + queries + 3 * wide), set()
    for name, size in (*last_first[:2], *attention, *last_first[2:]):
        if size <= room:
            room -= size
            names.add(f"{prefix}.layers.{name}")
    return names


def build(folder: ModelFolder, output: Path, precision: str | None) -> None:
    config = parse_config(DecoderConfig, folder.json("config.json"), f"config.json of {folder.name}")
    weights, unused = Weights(folder), ["rotary_emb.inv_freq", *["lm_head."] * config.tie_word_embeddings]
    with GraphBuilder(output / "decoder.onnx", OPSET) as g, weights.converting(*unused):
        Decoder(g, weights, config, "model", str(precision)).write()


ARCHITECTURES = {
    f"{family}ForCausalLM": Architecture("generate", build, version=2, weight_precisions=WEIGHT_PRECISIONS)
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
}
