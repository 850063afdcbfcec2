"""How the reference walks a graph: subgraphs, functions, and what it leaves alone."""

import numpy as np
import onnx.parser
import pytest

import support
import ultra_infer as ui
from ultra_infer_reference.evaluator import Evaluator

f32 = np.float32


def infer(text, opset=17, **inputs):
    return support.infer(text, "reference", inputs, opset, verify="off")


def test_a_subgraph_gets_the_same_operators_and_the_values_around_it():
    graph = """g (float[1, 2, 2] x, bool c) => (float[1, 2, 2] y) {
        t = Neg(x)
        u = Abs(t)
        y = If(c) <then_branch = a () => (float[1, 2, 2] p) {
            p = If(c) <then_branch = b () => (float[1, 2, 2] q) { q = Softmax(t) },
                       else_branch = d () => (float[1, 2, 2] r) { r = Identity(u) }>
        }, else_branch = e () => (float[1, 2, 2] s) { s = Identity(x) }>
    }"""
    (y,) = infer(graph, 12, x=np.zeros((1, 2, 2), f32), c=np.array(True))
    assert y.tolist() == [[[0.25, 0.25], [0.25, 0.25]]]


def test_a_function_takes_the_calls_attributes_or_else_its_defaults():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 12, "own": 1]>
        g (float[1, 2, 2] x) => (float[1, 2, 2] a, float[1, 2, 2] b) { a = own.Outer(x) b = own.Outer<along = 2>(x) }
        <domain: "own", opset_import: ["own": 1]>
        Outer <along: int = 0> (x) => (y) { y = own.Inner<at: int = @along>(x) }
        <domain: "own", opset_import: ["": 12]>
        Inner <at> (x) => (y) { y = Softmax<axis: int = @at>(x) }
    """)
    by_default, given = Evaluator.for_model(model).run({"x": np.zeros((1, 2, 2), f32)})
    assert (by_default.ravel().tolist(), given.ravel().tolist()) == ([0.25] * 4, [0.5] * 4)


@pytest.mark.parametrize(("trips", "last", "history"), [(2, [[4, 8]], [[[2, 4]], [[4, 8]]]), (0, [[1, 2]], [])])
def test_a_loop_without_a_condition_stacks_its_steps_on_a_new_axis(trips, last, history):
    graph = """g (int64 n, float[1, 2] x) => (float[1, 2] y, float[?, 1, 2] all) {
        y, all = Loop(n, , x) <body = b (int64 i, bool c, float[1, 2] v) => (bool d, float[1, 2] w, float[1, 2] s) {
            d = Identity(c) w = Add(v, v) s = Identity(w)
        }>
    }"""
    y, stacked = infer(graph, n=np.array(trips), x=f32([[1, 2]]))
    assert (y.tolist(), stacked.tolist(), stacked.shape) == (last, history, (trips, 1, 2))


def test_scan_follows_its_axes_and_directions():
    graph = """g (float[1] zero, float[1, 3] x) => (float[1] total, float[1, 3] sums) {
        total, sums = Scan(zero, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[1] s, float[1] v) => (float[1] t, float[1] u) { t = Add(s, v) u = Identity(t) }>
    }"""
    total, sums = infer(graph, zero=f32([0]), x=f32([[1, 2, 4]]))
    assert (total.tolist(), sums.tolist()) == ([7], [[7, 6, 4]])


@pytest.mark.parametrize(("norm", "divisor"), [("MAX", 3), ("L1", 7), ("L2", 5)])
def test_an_operator_of_another_domain_can_be_replaced(norm, divisor):
    model = support.model(f'g (int64[2, 2] x) => (float[2, 2] y) {{ y = ai.onnx.ml.Normalizer<norm = "{norm}">(x) }}')
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    (y,) = infer(model, x=np.array([[3, -4], [0, 0]]))
    np.testing.assert_allclose(y, [[3 / divisor, -4 / divisor], [0, 0]], rtol=1e-6)


def test_an_unknown_operator_is_refused_at_load():
    model = support.model("g (float[2] x) => (float[2] y) { y = com.microsoft.Gelu(x) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    with pytest.raises(ui.UltraInferError, match="Gelu"):
        support.runtime(model, "reference", verify="off")


@pytest.mark.filterwarnings("error")
def test_a_run_leaves_the_inputs_and_the_global_generator_alone_and_does_not_warn():
    graph = """g (float[2] x, float[0] none)
        => (float[2] same, float[2] noise, float[2] dropped, float[2] log, float mean) {
        half = Constant<value_float = 0.5>()
        on = Constant<value = bool {1}>()
        same = Identity(x)
        noise = RandomNormalLike<seed = 1.0>(x)
        dropped = Dropout(x, half, on)
        log = Log(x)
        mean = ReduceMean<keepdims = 0>(none)
    }"""
    x = f32([0, -1])
    before = np.random.get_state()
    same, *_ = infer(graph, x=x, none=f32([]))
    same += 1
    assert x.tolist() == [0, -1]
    np.testing.assert_equal(np.random.get_state(), before)
