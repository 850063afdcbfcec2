"""Small models for the tests of the TensorRT backend, which need neither a download nor PyTorch."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

import ultra_infer as ui
from ultra_infer.generation.decoder_signature import DecoderSignature
from ultra_infer.models import conversion
from ultra_infer.sources.folder import ModelFolder

VOCABULARY = 97
CONTEXT = 600


def small_decoder(folder, *, hidden=64, head_size=16, gain=1.0, **config):
    """Save a Mistral of two layers, whose tokens are spelt as their numbers. `gain` scales its embeddings."""
    shapes = {"embed_tokens": (VOCABULARY, hidden), "norm": (hidden,)}
    for layer in ("layers.0", "layers.1"):
        shapes[f"{layer}.self_attn.q_proj"] = (4 * head_size, hidden)
        shapes[f"{layer}.self_attn.k_proj"] = shapes[f"{layer}.self_attn.v_proj"] = (2 * head_size, hidden)
        shapes[f"{layer}.self_attn.o_proj"] = (hidden, 4 * head_size)
        shapes[f"{layer}.mlp.gate_proj"] = shapes[f"{layer}.mlp.up_proj"] = (96, hidden)
        shapes[f"{layer}.mlp.down_proj"] = (hidden, 96)
        shapes[f"{layer}.input_layernorm"] = shapes[f"{layer}.post_attention_layernorm"] = (hidden,)
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape, np.float32) * 0.15
        weights[f"model.{name}.weight"] = noise + 1 if len(shape) == 1 else noise
    weights["model.embed_tokens.weight"] *= gain

    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    sizes = {"vocab_size": VOCABULARY, "hidden_size": hidden, "intermediate_size": 96, "head_dim": head_size}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "tie_word_embeddings": True}
    context = {"max_position_embeddings": CONTEXT, "sliding_window": None}
    (folder / "config.json").write_text(json.dumps(model | sizes | context | config))

    words = tokenizers.models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def graphs_of(checkpoint, precision):
    """Return the graphs that a checkpoint's family writes for a precision, by their roles."""
    paths = conversion.convert(ModelFolder(checkpoint), precision, ui.Cache())
    return {role: ui.Graph.load(path) for role, path in paths.items()}


def decoder_option(graph, backend, *, rows=4, context=CONTEXT, **settings):
    """Return an option for a decoder's graph, with the ranges that the task `generate` would give it."""
    ranges = DecoderSignature(graph).shape_ranges(rows, 256, context, source=128)
    return ui.RuntimeOption(graph, backend=backend, task_shapes=ranges, verify="off", **settings)


def decoder_inputs(graph, lengths, token_count, first_logit=0):
    """Return random inputs for one call of a decoder, whose rows have these lengths in a cache that is padded."""
    random = np.random.default_rng(1)
    rows = len(lengths)
    inputs = {
        "input_ids": random.integers(VOCABULARY, size=(rows, token_count)),
        "lengths": np.array(lengths),
        "first_logit": np.full(rows, first_logit),
    }
    for info in graph.inputs:
        if info.name.startswith("past."):
            _, heads, _, head_size = info.shape
            inputs[info.name] = random.standard_normal((rows, heads, max(lengths), head_size), np.float32)
    return inputs
