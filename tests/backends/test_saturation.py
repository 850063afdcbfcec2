"""8-bit products over the whole range, against ONNX's reference. The repair is also forced on a CPU that has VNNI."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import support
import ultra_infer as ui
from support.witnesses import witness_from
from ultra_infer.graph import SATURATION, lacks_vnni, nodes_of, saturation

PAIRS = "d = DequantizeLinear(x, s, z)  v = DequantizeLinear(w, s, n)"
BACK = "y = QuantizeLinear(p, t, z)"
BODIES = {
    "Conv": f"{PAIRS}  p = Conv(d, v)  {BACK}",
    "MatMul": f"{PAIRS}  p = MatMul(d, v)  {BACK}",
    "MatMul without zero points": f"d = DequantizeLinear(x, s)  v = DequantizeLinear(w, s)  p = MatMul(d, v)  {BACK}",
    "MatMul after Transpose": f"{PAIRS}  u = Transpose(v)  p = MatMul(d, u)  {BACK}",
    "QLinearConv": "y = QLinearConv(x, s, z, w, s, n, t, z)",
    "QLinearMatMul": "y = QLinearMatMul(x, s, z, w, s, n, t, z)",
    "ConvInteger": "y = ConvInteger(x, w)",
    "MatMulInteger": "y = MatMulInteger(x, w)",
}


def case(name, kind, weights="int8", most=127):
    """Return the model of that name and its inputs: activations of the dtype `kind`, and weights up to `most`."""
    random = np.random.default_rng(0)
    x_shape, w_shape = ((1, 32, 6, 6), (16, 32, 3, 3)) if "Conv" in name else ((8, 64), (64, 64))
    x = random.integers(np.iinfo(kind).min, np.iinfo(kind).max, x_shape, kind, endpoint=True)
    w = random.integers(-most, most, w_shape, endpoint=True).astype(weights)
    result = f"{'int32' if 'Integer' in name else kind}[{', '.join('?' * x.ndim)}]"
    model = support.model(f"g ({kind}{list(x.shape)} x) => ({result} y) {{ {BODIES[name]} }}", 21)
    zero = np.array(128 if kind == "uint8" else 0, kind)
    stored = {"w": w, "s": np.float32(1), "t": np.float32(4000), "z": zero, "n": np.zeros((), weights)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(v), k) for k, v in stored.items())
    return model, {"x": x}


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize("kind", ["uint8", "int8"])
@pytest.mark.parametrize("name", BODIES)
def test_sums_do_not_overflow(name, kind, forced, engine, monkeypatch):
    monkeypatch.setattr(saturation, "lacks_vnni", (lambda: True) if forced else lacks_vnni)
    model, feed = case(name, kind)
    (expected,) = ReferenceEvaluator(model).run(None, feed)
    (got,) = support.runtime(model, engine).infer(feed)
    assert got.dtype == expected.dtype
    tolerance = 0 if "Integer" in name else 1  # A result halfway between two steps can round either way.
    np.testing.assert_allclose(got.astype(int), expected.astype(int), rtol=0, atol=tolerance)


def test_signed_pixels_meet_unsigned_weights(engine):
    model, feed = case("ConvInteger", "int8", "uint8")
    np.testing.assert_array_equal(support.runtime(model, engine).infer(feed), ReferenceEvaluator(model).run(None, feed))


def test_what_cannot_overflow_keeps_its_fast_kernel(monkeypatch):
    def matches(model):
        graph = ui.Graph.load(model.SerializeToString())
        return any(SATURATION.when(node) for node in nodes_of(graph))

    monkeypatch.setattr(saturation, "lacks_vnni", lambda: True)
    assert matches(case("Conv", "uint8", most=65)[0])
    assert not matches(case("Conv", "uint8", most=64)[0])
    only_weights = "<int8[1, 1] w = {127}, float s = {1}> { v = DequantizeLinear(w, s)  y = MatMul(x, v) }"
    assert not matches(support.model(f"g (float[1, 1] x) => (float[1, 1] y) {only_weights}"))


MICROSOFT_PRODUCTS = {
    "QGemm": "y = com.microsoft.QGemm(x, s, z, w, s, n)",
    "QGemm, quantised again": "q = com.microsoft.QGemm(x, s, z, w, s, n, , t, z)  y = DequantizeLinear(q, t, z)",
    "MatMulIntegerToFloat": "y = com.microsoft.MatMulIntegerToFloat(x, w, s, s, z)",
    "DynamicQuantizeMatMul": "d = DequantizeLinear(x, s, z)  y = com.microsoft.DynamicQuantizeMatMul(d, w, s)",
    "DequantizeLinear": "d = com.microsoft.DequantizeLinear(x, s, z)  v = com.microsoft.DequantizeLinear(w, s, n) "
    "y = MatMul(d, v)",
    "QLinearMatMul behind QLinearAdd": "a = com.microsoft.QLinearAdd(x, s, z, z, s, z, s, z) "
    "q = QLinearMatMul(a, s, z, w, s, n, t, z)  y = DequantizeLinear(q, t, z)",
}


def answer_of(case, engine):
    """The first output, without a second opinion. Only OpenVINO may lack one of these operators."""
    try:
        runtime = support.runtime(case.model, engine, verify="off")
    except ui.UnsupportedError as error:
        assert engine == "openvino" and "VNNI" not in str(error)
        pytest.skip("OpenVINO lacks the operator")
    with runtime:
        return runtime.infer(case.inputs)[0]


@pytest.mark.parametrize("kind", ["uint8", "int8"])
@pytest.mark.parametrize("name", MICROSOFT_PRODUCTS)
def test_microsofts_fused_products_do_not_overflow(name, kind, engine, monkeypatch):
    monkeypatch.setattr(saturation, "lacks_vnni", lambda: True)
    limits = np.iinfo(kind)
    x = np.array([[limits.max, limits.max], [limits.min, limits.max]], kind)
    w = np.int8([[127, 100], [127, 110]])
    step = 500 if ", t, z" in MICROSOFT_PRODUCTS[name] else 1
    expected = np.round((x.astype(int) - limits.min) @ w / step) * step
    stored = {"w": w, "s": np.float32(1), "t": np.float32(step), "z": np.array(limits.min, kind), "n": np.int8(0)}
    text = f"g ({kind}[2, 2] x) => (float[2, 2] y) {{ {MICROSOFT_PRODUCTS[name]} }}"
    np.testing.assert_array_equal(answer_of(witness_from(text, x, expected, **stored), engine), expected)


def test_microsofts_quantised_convolution_does_not_overflow(engine, monkeypatch):
    monkeypatch.setattr(saturation, "lacks_vnni", lambda: True)
    text = "g (uint8[1, 1, 1, 8] x) => (uint8[1, 1, 1, 1] y) { y = com.microsoft.QLinearConv<channels_last = 1>"
    text += "(x, s, z, w, s, n, t, z) }"
    stored = {"s": np.float32(1), "t": np.float32(2000), "z": np.uint8(0), "n": np.int8(0)}
    x, w = np.full((1, 1, 1, 8), 250, "uint8"), np.full((1, 8, 1, 1), 127, "int8")
    assert answer_of(witness_from(text, x, None, w=w, **stored), engine).item() == 8 * 250 * 127 / 2000


def test_microsofts_quantised_attention_does_not_overflow(monkeypatch):
    """A single token attends only to itself, so the result is its value projection."""
    monkeypatch.setattr(saturation, "lacks_vnni", lambda: True)
    text = "g (uint8[1, 1, 2] x) => (float[1, 1, 2] y) { y = com.microsoft.QAttention<num_heads = 1>(x, w, b, s, s) }"
    stored = {"w": np.full((2, 6), 127, "int8"), "b": np.zeros(6, "float32"), "s": np.float32(1)}
    case = witness_from(text, np.uint8([[[250, 250]]]), None, **stored)
    assert answer_of(case, "ort").ravel().tolist() == [2 * 250 * 127] * 2


def test_microsofts_quantised_lstm_does_not_overflow(monkeypatch):
    monkeypatch.setattr(saturation, "lacks_vnni", lambda: True)
    text = """g (float[1, 1, 2] x) => (float[1, 1, 1, 1] y) {
        y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 1>(x, w, r, , , , , , s, n, s, n) }"""
    stored = {"w": np.full((1, 2, 4), 127, "int8"), "r": np.zeros((1, 1, 4), "int8"), "n": np.int8([0])}
    case = witness_from(text, np.ones((1, 1, 2), "float32"), None, s=np.float32([1 / 254]), **stored)
    gate = 1 / (1 + np.exp(-1))  # Every gate's sum is 2 * 127 / 254.
    np.testing.assert_allclose(answer_of(case, "ort").item(), gate * np.tanh(gate * np.tanh(1)), rtol=1e-4)
