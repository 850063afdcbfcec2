"""8-bit products over the whole range, against ONNX's reference. The repair is also forced on a CPU that has VNNI."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import support
import ultra_infer as ui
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
        return any(node.op_type in SATURATION.operator.split() and SATURATION.when(node) for node in nodes_of(graph))

    monkeypatch.setattr(saturation, "lacks_vnni", lambda: True)
    assert matches(case("Conv", "uint8", most=65)[0])
    assert not matches(case("Conv", "uint8", most=64)[0])
    only_weights = "<int8[1, 1] w = {127}, float s = {1}> { v = DequantizeLinear(w, s)  y = MatMul(x, v) }"
    assert not matches(support.model(f"g (float[1, 1] x) => (float[1, 1] y) {only_weights}"))
