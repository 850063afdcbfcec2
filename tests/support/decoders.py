"""A tiny decoder with random weights and a real tokenizer."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

import ultra_infer as ui
from support import SMOLLM
from ultra_infer.sources.hub import HubFolder

VOCABULARY, CONTEXT = 49152, 700


def add_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(HubFolder(SMOLLM, None, ui.Cache()).path(name), folder / name)
    return folder


def tiny_llama(folder, **changes):
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 64}
    config |= {"intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"tie_word_embeddings": True, "max_position_embeddings": CONTEXT, "eos_token_id": 2}
    shapes = {"embed_tokens": (VOCABULARY, 64), "norm": (64,)}
    for layer in range(2):
        parts = dict.fromkeys(
            ("self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"), (64, 64)
        )
        parts |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (32, 64))
        parts |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (64,))
        shapes |= {f"layers.{layer}.{part}": shape for part, shape in parts.items()}
    random = np.random.default_rng(0)
    weights = {
        f"model.{n}.weight": random.standard_normal(s, np.float32) * 0.3 + (len(s) == 1) for n, s in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes))
    return add_tokenizer(folder)
