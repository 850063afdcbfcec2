"""Tests what the Ascend backend gives atc: its operator set, and each chip's precisions and shapes."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from support import DOUBLE
from support.npus import ascend_npu
from support.pictures import planted, segmenter
from ultra_infer_ascend import AscendBackend
from ultra_infer_ascend.stub.atc import StubAtcError, run_stub_atc

PRODUCT = "g (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }"
X = np.float32([[0.1, -0.7], [1.3, 0.9]])


def on_stub(chip=None, **settings):
    return {"backend": "ascend", "backend_options": {"ascend": {"runtime": "stub", "soc_version": chip, **settings}}}


def with_second_domain(model):
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    return model


@pytest.mark.parametrize(
    ("model", "flags", "reason"),
    [
        (support.model(PRODUCT, 19), [], "ai.onnx::19"),
        (with_second_domain(support.model(PRODUCT)), [], "imports 2 domains"),
        (support.model("g () => (float y) { y = Constant <value_float = 2.0> () }"), [], "value_float"),
        (support.model(DOUBLE), [], "must give the dynamic input 'x'"),
        (support.model(DOUBLE), ["--input_shape=x:-1,2", "--dynamic_batch_size=4"], "from 2 to 100 gears"),
        (support.model(DOUBLE), ["--input_shape=x:1~4,2", "--soc_version=Ascend310B4"], "no shape ranges"),
        (support.model(DOUBLE), ["--input_shape=x:-1,2", "--soc_version=Ascend310"], "no shape ranges"),
        (support.model(PRODUCT), ["--precision_mode_v2=origin", "--soc_version=Ascend310P3"], "no float32 kernel"),
    ],
)
def test_the_stubs_atc_refuses_what_the_real_one_does(tmp_path, model, flags, reason):
    with pytest.raises(StubAtcError, match=reason):
        run_stub_atc([f"--model={support.save(model, tmp_path / 'm.onnx')}", f"--output={tmp_path}/m", *flags])


def assert_lowered_graph_agrees(model, inputs):
    """The lowered graph must be valid ONNX of operator set 18, and give on the stub what the reference gives."""
    option = ui.RuntimeOption(ui.Graph(model), **on_stub()).snapshot()
    lowered = AscendBackend.lower(option.graph(), option)
    assert lowered.opset == 18
    onnx.checker.check_model(lowered.model, full_check=True)

    expected = support.infer(model, "reference", inputs, verify="off")
    for got, wanted in zip(support.infer(model, inputs=inputs, verify="off", **on_stub()), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    "body",
    [
        "y = Gelu(x)",
        "h = Cast <to = 11, saturate = 0> (x) y = CastLike(h, x)",
        "s = Constant <value_floats = [1.0, 2.0, 3.0, 4.0]> () y = RMSNormalization(x, s)",
        "s = Constant <value_floats = [1.0, 2.0]> () y = GroupNormalization <num_groups = 1> (x, s, s)",
        "y = AveragePool <kernel_shape = [2, 2], dilations = [1, 1]> (x)",
        'p = Constant <value_ints = [0, 0, 1, 0, 0, 0, 0, 2]> () y = Pad <mode = "reflect"> (x, p)',
        's = Constant <value_floats = [1.0, 1.0, 2.0, 2.0]> () y = Resize <mode = "linear"> (x, "", s)',
        "y = ReduceMax(x)",
        "y = Attention <is_causal = 1> (x, x, x)",
        "s = Constant <value_float = 0.25> () q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)",
    ],
)
def test_a_newer_graph_is_lowered_to_operator_set_18(body):
    model = with_second_domain(support.model(f"g (float[1, 2, 3, 4] x) => (float[a, b, c, d] y) {{ {body} }}", 23))
    assert_lowered_graph_agrees(model, {"x": np.random.default_rng(0).standard_normal((1, 2, 3, 4), np.float32)})


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = AveragePool <kernel_shape = [2, 2], dilations = [2, 2]> (x)", r"\(AveragePool\) has no equivalent"),
        ('p = Constant <value_ints = [0, 0, 1, 0, 0, 0, 0, 2]> () y = Pad <mode = "wrap"> (x, p)', r"\(Pad\) has no"),
        ("h = Cast <to = 17> (x) y = Cast <to = 1> (h)", r"\(Cast\) cannot have the type float8e4m3fn"),
    ],
)
def test_a_node_that_operator_set_18_cannot_express_is_refused_or_falls_back(body, reason):
    text = f"g (float[1, 2, 3, 4] w) => (float[a, b, c, d] y) {{ x = Neg(w) {body} }}"
    with pytest.raises(ui.UnsupportedError, match=f"operator sets up to 18.*{reason}"):
        support.runtime(text, opset=21, **on_stub())
    with support.runtime(text, opset=21, fallback=["reference"], **on_stub()) as runtime:
        assert [piece.backend for piece in runtime.placement] == ["ascend", "reference"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, ml_dtypes.uint4, ml_dtypes.int4])
@pytest.mark.parametrize(
    ("attributes", "scale_shape"),
    [
        ("axis = 1", ()),
        ("axis = 0", (3,)),
        ("axis = -1, block_size = 2", (3, 4)),
        ("axis = 0, block_size = 3", (1, 7)),
    ],
)
def test_quantised_weights_are_lowered(dtype, attributes, scale_shape):
    random = np.random.default_rng(0)
    limits = ml_dtypes.iinfo(dtype)
    weights = {
        "q": np.linspace(limits.min, limits.max, 21).round().astype(np.int16).astype(dtype).reshape(3, 7),
        "s": random.uniform(0.5, 2, scale_shape).astype(np.float32),
        "z": random.integers(limits.min, limits.max + 1, scale_shape).astype(dtype),
    }
    body = f"w = DequantizeLinear <{attributes}> (q, s, z) y = Add(x, w)"
    model = support.model(f"g (float[3, 7] x) => (float[3, 7] y) {{ {body} }}", 21)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    assert_lowered_graph_agrees(model, {"x": np.zeros((3, 7), np.float32)})


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
def test_a_decoder_gives_the_tokens_of_the_reference(tiny, precision):
    config = ui.GenerationConfig(temperature=0, max_new_tokens=4, ignore_eos=True, sample_on="host")
    with (
        ui.load(tiny, precision=precision, weight_layout="accelerator", backend="reference", verify="off") as reference,
        ui.load(tiny, precision=precision, **on_stub()) as npu,
    ):
        assert npu.predict("Hi", config).tokens == reference.predict("Hi", config).tokens
        assert npu.verification.status == "agreed"


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_decoder_runs_on_a_chip_without_fp32(tiny, precision):
    with ui.load(tiny, precision=precision, **on_stub("Ascend310P3")) as npu:
        config = ui.GenerationConfig(max_new_tokens=2, ignore_eos=True, sample_on="host")
        assert len(npu.predict("Hi", config).tokens) == 2
        assert npu.verification.status == "agreed"


def test_in_fp16_a_normalisation_still_sums_in_float32():
    text = "g (float[1, 2] x, float[2] s) => (float[1, 2] y) { y = RMSNormalization(x, s) }"
    option = ui.RuntimeOption(ui.Graph(support.model(text, 23)), precision="fp16", **on_stub()).snapshot()
    lowered = AscendBackend.lower(option.graph(), option)
    inputs = {"x": np.float32([[3000, -3000]]), "s": np.float32([1, 1])}  # The squares are beyond float16.
    np.testing.assert_array_equal(support.infer(lowered, "reference", inputs, verify="off")[0], [[1, -1]])


def test_in_fp16_an_attention_masks_lowest_float_stays_finite():
    text = (
        "g (float[2] x) => (float[2] y) { low = Constant <value = float {-3.4e38}> () m = Mul(x, low) y = Softmax(m) }"
    )
    outputs = support.infer(text, inputs={"x": np.float32([0, 1])}, precision="fp16", verify="off", **on_stub())
    np.testing.assert_array_equal(outputs[0], [1, 0])


@pytest.mark.parametrize("chip", ["Ascend310", "Ascend310B1", "Ascend310P3", "Ascend910A"])
def test_a_chip_without_fp32_offers_fp16(chip):
    with pytest.raises(ui.UnsupportedError, match="cannot compute in fp32 on this npu, only in fp16"):
        support.runtime(PRODUCT, precision="fp32", **on_stub(chip))
    with support.runtime(PRODUCT, precision="fp16", **on_stub(chip)) as runtime:
        np.testing.assert_allclose(runtime.infer({"x": X})[0], X @ X, rtol=2e-3)
        assert (runtime.precision, runtime.verification.status) == ("fp16", "agreed")


def test_a_precision_that_is_left_open_becomes_fp16_and_is_logged(caplog):
    with support.runtime(PRODUCT, **on_stub("Ascend310P3")) as runtime:
        np.testing.assert_allclose(runtime.infer({"x": X})[0], X @ X, rtol=2e-3)
        assert (runtime.precision, runtime.verification.status) == ("fp16", "agreed")
    assert "ascend computes this fp32 model in fp16" in caplog.text


def test_a_shared_graph_reports_the_fp16_of_its_piece_on_the_npu():
    pads = "p = Constant <value_ints = [0, 0, 0, 1]> ()"
    text = f'g (float[2, 2] x) => (float[2, 3] y) {{ m = MatMul(x, x) {pads} y = Pad <mode = "wrap"> (m, p) }}'
    with support.runtime(text, opset=21, fallback=["reference"], **on_stub("Ascend310P3")) as runtime:
        np.testing.assert_allclose(runtime.infer({"x": X})[0], (X @ X)[:, [0, 1, 0]], rtol=2e-3)
        assert (runtime.precision, runtime.verification.status) == ("fp16", "agreed")


def test_lowering_never_converts_to_fp16_unasked():
    option = ui.RuntimeOption(ui.Graph(support.model(PRODUCT)), **on_stub("Ascend310P3")).snapshot()
    with pytest.raises(ui.UnsupportedError, match="Ascend310P3 computes only in fp16.*Set precision to fp16"):
        AscendBackend.lower(option.graph(), option)


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910_9391"])
def test_a_later_chip_keeps_fp32(chip):
    with support.runtime(PRODUCT, **on_stub(chip)) as runtime:
        np.testing.assert_allclose(runtime.infer({"x": X})[0], X @ X, rtol=1e-6)
        assert runtime.precision == "fp32"


def test_without_ranges_each_batch_size_gets_a_gear():
    text = "g (float[n, 2] x) => (float[n, 2] y) { axis = Constant <value_int = 0> () y = CumSum(x, axis) }"
    shapes = {"x": {"min": [2, 2], "max": [5, 2]}}
    with support.runtime(text, precision="fp16", shapes=shapes, **on_stub("Ascend310B1")) as runtime:
        for rows in range(2, 6):
            x = np.ones((rows, 2), np.float32)
            np.testing.assert_array_equal(runtime.infer({"x": x})[0], x.cumsum(0))


@pytest.mark.parametrize(
    ("x", "w", "reason"),
    [
        (None, [1, 2], "the input 'x' has a dynamic shape. Fix all but its first axis with `shapes`"),
        ({"min": [1, 1], "max": [1, 2]}, [1, 2], r"the input 'x' takes \[1, 1\] to \[1, 2\]. Fix all but"),
        ({"min": [1, 2], "max": [101, 2]}, [1, 2], "at most 100. Lower batch_size"),
        ({"min": [1, 2], "max": [4, 2]}, {"min": [1, 2], "max": [3, 2]}, "first axis of 'w' is not the batch axis"),
    ],
)
def test_without_ranges_other_shapes_are_refused_with_the_mend(x, w, reason):
    text = "g (float[n, m] x, float[k, 2] w) => (float[n, 2] y) { y = Add(x, w) }"
    shapes = {"x": x, "w": w} if x else {"w": w}
    with pytest.raises(ui.UnsupportedError, match=f"Ascend310B1 .*{reason}"):
        support.runtime(text, precision="fp16", shapes=shapes, **on_stub("Ascend310B1"))


def test_a_model_whose_shapes_are_refused_is_not_tried_in_pieces(tmp_path):
    text = "g (float[n, 2] x, float[2] b) => (float[n, 2] y) { c = Neg(b) y = Add(x, c) }"
    with ascend_npu("Ascend310B1", atc_folder=tmp_path), pytest.raises(ui.UnsupportedError, match="no shape ranges"):
        support.runtime(text, device="npu", precision="fp16")
    assert not (tmp_path / "atc.log").exists()


def test_gears_count_the_dimensions_that_a_task_would_fix(tmp_path):
    with segmenter(tmp_path, **on_stub(dim_gears=[[1, 64, 64], [2, 64, 64]])) as task:
        assert task.predict(planted((9, 9), (0, 0, 9, 9), "blue")).labels == {2: "2"}
