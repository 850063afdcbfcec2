"""Every built-in family, through the test that a plugin would call."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import support
import ultra_infer as ui
from ultra_infer.conformance import family_tests
from ultra_infer.models import qwen3
from ultra_infer.models.families import installed_families

COVERED = set()

DECODER = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SLIDING_LAST_LAYER = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
GRANITE = DECODER | {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.0625,
    "residual_multiplier": 0.263,
    "logits_scaling": 4,
}
DENSE_HYBRID = GRANITE | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 128}
SMOLLM3 = DECODER | {"num_hidden_layers": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GEMMA3 = DECODER | {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 5, "sliding_window_pattern": 2}
SEEING_GEMMA3 = {
    "text_config": GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "vision_config": {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 3, "intermediate_size": 16},
}
PHI3 = DECODER | {"pad_token_id": 0, "eos_token_id": 2}
SHORT_FACTORS = [1 + 0.2 * pair for pair in range(8)]
LONG_FACTORS = [1 + 3.0 * pair for pair in range(8)]
PARTIAL_LONGROPE = {
    "head_dim": 32,
    "hidden_size": 128,
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 32,
    "rope_scaling": {"type": "longrope", "short_factor": SHORT_FACTORS, "long_factor": LONG_FACTORS},
}
GPT2 = {"vocab_size": 300, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "eos_token_id": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}
ENCODER = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 16}
VIT = ENCODER | {"image_size": (32, 48), "patch_size": 8}
IDEFICS3 = {"vision_config": ENCODER | {"image_size": 32, "patch_size": 8}, "image_token_id": 299, "pad_token_id": 0}
DETR = {
    "backbone_config": {"model_type": "resnet", "out_features": ["stage4"]},
    "d_model": 32,
    "num_queries": 5,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 24,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 40,
}
DINOV2 = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 40, "patch_size": 8}
SEGFORMER = {"hidden_sizes": [8, 16, 24, 16], "depths": [1, 2, 1, 1], "num_attention_heads": [1, 2, 3, 2]}
SEGFORMER |= {"decoder_hidden_size": 12, "num_labels": 5}
RT_DETR_BACKBONE = {"model_type": "rt_detr_resnet", "embedding_size": 8, "out_indices": [2, 3, 4]}
RT_DETR = {
    "backbone_config": RT_DETR_BACKBONE | {"hidden_sizes": [16, 24, 32, 40], "depths": [1, 2, 1, 1]},
    "encoder_in_channels": [24, 32, 40],
    "encoder_hidden_dim": 16,
    "encoder_ffn_dim": 24,
    "encoder_attention_heads": 2,
    "decoder_in_channels": [16, 16, 16],
    "d_model": 32,
    "decoder_ffn_dim": 24,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "num_queries": 12,
    "num_labels": 3,
}
BASIC_RT_DETR = RT_DETR | {
    "backbone_config": RT_DETR_BACKBONE
    | {"hidden_sizes": [8, 24, 32, 40], "depths": [2, 1, 1, 1], "layer_type": "basic"},
    "hidden_expansion": 0.5,
    "encoder_layers": 2,
    "decoder_n_points": 3,
}
TEXT_ENCODER = ENCODER | {"hidden_size": 48, "vocab_size": 300, "max_position_embeddings": 200, "num_labels": 3}
DISTILBERT = {"dim": 48, "n_layers": 2, "n_heads": 3, "hidden_dim": 16, "vocab_size": 300, "num_labels": 3}
TEXT_ENCODERS = {
    "Bert": TEXT_ENCODER,
    "DistilBert": DISTILBERT | {"activation": "relu", "sinusoidal_pos_embds": True},
    "MPNet": TEXT_ENCODER,
    "Roberta": TEXT_ENCODER | {"type_vocab_size": 1},
    "XLMRoberta": TEXT_ENCODER | {"type_vocab_size": 1, "hidden_act": "gelu_new", "layer_norm_eps": 1e-3},
}
TEXT_HEADS = ("Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification")
EMBEDDERS = {
    "LlamaModel": DECODER,
    "MistralModel": DECODER | {"sliding_window": 5},
    "Qwen2Model": DECODER | SLIDING_LAST_LAYER,
    "Qwen3Model": DECODER | {"head_dim": 32},
}
ENCODER_DECODER = {
    "d_model": 64,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_layers": 3,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 48,
}
BART = ENCODER_DECODER | {"vocab_size": 300, "max_position_embeddings": 256}
T5 = {"vocab_size": 300, "d_model": 64, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 3}
T5 |= {"decoder_start_token_id": 0, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}
WHISPER = ENCODER_DECODER | {"num_mel_bins": 128, "max_source_positions": 100, "max_target_positions": 256}
TO_TIMM = {
    r"embedder\.embedder\.convolution": "conv1",
    r"embedder\.embedder\.normalization": "bn1",
    r"encoder\.stages\.(\d)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


def live_tests(architecture, configs, **settings):
    COVERED.add(architecture)
    return pytest.mark.live(family_tests(architecture, configs, **settings))


def pixels(height, width):
    return {"pixel_values": np.random.default_rng(0).standard_normal((2, 3, height, width), np.float32)}


def texts(with_types=False, padding=60):
    """Two rows, one of them padded, that are longer than the largest distance which relative positions tell apart."""
    input_ids = np.random.default_rng(0).integers(300, size=(2, 150))
    input_ids[0, 7] = 1  # RoBERTa does not count a padding token, even in the middle of a text.
    inputs = {"input_ids": input_ids, "attention_mask": (np.arange(150) < [[150], [150 - padding]]).astype(np.int64)}
    return inputs | {"token_type_ids": (np.arange(150) > [[20], [50]]).astype(np.int64)} if with_types else inputs


def use_timm_names(folder):
    """timm needs torchvision, so transformers runs its own ResNet, whose weights are then given timm's names."""
    weights = load_file(folder / "model.safetensors")
    for old, new in TO_TIMM.items():
        weights = {re.sub(old, new, name): array for name, array in weights.items()}
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"backbone": "resnet50", "backbone_config": None}))


def add_preprocessor(folder):
    (folder / "preprocessor_config.json").write_text(json.dumps({"max_image_size": {"longest_edge": 32}}))


test_llama = live_tests(
    "LlamaForCausalLM",
    {
        "biases": DECODER | {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3_ROPE},
        "tied": DECODER | {"tie_word_embeddings": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    },
)
test_mistral = live_tests(
    "MistralForCausalLM",
    {"window": DECODER | {"sliding_window": 5}, "no-window": DECODER | {"sliding_window": None, "head_dim": 32}},
)
test_qwen2 = live_tests("Qwen2ForCausalLM", {"window": DECODER | SLIDING_LAST_LAYER})
test_qwen3 = live_tests(
    "Qwen3ForCausalLM",
    {
        "yarn": DECODER | {"head_dim": 32, "rope_scaling": YARN_ROPE},
        "biases": DECODER | SLIDING_LAST_LAYER | {"attention_bias": True},
    },
)
test_granite = live_tests("GraniteForCausalLM", {"biases": GRANITE | {"attention_bias": True, "mlp_bias": True}})
test_granite_4 = live_tests(
    "GraniteMoeHybridForCausalLM",
    {
        "rotary": DENSE_HYBRID | {"position_embedding_type": "rope", "tie_word_embeddings": True},
        "no-positions": DENSE_HYBRID | {"position_embedding_type": "nope"},
    },
)
test_smollm3 = live_tests(
    "SmolLM3ForCausalLM",
    {
        "plain": SMOLLM3,
        "window": SMOLLM3 | {"no_rope_layers": [0, 1, 0, 1], "use_sliding_window": True, "sliding_window": 5},
    },
)
test_gemma3 = live_tests(
    "Gemma3ForCausalLM",
    {
        "plain": GEMMA3,
        "capped": GEMMA3 | {"final_logit_softcapping": 2.0, "attention_bias": True, "tie_word_embeddings": False},
    },
)
test_gemma3_that_sees = live_tests("Gemma3ForConditionalGeneration", {"text": SEEING_GEMMA3})
test_phi3 = live_tests(
    "Phi3ForCausalLM",
    {
        "window": PHI3 | {"sliding_window": 5},
        "partial-longrope": PHI3 | PARTIAL_LONGROPE,
        "long-factors-throughout": PHI3
        | {
            "original_max_position_embeddings": 16,
            "rope_scaling": {"type": "longrope", "short_factor": LONG_FACTORS, "long_factor": LONG_FACTORS},
        },
    },
)
test_gpt2 = live_tests(
    "GPT2LMHeadModel",
    {
        "plain": GPT2 | {"n_inner": 96},
        "scaled-by-layer": GPT2 | {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
        "unscaled": GPT2 | {"scale_attn_weights": False, "tie_word_embeddings": False, "activation_function": "relu"},
    },
)
test_idefics3 = live_tests(
    "Idefics3ForConditionalGeneration",
    {
        "llama": IDEFICS3 | {"text_config": DECODER | {"model_type": "llama"}},
        "qwen3": IDEFICS3 | {"text_config": DECODER | {"model_type": "qwen3", "head_dim": 32}},
    },
    edit=add_preprocessor,
    image_inputs=lambda tile: {"pixel_values": tile[None]},
)
test_resnet = live_tests(
    "ResNetForImageClassification",
    {
        "bottleneck": RESNET,
        "basic": RESNET | {"layer_type": "basic", "downsample_in_first_stage": True, "hidden_act": "silu"},
        "early-stride": RESNET | {"downsample_in_bottleneck": True, "hidden_act": "gelu_new"},
    },
    inputs=pixels(32, 48),
)
test_vit = live_tests(
    "ViTForImageClassification",
    {"plain": VIT, "no-bias": VIT | {"qkv_bias": False, "hidden_act": "quick_gelu"}},
    inputs=pixels(32, 48),
)
test_detr = live_tests("DetrForObjectDetection", {"resnet50": DETR}, inputs=pixels(64, 96), edit=use_timm_names)
test_dinov2 = live_tests(
    "Dinov2Model",
    {"plain": DINOV2, "gated": DINOV2 | {"use_swiglu_ffn": True, "qkv_bias": False}},
    inputs=pixels(24, 60),
)
test_dinov2_classifier = live_tests("Dinov2ForImageClassification", {"plain": DINOV2}, inputs=pixels(40, 40))
test_segformer = live_tests("SegformerForSemanticSegmentation", {"odd-sides": SEGFORMER}, inputs=pixels(70, 99))
test_rt_detr = live_tests(
    "RTDetrForObjectDetection", {"bottleneck": RT_DETR, "basic": BASIC_RT_DETR}, inputs=pixels(64, 96)
)
test_rt_detr = pytest.mark.filterwarnings(support.TIES_ON_OPENVINO)(test_rt_detr)
TIMM = {name for name in installed_families().architectures() if name.startswith("timm/")}
COVERED |= TIMM  # test_vision_families.py has these, against timm.
test_bart = live_tests(
    "BartForConditionalGeneration",
    {"tied": BART, "scaled": BART | {"scale_embedding": True, "tie_word_embeddings": False}},
)
test_t5 = live_tests(
    "T5ForConditionalGeneration",
    {
        "first": T5,
        "gated": T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3},
    },
)
for stem, config in TEXT_ENCODERS.items():
    for head in ("Model", "ForSequenceClassification", "ForTokenClassification"):
        globals()[f"test_{stem}{head}"] = live_tests(stem + head, {"padded": config}, inputs=texts(stem == "Bert"))
    COVERED.add(f"{stem}ForMaskedLM")  # The test below has these.
for name, config in EMBEDDERS.items():
    # Padding that is longer than a sliding window sees no token at all, and then has no defined state.
    globals()[f"test_{name}"] = live_tests(name, {"padded": config}, inputs=texts(padding=4))
COVERED.add("WhisperForConditionalGeneration")  # tests/tasks/test_transcribe.py has it, with its spectrogram.


@pytest.mark.live
@pytest.mark.parametrize("stem", TEXT_ENCODERS)
def test_a_pretrained_checkpoint_is_its_encoder(stem, tmp_path):
    import torch
    import transformers

    model_class = getattr(transformers, f"{stem}ForMaskedLM")
    reference = model_class(model_class.config_class(**TEXT_ENCODERS[stem])).eval()
    reference.save_pretrained(tmp_path)
    inputs = texts(stem == "Bert")
    with torch.no_grad():
        expected = reference.base_model(**{name: torch.tensor(array) for name, array in inputs.items()})[0]
    with ui.load(tmp_path, task="tensor") as model:
        np.testing.assert_allclose(model.predict(inputs)["last_hidden_state"], expected, atol=1e-4)


def test_every_registered_architecture_has_a_case():
    assert set(installed_families().architectures()) == COVERED


@pytest.mark.live
def test_a_family_that_swaps_two_norms_fails(tmp_path, monkeypatch):
    correct_init = qwen3.Attention.__init__

    def swap_norms(self, *arguments):
        correct_init(self, *arguments)
        self.q_norm.norm, self.k_norm.norm = self.k_norm.norm, self.q_norm.norm

    monkeypatch.setattr(qwen3.Attention, "__init__", swap_norms)
    with pytest.raises(AssertionError, match="the logits of a text on .*, against transformers"):
        family_tests("Qwen3ForCausalLM", {})(DECODER, tmp_path, monkeypatch)


def test_an_architecture_that_no_family_builds_fails(tmp_path, monkeypatch):
    with pytest.raises(AssertionError, match="no installed model family builds SwinForImageClassification"):
        family_tests("SwinForImageClassification", {})({}, tmp_path, monkeypatch)
