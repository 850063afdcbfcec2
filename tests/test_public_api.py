"""A name here is a promise. Add to these lists freely; take nothing away."""

import inspect

import pytest

import support
import ultra_infer as ui
from ultra_infer import conformance, debug, graph, nn, tasks

NAMES = {
    ui: """AccuracyWarning Backend BackendUnavailableError Buffer Cache ConfigError Defect DeviceBuffer DeviceSupport
        FDTensor Graph
        GraphSet HostBuffer InferenceError InputError ModelError ModelFormat Probe Runtime RuntimeOption ShapeRange
        State StateSpec StateTensor Task TensorInfo UltraInferError UnsupportedError is_built_with_om
        is_built_with_openvino is_built_with_ort is_built_with_trt load GenerationConfig Sampler
        ModelTask Options Pipeline Provider SlotConstants frames""",
    graph: """GraphBuilder Node Replacement WeightFile cached_attention computing_in convert_floats
        pruned integer_projection quantised_projection row_projection
        expand float_precision SATURATION lacks_vnni
        inline_functions is_external is_quantised lower_opset nodes_of pack replace_nodes replacing subgraphs unpack""",
    nn: """Architecture Checkpoint Config Family LanguageModel NameScope Picture Tiling
        Activation AttentionCache Conv2d ConvBatchNorm DecoderInputs Embedding FusedProjection LayerNorm Linear MLP
        HeadNorm Projection RMSNorm RopeParameters Rotary TokenEmbedding activate attend
        CrossAttention ENCODER ENCODER_PRECISIONS RelativePositionBias TextInputs UncachedAttention self_attention
        cells_of feature_map_of
        CONTEXT_KEY DECODER DECODER_OPSET FIRST_LOGIT IMAGE_ROWS VISION WEIGHT_PRECISIONS""",
    tasks: """Benchmark Body Conventions Item ItemReader Measurement Metric ModelSettings Plan ResultFormat
        Switch Tuning""",
    conformance: "Result contract_tests family_tests run_contract run_operators run_random",
    debug: "Diff Divergence Layer Trace TracedTensor diff diff_traces trace",
}


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_the_public_names_are_these(module):
    assert sorted(module.__all__) == sorted(NAMES[module].split())
    assert all(hasattr(module, name) for name in module.__all__)


def test_a_backend_must_write_only_four_calls():
    assert ui.Backend.__abstractmethods__ == {"init", "infer", "get_input_infos", "get_output_infos"}


def test_the_options_are_these():
    fields = """model backend device precision threads shapes backend_options defects program_cache rebuild verify
        fallback task_shapes"""
    assert list(inspect.signature(ui.RuntimeOption).parameters) == fields.split()


def test_errors_are_also_the_fitting_built_ins():
    assert all(issubclass(error, ValueError) for error in (ui.ConfigError, ui.InputError))
    assert issubclass(ui.InferenceError, RuntimeError)


def test_importing_loads_neither_onnx_nor_an_engine():
    script = "import sys, ultra_infer; print({'onnx', 'onnxruntime', 'openvino', 'torch'} & set(sys.modules))"
    assert support.python("-c", script).stdout == "set()\n"
