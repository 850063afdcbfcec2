import numpy as np
import pytest

import support
import ultra_infer as ui


def run(text, **inputs):
    return support.infer(text, "openvino", {name: np.asarray(value) for name, value in inputs.items()})[0]


def test_an_int64_input_that_does_not_fit_is_refused():
    with pytest.raises(ui.InputError, match=f"'x' holds {2**40}"):
        run("g (int64[2] x) => (int64[2] y) { y = Identity(x) }", x=[1, 2**40])


@pytest.mark.parametrize(
    "body",
    [
        "c = Constant<value_ints = [4294967296]>() y = Max(x, c)",
        "s = Shape(x) c = ConstantOfShape<value = int64[1] {4294967296}>(s) y = Max(x, c)",
    ],
)
def test_an_int64_constant_that_does_not_fit_is_refused(body):
    with pytest.raises(ui.UnsupportedError, match="does not fit"):
        run(f"g (int64[1] x) => (int64[1] y) {{ {body} }}", x=[1])


@pytest.mark.parametrize("node", ["Mul(x, x)", "Pow(x, x)", "ReduceProd(x)"])
def test_an_operator_that_can_outgrow_32_bits_warns(node):
    with pytest.warns(ui.AccuracyWarning, match="32 bits"):
        run(f"g (int64[1] x) => (int64[1] y) {{ y = {node} }}", x=[2])


def test_arithmetic_on_shapes_neither_warns_nor_is_refused():
    text = """g (float[a, b] x) => (float[?] y, int64[1] count) {
        s = Shape(x)  count = ReduceProd(s)  one = Constant<value_ints = [1]>()  n = Mul(count, one)  y = Reshape(x, n)
    }"""
    assert run(text, x=np.zeros((2, 3), np.float32)).shape == (6,)


def test_slice_bounds_neither_warn_nor_are_refused():
    stored = """g (float[4] x) => (float[?] y) {
        a = Constant<value_ints = [1]>()  end = Constant<value_int = 9223372036854775807>()
        zero = Constant<value_ints = [0]>()  b = Unsqueeze(end, zero)  y = Slice(x, a, b)
    }"""
    given = "g (float[4] x, int64[1] a, int64[1] b) => (float[?] y) { y = Slice(x, a, b) }"
    x = np.float32([0, 1, 2, 3])
    assert run(stored, x=x).tolist() == run(given, x=x, a=[1], b=[2**63 - 1]).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("node", "x"), [("Add(x, x)", 2**30 + 5), ("Div(x, x)", 2**24 + 1), ("ReduceSum(x)", 2**23 + 1)]
)
def test_sums_and_quotients_warn_only_on_values_that_are_large_enough(node, x):
    text = f"g (int64[2] x) => (int64[?] y) {{ y = {node} }}"
    np.testing.assert_array_equal(run(text, x=[50_000, 7]), support.infer(text, "ort", {"x": [50_000, 7]})[0])
    with pytest.warns(ui.AccuracyWarning, match="large values of 'x'"):
        run(text, x=[x, x])


def test_float64_warns():
    with pytest.warns(ui.AccuracyWarning, match="float64 as float32"):
        run("g (double[1] x) => (double[1] y) { y = Neg(x) }", x=[1.0])


def test_an_input_that_only_a_dropout_reads_keeps_its_place_beside_an_unused_one():
    assert run("g (float[1] u, float[1] x) => (float[1] y) { y = Dropout(x) }", u=[5.0], x=[1.0]) == 1


def test_it_reads_its_own_ir_files(tmp_path):
    import openvino

    source = support.model(
        "g (float[n, 2] x) => (float[n, 2] y) { c = Constant<value_floats = [2.0, 3.0]>() y = Mul(x, c) }"
    )
    openvino.save_model(openvino.Core().read_model(source.SerializeToString()), tmp_path / "model.xml", False)
    with support.runtime(tmp_path / "model.xml") as runtime:
        assert (runtime.backend_name, runtime.inputs) == ("openvino", [ui.TensorInfo("x", (-1, 2), np.float32)])
        assert runtime.infer({"x": np.ones((1, 2))})[0].tolist() == [[2, 3]]
    (tmp_path / "model.bin").unlink()
    with pytest.raises(ui.ModelError, match="model.bin"):
        support.runtime(tmp_path / "model.xml")
