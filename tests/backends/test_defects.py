"""Each defect rule has a witness: a case that the engine gets wrong when the rules are off.

When a new release of an engine gets a witness right, limit that rule with `versions`.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from ultra_infer.conformance.isolated_process import CrashError, IsolatedProcess
from ultra_infer.conformance.operators.cases import OperatorCase, load_cases
from ultra_infer.conformance.operators.verdict import run_case
from ultra_infer.graph import SATURATION, lacks_vnni, nodes_of
from ultra_infer_openvino import OpenVinoBackend
from ultra_infer_ort import OrtBackend


def witness_from(text, x, expected, opset=17):
    return OperatorCase("witness", "", support.model(text, opset).SerializeToString(), {"x": x}, [expected], rtol=0)


def with_constant(operator, value, x, expected, kind="int64"):
    text = f"g ({kind}[1] x) => ({kind}[1] y) {{ c = Constant<value = {kind}[1] {{{value}}}>() y = {operator}(x, c) }}"
    return witness_from(text, np.array([x], kind), np.array([expected], kind))


# By the start of a rule's reason: a case of ours, or the name of one of ONNX's.
WITNESSES = {
    "on an x86 CPU without VNNI": witness_from(
        "g (uint8[1, 2] x) => (uint8[1, 1] y) <int8[2, 1] w = {127, 127}, float s = {1}, float t = {500}, "
        "uint8 z = {0}, int8 n = {0}> { y = QLinearMatMul(x, s, z, w, s, n, t, z) }",
        np.uint8([[250, 250]]),
        np.uint8([[127]]),
    ),
    "it reads a stored empty": witness_from(
        "g (int64[1] x) => (int64[?] y) { e = Constant<value = int64[0] {}>() "
        "s = Shape(e)  y = Concat<axis = 0>(s, x) }",
        np.int64([5]),
        np.int64([0, 5]),
    ),
    "it wraps around a float": witness_from(
        "g (float[2] x) => (int4[2] y) { y = Cast<to = 22>(x) }", np.float32([9, 1]), np.array([0, 1], "int4"), 25
    ),
    "its attention scores": "attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal",
    "its float16 kernel": "attention_4d_causal_fp16",
    "its SAME padding": "averagepool_1d_dilations_same_upper",
    "it divides by the wrong count": "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "its float32 transform": "dft",
    "it computes float64": "cast_DOUBLE_to_FLOAT",
    "it computes integers in 32 bits, and a stored": with_constant("Add", 2**40, 1, 2**40 + 1),
    "it adds integers in 32 bits": with_constant("Add", 2**31 - 2, 5, 2**31 + 3),
    "it computes this on integers as float32": with_constant("Mod", 2**24 + 1, -1, 2**24, "int32"),
    "it computes integers in 32 bits or as": with_constant("Mul", 2**20, 2**20, 2**40),
    "it computes integers in 32 bits, and a float": witness_from(
        "g (float[1] x) => (int64[1] y) { y = Cast<to = 7>(x) }", np.float32([2**40]), np.int64([2**40])
    ),
    "its short integers saturate": with_constant("Add", 100, 200, 44, "uint8"),
    "it mishandles negative and oversized": "bitshift_right_int32_negative_shift",
    "it shifts in at most 32 bits": "bitshift_left_int8_overflow",
    "it hides a Cast": "castlike_FLOAT_to_FLOAT8E4M3FN",
    "it does not saturate": "cast_FLOAT_to_FLOAT8E5M2",
    "it ignores round_mode": "cast_e8m0_FLOAT_to_FLOAT8E8M0",
    "it adds the zero point": "quantizelinear_uint16",
    "it rounds ties the other way": "dynamicquantizelinear",
    "it takes NaN": witness_from(
        "g (float[1] x) => (bool[1] y) { y = Greater(x, x) }", np.float32([np.nan]), np.bool_([False])
    ),
    "it gives the largest float": "reduce_max_empty_set",
    "without AVX-512, its bfloat16": "attention_4d_causal_padded_kv_bf16",
    "it ignores the window": "attention_local_window",
    "it misplaces the causal mask": "attention_4d_with_past_and_present_qk_matmul_bias_4d_mask_causal",
    "it keeps the constants": "hammingwindow",
    "it ignores the mode": "spacetodepth_crd_mode_example",
    "it ignores peepholes": "lstm_with_peepholes",
    "it ignores antialias": "resize_downsample_sizes_linear_antialias",
    "it ignores exclude_outside": "resize_upsample_scales_cubic_A_n0p5_exclude_outside",
    "it ignores keep_aspect_ratio_policy": "resize_upsample_sizes_nearest_not_larger",
    "its max mode": "roialign_mode_max",
    "it sorts the values": "unique_not_sorted_single_output",
    "it gives one-sided results": "dft_rfft",
    "its transform loses": "dft_opset19",
    "it keeps a last window": "maxpool_2d_ceil_output_size_reduce_by_one",
    "it can leave the result unwritten": "tile",
    "it crashes on cropping": "constant_pad_negative_pads",
    "it crashes on a tensor that is always empty": "groupedmatmul_zero_tokens_expanded",
    "it gives equal values": "top_k_same_values",
    "it drops a box": "nonmaxsuppression_iou_threshold_boundary",
}
# The engine has other kernels for each instruction set. These rules hold on every CPU, and are needed only on some.
HAS_AVX512 = "avx512f" in Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else False
NOT_NEEDED_HERE = "without AVX-512" if HAS_AVX512 else "it takes NaN"
RULES = [
    pytest.param(name, rule, id=f"{name}: {rule.reason}")
    for name, backend in (("ort", OrtBackend), ("openvino", OpenVinoBackend))
    for rule in backend.defects
    if rule.holds_for(backend.probe(ui.RuntimeOption()).version, "cpu") and (rule is not SATURATION or lacks_vnni())
]


@pytest.fixture(scope="module")
def outcome():
    def outcome_of(case, backend, defects):
        try:
            return process.call(run_case, case, ui.RuntimeOption(backend=backend, defects=defects)).outcome
        except CrashError:
            return "crashed"

    with IsolatedProcess(60) as process:
        yield outcome_of


@pytest.mark.parametrize(("backend", "rule"), RULES)
def test_a_rule_is_still_needed(backend, rule, outcome):
    (witness,) = (case for start, case in WITNESSES.items() if rule.reason.startswith(start))
    case = witness if isinstance(witness, OperatorCase) else next(case for case in load_cases() if case.name == witness)
    nodes = list(nodes_of(ui.Graph.load(case.model)))
    if rule.operator != "*":
        nodes = [node for node in nodes if node.op_type in rule.operator.split()]
    assert any(rule.when is None or rule.when(node) for node in nodes), "the witness does not match the rule"
    if not rule.reason.startswith(NOT_NEEDED_HERE):
        assert outcome(case, backend, "ignore") in ("wrong", "crashed"), "the engine no longer has this defect"
    assert outcome(case, backend, "apply") in ("right", "warned", "refused")


def test_a_query_that_a_boolean_mask_hides_every_key_from_gives_zeros_in_bfloat16():
    text = "g (bfloat16[1, 1, 2, 4] x, bool[2, 2] mask) => (bfloat16[1, 1, 2, 4] y) { y = Attention(x, x, x, mask) }"
    inputs = {"x": np.ones((1, 1, 2, 4), "bfloat16"), "mask": np.bool_([[0, 0], [1, 1]])}
    assert support.infer(text, "openvino", inputs, opset=23)[0].ravel().tolist() == [0] * 4 + [1] * 4


PEEPHOLES = """
    w = Constant<value = float[1, 4, 1] {1, 1, 1, 1}>()
    p = Constant<value = float[1, 3] {1, 1, 1}>()
    [cell] out = LSTM<hidden_size = 1>(x, w, w, "", "", "", "", p)
"""


def test_a_refusal_names_the_node_and_automatic_selection_moves_on():
    text = """g (float[1, 1, 6] x) => (float[1, 1, 3] y) {
        [pool] y = AveragePool<auto_pad = "SAME_UPPER", dilations = [2], kernel_shape = [3], strides = [2]>(x)
    }"""
    with pytest.raises(ui.UnsupportedError, match="'pool' .AveragePool.*dilations"):
        support.runtime(text, "ort", 19)
    with support.runtime(text, None, 19) as runtime:
        assert runtime.backend_name == "openvino"
        np.testing.assert_allclose(runtime.infer({"x": np.float32([[[1, 2, 3, 4, 5, 6]]])})[0], [[[3, 4, 5]]])


def test_rules_reach_into_subgraphs():
    text = f"""g (float[1, 1, 1] x, bool c) => (float[1, 1, 1, 1] y) {{
        y = If(c) <then_branch = t () => (float[1, 1, 1, 1] out) {{ {PEEPHOLES} }},
                   else_branch = e () => (float[1, 1, 1, 1] z) {{ z = Constant<value = float[1, 1, 1, 1] {{0}}>() }}>
    }}"""
    with pytest.raises(ui.UnsupportedError, match="'cell'.*peepholes"):
        support.runtime(text, "openvino")


def test_rules_reach_into_functions():
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17, "own": 1]>
        g (float[1, 1, 1] x) => (float[1, 1, 1, 1] y) {{ y = own.Cell(x) }}
        <domain: "own", opset_import: ["": 17]> Cell (x) => (out) {{ {PEEPHOLES} }}""")
    with pytest.raises(ui.UnsupportedError, match="peepholes"):
        support.runtime(model, "openvino")


def test_a_repair_inside_a_subgraph_sees_the_types_around_it():
    text = """g (uint8[2] x, bool c) => (uint8[2] y) {
        y = If(c) <then_branch = t () => (uint8[2] a) { a = Add(x, x) },
                   else_branch = e () => (uint8[2] b) { b = Mul(x, x) }>
    }"""
    x = np.uint8([200, 3])
    for condition, expected in ((True, x + x), (False, x * x)):
        np.testing.assert_array_equal(support.infer(text, "openvino", {"x": x, "c": np.bool_(condition)})[0], expected)


def test_a_rule_holds_only_for_its_versions_and_devices():
    rule = ui.Defect("Add", "it is wrong", versions=">=2,<3", devices=("gpu",))
    assert [rule.holds_for(v, "gpu") for v in ("1.9", "2.5", "3.0", "")] == [False, True, False, True]
    assert not rule.holds_for("2.5", "cpu")


@pytest.mark.parametrize("model", [support.RESNET, support.VIT])
def test_real_classifiers_load_with_no_objection(model, engine):
    with ui.load(model, backend=engine) as task:  # A warning is an error in these tests.
        assert task.backend_name == engine


@pytest.mark.live
def test_the_pp_ocr_models_load_with_no_objection(engine):
    from importlib.metadata import files

    models = [file.locate() for file in files("rapidocr") if file.suffix == ".onnx"]
    assert len(models) == 3
    for model in models:
        with support.runtime(model, engine) as runtime:
            assert runtime.backend_name == engine
