"""Builds every model family with the real parser and builder of TensorRT-RTX, which need no GPU.

The backend runs as usual on the fake CUDA driver, up to the point at which it would load the engine onto the GPU.
"""

import importlib
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import support
import ultra_infer as ui
from models import test_against_transformers as tiny
from support.gpu import faked
from support.tensorrt_models import decoder_option, graphs_of, small_decoder
from ultra_infer import nn
from ultra_infer.deploy.description import describe
from ultra_infer.deploy.resolving import resolve
from ultra_infer.generation.sampler_graph import sampler_model
from ultra_infer.graph import is_quantised
from ultra_infer.models.families import installed_families
from ultra_infer_ort import OrtBackend
from ultra_infer_tensorrt import TensorRtBackend, engine_loader
from ultra_infer_tensorrt.builder import BuildOptions, ParsedNetwork
from ultra_infer_tensorrt.kernel_cache import KernelFile
from ultra_infer_tensorrt.library import Library, find_library
from ultra_infer_tensorrt.profiles import OptimizationProfile, ProfileRange

CHECKPOINTS = {
    "LlamaForCausalLM": tiny.DECODER | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "MistralForCausalLM": tiny.DECODER | {"sliding_window": 5},
    "Qwen2ForCausalLM": tiny.DECODER | tiny.SLIDING_LAST_LAYER,
    "Qwen3ForCausalLM": tiny.DECODER | {"head_dim": 32},
    "GraniteForCausalLM": tiny.GRANITE,
    "GraniteMoeHybridForCausalLM": tiny.DENSE_HYBRID,
    "SmolLM3ForCausalLM": tiny.SMOLLM3,
    "Gemma3ForCausalLM": tiny.GEMMA3 | {"head_dim": 256, "final_logit_softcapping": 30.0},
    "Gemma3ForConditionalGeneration": tiny.SEEING_GEMMA3,
    "Phi3ForCausalLM": tiny.PHI3 | tiny.PARTIAL_LONGROPE | {"original_max_position_embeddings": 256},
    "GPT2LMHeadModel": tiny.GPT2,
    "Idefics3ForConditionalGeneration": tiny.IDEFICS3 | {"text_config": tiny.DECODER | {"model_type": "llama"}},
    "ResNetForImageClassification": tiny.RESNET,
    "ViTForImageClassification": tiny.VIT,
    "DetrForObjectDetection": tiny.DETR,
    "Dinov2Model": tiny.DINOV2 | {"use_swiglu_ffn": True},
    "Dinov2ForImageClassification": tiny.DINOV2,
    "SegformerForSemanticSegmentation": tiny.SEGFORMER,
    "RTDetrForObjectDetection": tiny.RT_DETR,
    "BartForConditionalGeneration": tiny.BART,
    "T5ForConditionalGeneration": tiny.T5,
    "WhisperForConditionalGeneration": tiny.WHISPER,
    **tiny.EMBEDDERS,
    **{stem + head: config for stem, config in tiny.TEXT_ENCODERS.items() for head in tiny.TEXT_HEADS},
}
"""The config of a tiny checkpoint for each architecture that a family builds."""
REPEATED_PARTS = {stem + head for stem in tiny.TEXT_ENCODERS for head in tiny.TEXT_HEADS} | set(tiny.EMBEDDERS)
"""These are built of the same parts as another checkpoint."""
REPEATED_PARTS |= {"Dinov2ForImageClassification"}
REPEATED_PARTS -= {"BertForSequenceClassification", "MPNetForTokenClassification", "Qwen3Model"}
EDITS = {"DetrForObjectDetection": tiny.use_timm_names}
AMPERE, TURING = (8, 6), (7, 5)


def test_every_registered_architecture_has_a_checkpoint():
    """timm's ResNet is built as the backbone of DETR."""
    assert sorted([*CHECKPOINTS, *tiny.TIMM]) == installed_families().architectures()


@pytest.fixture
def engines(monkeypatch, empty_cache):
    """Give the backend the real TensorRT-RTX. Provide the list to which it adds the size of each engine it builds."""
    real_module = importlib.import_module("tensorrt_rtx")
    sizes = []

    def record_instead_of_loading(serialized, setup):
        sizes.append(len(serialized))
        return SimpleNamespace(close=lambda: None)

    monkeypatch.setattr(engine_loader, "CudaEngine", record_instead_of_loading)
    with faked("rtx") as gpu:
        gpu.COMPUTE_CAPABILITY = AMPERE
        sys.modules["tensorrt_rtx"] = real_module
        yield sizes


def save_checkpoint(architecture, folder):
    import transformers

    model_class = getattr(transformers, architecture)
    model_class(model_class.config_class(**CHECKPOINTS[architecture])).save_pretrained(folder)
    if architecture in EDITS:
        EDITS[architecture](folder)
    return folder


def picture_ranges(graph):
    """Return ranges of up to four pictures, whose sides are 64 to 128 pixels where the graph leaves them open."""
    (pixels,) = graph.inputs
    most_rows = 4 if pixels.shape[0] < 0 else 1
    bounds = [
        (rows, *(side if size < 0 else size for size in pixels.shape[1:]))
        for rows, side in ((1, 64), (1, 96), (most_rows, 128))
    ]
    return {pixels.name: ui.ShapeRange(*bounds)}


def input_ranges(graph):
    if graph.inputs[0].name != "input_ids":
        return picture_ranges(graph)
    return {info.name: ui.ShapeRange((1, 1), (1, 64), (4, 128)) for info in graph.inputs}


def quantised_as_by_tune(graph, path):
    ((name, allowed),) = picture_ranges(graph).items()
    sample = {name: np.random.default_rng(0).standard_normal(allowed.min, np.float32)}
    counts = {node.input[1] for node in graph.nodes() if node.op_type == "Range"}  # Rounded, they would be wrong.
    OrtBackend.quantise(graph, [sample], counts, path)
    return ui.Graph.load(path)


def build(graph, precision=None, **settings):
    if ui.StateSpec.from_metadata(graph.metadata):
        option = decoder_option(graph, "tensorrt", precision=precision, **{"context": 256, **settings})
    else:
        option = ui.RuntimeOption(graph, backend="tensorrt", precision=precision, shapes=input_ranges(graph))
    option.verify = "off"
    ui.Runtime(option).close()


@pytest.fixture
def no_retries(caplog):
    """Fail if the runtime had to simplify a graph, which would hide that the lowering does not suit the parser."""
    caplog.set_level("INFO", "ultra_infer.runtime.retry")
    yield
    assert not [record for record in caplog.get_records("call") if record.name == "ultra_infer.runtime.retry"]


@pytest.mark.live
@pytest.mark.parametrize("architecture", [name for name in CHECKPOINTS if name not in REPEATED_PARTS])
def test_a_family_builds_at_every_precision(architecture, engines, no_retries, tmp_path):
    checkpoint = save_checkpoint(architecture, tmp_path / "checkpoint")
    for precision in TensorRtBackend.probe(ui.RuntimeOption()).devices["gpu"].precisions:
        for role, written in graphs_of(checkpoint, precision).items():
            graph = written
            if precision.startswith("int") and not is_quantised(written):
                assert role != nn.DECODER
                if precision == "int4":
                    continue  # Nothing makes a vision model of four bits.
                graph = quantised_as_by_tune(written, tmp_path / f"{role}.onnx")
            engines.clear()
            build(graph, precision)
            assert len(engines) == 1, (role, precision)


@pytest.mark.live
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_what_is_written_for_tensorrt_10_8_builds_too(precision, engines, no_retries, tmp_path, monkeypatch):
    old_library = Library(SimpleNamespace(__version__="10.8.0"), is_rtx=False)
    monkeypatch.setattr("ultra_infer_tensorrt.lowering.find_library", lambda option: old_library)
    build(graphs_of(small_decoder(tmp_path), precision)["decoder"], precision)
    assert len(engines) == 1


@pytest.mark.live
@pytest.mark.parametrize(("head_size", "architecture"), [(10, AMPERE), (16, TURING)])
def test_a_decoder_builds_without_a_fused_kernel(head_size, architecture, engines, no_retries, tmp_path):
    sys.modules["fake_gpu"].COMPUTE_CAPABILITY = architecture
    build(graphs_of(small_decoder(tmp_path, head_size=head_size), "fp16")["decoder"], "fp16")
    assert len(engines) == 1


@pytest.mark.live
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_decoder_builds_for_eight_rows_of_128k_tokens(precision, engines, no_retries, tmp_path):
    graph = graphs_of(small_decoder(tmp_path, max_position_embeddings=2**17), precision)["decoder"]
    build(graph, precision, rows=8, context=2**17)
    assert len(engines) == 1


@pytest.mark.live
@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_a_decoders_weights_are_stored_once_and_never_expanded(precision, engines, tmp_path, caplog):
    """The builder logs the bytes of the weights, and of each profile's scratch memory."""
    graph = graphs_of(small_decoder(tmp_path, hidden=2048, head_size=256), precision)["decoder"]
    caplog.set_level("DEBUG", "ultra_infer.backends.tensorrt")
    build(graph, precision, rows=1, context=16)
    (weight_bytes,) = map(int, re.findall(r"Total Weights Memory: (\d+)", caplog.text))
    assert weight_bytes < 1.4 * graph.size
    largest_matrix_in_fp32 = 2048 * 2048 * 4
    assert max(map(int, re.findall(r"Max Scratch Memory: (\d+)", caplog.text))) < largest_matrix_in_fp32


@pytest.mark.live
def test_a_quantised_scalar_stays_a_scalar(engines):
    model = """g (float[3] x) => (float[?] y) <uint8 three = {131}, uint8 zero = {128}, float one = {1.0}> {
        limit = DequantizeLinear(three, one, zero) counted = Range(one, limit, one) y = Concat<axis = 0>(x, counted)
    }"""
    support.runtime(model, "tensorrt", verify="off").close()
    assert len(engines) == 1


@pytest.mark.live
def test_the_engines_of_resnet_50_have_its_weights_in_their_precision(engines):
    graph = resolve(describe(support.RESNET, {})).graphs["model"].graph()
    for precision in ("fp32", "fp16", "bf16"):
        build(graph, precision)
    fp32, fp16, bf16 = engines
    assert fp32 > graph.size > 1.5 * max(fp16, bf16)


@pytest.mark.live
def test_the_samplers_graph_builds(engines, no_retries):
    graph = ui.Graph(sampler_model(vocabulary_size=151_936))
    ranges = {info.name: ui.ShapeRange(*((rows, *info.shape[1:]) for rows in (1, 1, 8))) for info in graph.inputs}
    ui.Runtime(ui.RuntimeOption(graph, backend="tensorrt", precision="fp32", task_shapes=ranges, verify="off")).close()
    assert len(engines) == 1


def build_options():
    return BuildOptions(AMPERE, None, KernelFile(ui.RuntimeOption(), "key", "timing cache"))


@pytest.mark.live
def test_the_real_builder_takes_shape_tensors_and_gives_its_reasons(engines):
    library = find_library(ui.RuntimeOption())
    text = "g (float[12] x, int64[2] s) => (float[?, ?] y) { y = Reshape(x, s) }"
    network = ParsedNetwork(ui.Graph(support.model(text)), library)
    assert network.shape_tensors == ["s"]
    assert network.build([OptimizationProfile(values={"s": ProfileRange((3, 4), (3, 4), (3, 4))})], build_options())
    with pytest.raises(RuntimeError, match="profile"):
        network.build([OptimizationProfile()], build_options())
    with pytest.raises(ui.UnsupportedError, match="Det"):
        ParsedNetwork(ui.Graph(support.model("g (float[2, 2] x) => (float y) { y = Det(x) }")), library)


def quantised(dtype, zero):
    return f"""g (float[2] x) => (float[2] y) <float s = {{0.1}}, {dtype} z = {{{zero}}}> {{
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)
    }}"""


def stored(dtype):
    return f"""g (float[1] x) => (float[1] y) <{dtype}[1] w = {{1}}, float s = {{0.1}}> {{
        d = DequantizeLinear(w, s) y = Add(x, d)
    }}"""


def top_k(k):
    return f"g (float[4000] x) => (float[?] y, int64[?] i) <int64[1] k = {{{k}}}> {{ y, i = TopK(x, k) }}"


HEADS = "[1, 2, 4, 16]"
VERDICTS = {
    "symmetric": (quantised("int8", 0), True),
    "zero point": (quantised("int8", 3), False),
    "unsigned": (quantised("uint8", 0), True),
    "unsigned around 128": (quantised("uint8", 128), False),
    "unsigned weight": (stored("uint8"), False),
    "bias": (stored("int32"), False),
    "int8 table": (
        "g (int64[1] i) => (float[1] y) <int8[2] t = {1, 2}> { r = Gather(t, i) y = Cast<to = 1>(r) }",
        False,
    ),
    "top 3840": (top_k(3840), True),
    "top 3841": (top_k(3841), False),
    "non-zero": ("g (float[2] x) => (int64[1, ?] y) { y = NonZero(x) }", False),
    "suppression": ("g (float[1, 2, 4] b, float[1, 1, 2] s) => (int64[?, 3] y) { y = NonMaxSuppression(b, s) }", False),
    "attention": (f"g (float{HEADS} q, float{HEADS} x) => (float{HEADS} y) {{ y = Attention(q, x, x) }}", True),
    "unmarked attention": (
        f"g (float{HEADS} q, float{HEADS} x) => (float{HEADS} y) {{ y = Attention<TRT_decomposable = 0>(q, x, x) }}",
        False,
    ),
    "cache": (
        f'g (float{HEADS} q, float{HEADS} x) => (float{HEADS} y) {{ y, k, v = Attention(q, x, x, "", x, x) }}',
        False,
    ),
}


@pytest.mark.parametrize("library", [pytest.param("real", marks=pytest.mark.live), "fake"])
@pytest.mark.parametrize(("model", "builds"), VERDICTS.values(), ids=VERDICTS)
def test_the_fake_refuses_what_the_real_builder_does(model, builds, library):
    module = importlib.import_module("tensorrt_rtx") if library == "real" else None
    with faked("rtx") as gpu:
        rtx = Library(module or importlib.import_module("tensorrt_rtx"), is_rtx=True)
        gpu.push()
        try:
            built = bool(ParsedNetwork(ui.Graph(support.model(model, 23)), rtx).build([], build_options()))
        except (ui.UnsupportedError, RuntimeError):
            built = False
    assert built == builds
