"""Tiny made-up models, one or more for each task, and a font. Nothing here comes from a trained model."""

import json
import string
import struct
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers

SPECIAL_TOKENS = ["<unk>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>"]
VOCABULARY = [*SPECIAL_TOKENS, "007", *string.digits, *" .,:", *string.ascii_lowercase]
CONTEXT = 272
"""`bench` needs room for a prompt of 128 tokens and an answer of 128."""
COLOURS = {"0": "red", "1": "green", "2": "blue"}
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}. {% endfor %}a"
)

COLOUR_CLASSIFIER = """colours (float[n, 3, 16, 16] x) => (float[n, 3] y) {
    first = Conv(x, mix)
    first_active = Relu(first)
    second = Conv(first_active, mix)
    second_active = Relu(second)
    third = Conv(second_active, mix)
    pooled = GlobalAveragePool(third)
    y = Flatten(pooled)
}"""
BIASED_CLASSIFIER = """biased (float[n, 3, h, w] x, float[3] bias) => (float[n, 3] y) {
    means = ReduceMean<axes = [2, 3], keepdims = 0>(x)
    y = Add(means, bias)
}"""
# Its boxes are fixed, and the scores of its three classes follow the picture's three colours.
YOLO_DETECTOR = """detector (float[n, 3, 32, 32] images) => (float[n, 7, 21] output0) {
    means = ReduceMean<axes = [2, 3], keepdims = 0>(images)
    rows = MatMul(means, colour_to_row)
    column = Unsqueeze(rows, last_axis)
    scores = Mul(column, anchor_strength)
    output0 = Add(scores, boxes)
}"""
COLOUR_SEGMENTER = "segmenter (float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Add(x, x) }"
PERCEPTRON = """perceptron (float[1, 4] x) => (float[1, 4] y, int64[1] best) {
    first = MatMul(x, w1)
    hidden = Tanh(first)
    second = MatMul(hidden, w2)
    y = Sigmoid(second)
    best = ArgMax<axis = 1, keepdims = 0>(y)
}"""
NEGATION = "negation (float[1, 4] y) => (float[1, 4] z) { z = Neg(y) }"
TOKEN_TABLE = """encoder (int64[n, t] input_ids) => (float[n, t, 4] last_hidden_state) {
    last_hidden_state = Gather(table, input_ids)
}"""
DARK_PIXEL_FINDER = """det (float[n, 3, h, w] x) => (float[n, 1, h, w] map) {
    brightness = ReduceMean<axes = [1]>(x)
    steep = Mul(brightness, gain)
    map = Sigmoid(steep)
}"""
NEVER_TURNS = """cls (float[n, 3, 8, 24] x) => (float[n, 2] upright) {
    means = ReduceMean<axes = [2, 3], keepdims = 0>(x)
    nothing = MatMul(means, zeros)
    upright = Add(nothing, chances)
}"""
# It reads each third of a line as one character: the one that stands for its colour.
COLOUR_READER = """rec (float[n, 3, 8, 24] x) => (float[n, 3, 5] chances) {
    thirds = AveragePool<kernel_shape = [8, 8], strides = [8, 8]>(x)
    row = ReduceMean<axes = [2], keepdims = 0>(thirds)
    steps = Transpose<perm = [0, 2, 1]>(row)
    logits = MatMul(steps, colour_to_class)
    chances = Softmax<axis = 2>(logits)
}"""
DENOISER = """unet (float[n, 3, 4, 4] sample, float[1] timestep, float[n, t, 4] states) => (float[n, 3, 4, 4] noise) {
    mean_state = ReduceMean<axes = [1], keepdims = 0>(states)
    tint = MatMul(mean_state, state_to_colour)
    tint_map = Unsqueeze(tint, picture_axes)
    share = Mul(timestep, share_per_step)
    scaled = Mul(sample, share)
    noise = Add(scaled, tint_map)
}"""
LATENT_DECODER = "vae (float[n, 3, 4, 4] latent) => (float[n, 3, 4, 4] picture) { picture = Tanh(latent) }"


def write_json(path: Path, values) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values) + "\n")


def write_graph(path: Path, text: str, metadata=None, **weights) -> None:
    """Save a graph that is given in ONNX's text format. A weight is float32 unless it is an int64 array."""
    graph = onnx.parser.parse_graph(text)
    for name, values in weights.items():
        is_index = isinstance(values, np.ndarray) and values.dtype == np.int64
        graph.initializer.append(onnx.numpy_helper.from_array(values if is_index else np.float32(values), name))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    onnx.helper.set_model_props(model, metadata or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def write_tokenizer(folder: Path) -> None:
    """Save a tokenizer with one token for each character, and one for the text 007."""
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, [], unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def write_graphs(folder: Path) -> None:
    """Save the models that are ONNX files already."""
    random = np.random.default_rng(0)
    write_graph(folder / "colours.onnx", COLOUR_CLASSIFIER, mix=(1.5 * np.eye(3) + 0.1)[..., None, None])
    write_graph(folder / "biased.onnx", BIASED_CLASSIFIER)
    save_file({"bias": np.float32([0.25, -0.5, 0])}, folder / "bias.safetensors")
    write_graph(folder / "segmenter.onnx", COLOUR_SEGMENTER)
    write_graph(
        folder / "perceptron.onnx", PERCEPTRON, w1=random.normal(size=(4, 96)), w2=random.normal(0, 0.1, (96, 4))
    )
    write_graph(folder / "negation.onnx", NEGATION)
    _write_detector(folder / "detector.onnx")
    _write_ocr(folder / "ocr")
    _write_pipeline(folder / "pipeline", random)
    write_graph(folder / "encoder" / "model.onnx", TOKEN_TABLE, table=random.normal(size=(len(VOCABULARY), 4)))
    write_json(folder / "encoder" / "config.json", {"architectures": ["BertModel"], "max_position_embeddings": 128})
    write_tokenizer(folder / "encoder")


def _write_detector(path: Path) -> None:
    boxes = np.zeros((7, 21))
    boxes[:4, :3] = np.transpose([[10, 14, 12, 8], [12, 14, 12, 8], [24, 18, 8, 8]])
    strength = np.zeros(21)
    strength[:3] = [1.0, 0.9, 0.7]
    ultralytics_metadata = {"task": "detect", "names": "{0: 'red', 1: 'green', 2: 'blue'}", "imgsz": "[32, 32]"}
    write_graph(
        path,
        YOLO_DETECTOR,
        ultralytics_metadata,
        colour_to_row=np.eye(3, 7, 4),
        last_axis=np.int64([2]),
        anchor_strength=strength,
        boxes=boxes,
    )


def _write_ocr(folder: Path) -> None:
    write_graph(folder / "det.onnx", DARK_PIXEL_FINDER, gain=-20)
    write_graph(folder / "cls.onnx", NEVER_TURNS, zeros=np.zeros((3, 2)), chances=[0.8, 0.2])
    write_graph(folder / "rec.onnx", COLOUR_READER, {"character": "b\ng\nr"}, colour_to_class=8 * np.eye(3, 5, 1))


def _write_pipeline(folder: Path, random: np.random.Generator) -> None:
    write_graph(folder / "text_encoder" / "model.onnx", TOKEN_TABLE, table=random.normal(size=(len(VOCABULARY), 4)))
    write_graph(
        folder / "unet" / "model.onnx",
        DENOISER,
        state_to_colour=random.normal(0, 0.1, (4, 3)),
        picture_axes=np.int64([2, 3]),
        share_per_step=0.01,
    )
    write_graph(folder / "vae_decoder" / "model.onnx", LATENT_DECODER)
    write_tokenizer(folder / "tokenizer")
    write_json(folder / "model_index.json", {"_class_name": "StableDiffusionPipeline"})
    write_json(folder / "text_encoder" / "config.json", {"max_position_embeddings": 40})
    write_json(folder / "vae_decoder" / "config.json", {"block_out_channels": [3], "scaling_factor": 1.5})
    scheduler = {"_class_name": "DDIMScheduler", "num_train_timesteps": 100}
    write_json(folder / "scheduler" / "scheduler_config.json", scheduler)


class Checkpoint:
    """Random weights under the names that transformers gives them."""

    def __init__(self) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self._random = np.random.default_rng(0)

    def add(self, name: str, *shape: int, mean: float = 0, spread: float = 0.1) -> None:
        self.weights[name] = self._random.normal(mean, spread, shape)

    def add_layer(self, name: str, *shape: int) -> None:
        self.add(f"{name}.weight", *shape, spread=0.3)
        self.add(f"{name}.bias", shape[0])

    def add_norm(self, name: str, size: int) -> None:
        self.add(f"{name}.weight", size, mean=1)
        self.add(f"{name}.bias", size)

    def save(self, folder: Path, config: dict) -> None:
        write_json(folder / "config.json", config)
        halved = {name: values.astype(np.float16) for name, values in self.weights.items()}
        save_file(halved, folder / "model.safetensors", {"format": "pt"})


def write_checkpoints(folder: Path) -> None:
    """Save the models whose graphs ultra-infer builds from safetensors."""
    _write_language_model(folder / "llama", "LlamaForCausalLM", "llama", width=64)
    _write_language_model(folder / "qwen2", "Qwen2ForCausalLM", "qwen2", width=16)
    _write_language_model(folder / "qwen3", "Qwen3ForCausalLM", "qwen3", width=16)
    _write_language_model(folder / "mistral", "MistralForCausalLM", "mistral", width=16)
    _write_idefics3(folder / "idefics3")
    _write_resnet(folder / "resnet")
    _write_vit(folder / "vit")


def _add_decoder(checkpoint: Checkpoint, prefix: str, model_type: str, width: int) -> dict:
    """Add a decoder of one layer, and return its config.

    It favours the token after the last one in the vocabulary by a wide margin, so that its greedy answer is the same
    in every precision and on every CPU.
    """
    head_size = 8
    layer = f"{prefix}.layers.0"
    checkpoint.add(f"{prefix}.embed_tokens.weight", len(VOCABULARY), width, spread=1)
    embeddings = checkpoint.weights[f"{prefix}.embed_tokens.weight"]
    embeddings *= np.sqrt(width) / np.linalg.norm(embeddings, axis=1, keepdims=True)
    checkpoint.weights["lm_head.weight"] = np.roll(embeddings, 1, axis=0) * 6 / width
    for name in (f"{prefix}.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        checkpoint.add(f"{name}.weight", width, mean=1)
    for name, rows in {"q_proj": width, "k_proj": head_size, "v_proj": head_size}.items():
        checkpoint.add(f"{layer}.self_attn.{name}.weight", rows, width, spread=width**-0.5)
        if model_type == "qwen2":
            checkpoint.add(f"{layer}.self_attn.{name}.bias", rows)
    for name in ("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"):
        checkpoint.add(f"{layer}.{name}.weight", width, width, spread=0.3 * width**-0.5)
    if model_type == "qwen3":
        checkpoint.add(f"{layer}.self_attn.q_norm.weight", head_size, mean=1)
        checkpoint.add(f"{layer}.self_attn.k_norm.weight", head_size, mean=1)
    return {
        "model_type": model_type,
        "vocab_size": len(VOCABULARY),
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": width // head_size,
        "num_key_value_heads": 1,
        "head_dim": head_size,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": VOCABULARY.index("</s>"),
    }


def _write_chat_files(folder: Path) -> None:
    write_tokenizer(folder)
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>", "chat_template": CHAT_TEMPLATE})
    write_json(folder / "generation_config.json", {"max_new_tokens": 6, "temperature": 0})


def _write_language_model(folder: Path, architecture: str, model_type: str, width: int) -> None:
    checkpoint = Checkpoint()
    config = _add_decoder(checkpoint, "model", model_type, width)
    if model_type == "mistral":
        config["sliding_window"] = 4
    checkpoint.save(folder, {"architectures": [architecture], **config})
    _write_chat_files(folder)


def _write_idefics3(folder: Path) -> None:
    checkpoint = Checkpoint()
    text_config = _add_decoder(checkpoint, "model.text_model", "llama", width=16)
    layer = "model.vision_model.encoder.layers.0"
    checkpoint.add_layer("model.vision_model.embeddings.patch_embedding", 8, 3, 4, 4)
    checkpoint.add("model.vision_model.embeddings.position_embedding.weight", 16, 8)
    for name in (f"{layer}.layer_norm1", f"{layer}.layer_norm2", "model.vision_model.post_layernorm"):
        checkpoint.add_norm(name, 8)
    for name in (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "self_attn.out_proj",
        "mlp.fc1",
        "mlp.fc2",
    ):
        checkpoint.add_layer(f"{layer}.{name}", 8, 8)
    checkpoint.add("model.connector.modality_projection.proj.weight", 16, 32)
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "text_config": text_config,
        "vision_config": _TRANSFORMER_SIZES,
        "image_token_id": VOCABULARY.index("<image>"),
    }
    checkpoint.save(folder, config)
    _write_chat_files(folder)
    sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}}
    write_json(folder / "preprocessor_config.json", sizes)


_TRANSFORMER_SIZES = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
_PREPROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}


def _write_resnet(folder: Path) -> None:
    checkpoint = Checkpoint()
    block = "resnet.encoder.stages.0.layers.0"
    filters = {"resnet.embedder.embedder": (3, 7, 7), f"{block}.layer.0": (4, 3, 3), f"{block}.layer.1": (4, 3, 3)}
    for name, shape in filters.items():
        checkpoint.add(f"{name}.convolution.weight", 4, *shape)
        checkpoint.add_norm(f"{name}.normalization", 4)
        checkpoint.add(f"{name}.normalization.running_mean", 4)
        checkpoint.add(f"{name}.normalization.running_var", 4, mean=1)
    checkpoint.add_layer("classifier.1", 3, 4)
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    checkpoint.save(folder, {"architectures": ["ResNetForImageClassification"], "id2label": COLOURS, **sizes})
    write_json(folder / "preprocessor_config.json", _PREPROCESSOR)


def _write_vit(folder: Path) -> None:
    checkpoint = Checkpoint()
    layer = "vit.encoder.layer.0"
    checkpoint.add_layer("vit.embeddings.patch_embeddings.projection", 8, 3, 4, 4)
    checkpoint.add("vit.embeddings.position_embeddings", 1, 17, 8)
    checkpoint.add("vit.embeddings.cls_token", 1, 1, 8)
    for name in (f"{layer}.layernorm_before", f"{layer}.layernorm_after", "vit.layernorm"):
        checkpoint.add_norm(name, 8)
    for name in ("query", "key", "value"):
        checkpoint.add_layer(f"{layer}.attention.attention.{name}", 8, 8)
    for name in ("attention.output", "intermediate", "output"):
        checkpoint.add_layer(f"{layer}.{name}.dense", 8, 8)
    checkpoint.add_layer("classifier", 3, 8)
    checkpoint.save(folder, {"architectures": ["ViTForImageClassification"], "id2label": COLOURS, **_TRANSFORMER_SIZES})
    write_json(folder / "preprocessor_config.json", _PREPROCESSOR)


def write_font(path: Path) -> None:
    """Save a TrueType font whose only glyph is a filled square, so that a drawing shows whether it was used."""
    em = 1024
    on_curve_flags = bytes([1, 1, 1, 1])
    square = (
        struct.pack(">5hHH", 1, 0, 0, em, em, 3, 0) + on_curve_flags + struct.pack(">8h", 0, 0, em, 0, 0, em, 0, -em)
    )
    tables = {
        b"glyf": square,
        b"head": struct.pack(">4I2H2q4h2H3h", 0x10000, 0, 0, 0x5F0F3CF5, 0, em, 0, 0, 0, 0, em, em, 0, 8, 2, 0, 0),
        b"hhea": struct.pack(">I3hH11hH", 0x10000, em, 0, 0, em, 0, 0, em, 1, 0, 0, 0, 0, 0, 0, 0, 1),
        b"hmtx": struct.pack(">Hh", em, 0),
        b"loca": struct.pack(">2H", 0, len(square) // 2),
        b"maxp": struct.pack(">I14H", 0x10000, 1, 4, 1, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, 0),
    }
    directory = struct.pack(">I4H", 0x10000, len(tables), 64, 2, 32)
    directory_size = 12 + 16 * len(tables)
    body = b""
    for tag, table in tables.items():
        directory += struct.pack(">4s3I", tag, 0, directory_size + len(body), len(table))
        body += table + bytes(-len(table) % 4)
    path.write_bytes(directory + body)
