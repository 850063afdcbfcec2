import itertools
import os
import sys

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui


def run(text, **inputs):
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    return support.infer(text, "openvino", arrays, verify="off")[0]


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


@pytest.mark.skipif(sys.platform != "linux", reason="the affinity is set only on Linux")
def test_a_failed_call_raises_where_the_engine_finds_one_core_for_its_threads():
    script = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import numpy as np, pytest, support, ultra_infer as ui
text = "g (float[n] x, float[m] z) => (float[?] y) { y = Add(x, z) }"
runtime, x = support.runtime(text, "openvino", threads=4), np.ones(3, np.float32)
runtime.infer({"x": x, "z": x})
with pytest.raises(ui.InferenceError):
    runtime.infer({"x": x, "z": x[:2]})
assert runtime.infer({"x": x, "z": x + 1})[0].tolist() == [3, 3, 3]
"""
    done = support.python("-c", script, env={"PYTHONPATH": support.ROOT / "tests"})
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def decoder_that_can_fail(tiny, tmp_path_factory):
    """A decoder with one more output, `picked`: the logits at `indices`. An index out of range fails the step."""
    folder = tmp_path_factory.mktemp("decoder") / "exported"
    done = support.cli("export", tiny, "--output", folder, "--precision", "fp32")
    assert done.returncode == 0, done.stderr
    models = {path: onnx.load(path, load_external_data=False) for path in folder.rglob("*.onnx")}
    (path,) = [path for path, model in models.items() if ui.StateSpec.from_metadata(ui.Graph(model).metadata)]
    graph, tensor_info = models[path].graph, onnx.helper.make_tensor_value_info
    graph.input.append(tensor_info("indices", onnx.TensorProto.INT64, ["batch", 1, 1]))
    graph.node.append(onnx.helper.make_node("GatherElements", ["logits", "indices"], ["picked"], axis=2))
    graph.output.append(tensor_info("picked", onnx.TensorProto.FLOAT, ["batch", 1, 1]))
    path.write_bytes(models[path].SerializeToString())
    return path


@pytest.mark.parametrize(("paged", "state_class"), [(True, "PagedState"), (False, "VariableState")])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_failed_step_of_a_decoder_raises_and_leaves_its_kv_cache_as_it_was(
    decoder_that_can_fail, threads, paged, state_class
):
    def step(state, tokens, index=0):
        inputs = {"input_ids": [tokens], "first_logit": [len(tokens) - 1], "indices": [[[index]]]}
        return state.step(inputs, [0], ["logits"])[0]

    settings = {"openvino": {"paged_attention": paged}}
    with support.runtime(decoder_that_can_fail, "openvino", threads=threads, backend_options=settings) as runtime:
        state, undisturbed = runtime.new_state(), runtime.new_state()
        assert type(state._state).__name__ == state_class
        step(state, [5, 6, 7])
        with pytest.raises(ui.InferenceError):
            step(state, [8], index=10**6)
        assert state.length(0) == 3
        np.testing.assert_allclose(step(state, [9]), step(undisturbed, [5, 6, 7, 9]), atol=2e-3)


@pytest.mark.parametrize(("name", "value"), [("softmax_precision", 1), ("softcap", 30.0)])
def test_a_decoder_whose_attention_is_not_fused_says_so(decoder_that_can_fail, name, value, caplog):
    model = onnx.load(decoder_that_can_fail, load_external_data=False)
    attention = next(node for node in model.graph.node if node.op_type == "Attention")
    attention.attribute.append(onnx.helper.make_attribute(name, value))
    path = decoder_that_can_fail.with_name(f"{name}.onnx")
    path.write_bytes(model.SerializeToString())
    with support.runtime(path, "openvino", verify="off"):
        assert (
            f"does not fuse this decoder's attention, so each step copies the KV cache: the node {attention.name!r}"
            in caplog.text
        )


def test_loading_leaves_the_environment_alone_and_sends_no_telemetry(loopback_only, tmp_path):
    script = """
import os, sys, warnings
for name in ("OPENVINO_TELEMETRY_OPTOUT", "CI"):
    os.environ.pop(name, None)
import support
before = dict(os.environ), list(warnings.filters)
import ultra_infer_openvino
ultra_infer_openvino.engine.module()
assert (dict(os.environ), warnings.filters) == before
support.runtime(support.DOUBLE, "openvino", verify="off").close()
assert "openvino_telemetry" not in sys.modules
"""
    (home := tmp_path / "home").mkdir()
    path = os.pathsep.join([loopback_only["PYTHONPATH"], str(support.ROOT / "tests"), *sys.path])
    done = support.python("-c", script, env=loopback_only | {"PYTHONPATH": path, "HOME": home})
    assert done.returncode == 0, done.stderr
    assert not (home / "intel").exists()


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("int64", np.int64)])
def test_the_dynamic_result_of_an_if_survives_the_resizing_of_other_tensors(kind, dtype):
    text = f"""g ({kind}[n] x, bool c, float[a, b] w) => ({kind}[?] y, float[a, b] v) {{
        u = If(c) <then_branch = t () => ({kind}[?] p) {{ p = Add(x, x) }},
                   else_branch = e () => ({kind}[?] q) {{ q = Abs(x) }}>
        y = Neg(u)  s = Softmax(w)  r = Softmax(s)  v = Mul(r, w)
    }}"""
    assert run(text, x=dtype([1, 2, 3]), c=True, w=np.ones((2, 3), np.float32)).tolist() == [-2, -4, -6]


def test_a_subgraph_can_read_an_output_of_the_model():
    text = """g (float[2] x, bool c) => (float[2] y, float[2] z) {
        z = Relu(x)
        y = If(c) <then_branch = t () => (float[2] p) { p = Add(z, z) },
                   else_branch = e () => (float[2] q) { q = Sub(z, z) }>
    }"""
    assert run(text, x=np.float32([-1, 2]), c=True).tolist() == [0, 4]


def test_the_maximum_of_no_int64_values_warns():
    with pytest.warns(ui.AccuracyWarning, match="empty input 'x'"):
        run("g (int64[n] x) => (int64[1] y) { y = ReduceMax(x) }", x=np.zeros(0, np.int64))


def test_the_length_0_that_onnx_infers_for_a_dynamic_attention_is_not_believed():
    text = """g (float[a, b, c] x, float[d, e, f] z) => (float[?, ?, ?] y) {
        t = Attention<q_num_heads = 1, kv_num_heads = 1>(x, z, z)  y = Add(x, t)
    }"""
    inputs = {"x": np.ones((1, 1, 2), np.float32), "z": np.full((1, 3, 2), 4, np.float32)}
    np.testing.assert_allclose(support.infer(text, "openvino", inputs, 23, verify="off")[0], [[[5, 5]]], rtol=1e-6)


@pytest.mark.parametrize("body", ["y = Cast<to = 1>(x)", "t = Dropout(x)  c = CastLike(t, x)  y = Sum(c)"])
def test_a_model_that_changes_nothing_leaves_the_inputs_of_earlier_calls_alone(body):
    model = support.model(f"g (float[n] x) => (float[?] y) {{ {body} }}").SerializeToString()
    inputs = [np.full(length, length, np.float32) for length in (6, 2, 4, 1)]
    with ui.Runtime(ui.RuntimeOption(model, backend="openvino", verify="off")) as runtime:
        outputs = [runtime.infer({"x": x})[0] for x in inputs]
    expected = [[length] * length for length in (6, 2, 4, 1)]
    assert [x.tolist() for x in inputs] == expected
    assert [y.tolist() for y in outputs] == expected


@pytest.mark.parametrize(
    "body", ["y = PRelu(x, x)", "k = Constant<value_ints = [1]>()  y = ReverseSequence(x, k)"], ids=["PRelu", "reverse"]
)
def test_a_large_integer_warns_where_it_is_moved_as_a_float(body):
    with pytest.warns(ui.AccuracyWarning, match="large values of 'x'"):
        run(f"g (int32[1, 1] x) => (int32[1, 1] y) {{ {body} }}", x=np.int32([[2**24 + 1]]))


def test_the_indices_of_a_pool_never_point_at_its_padding():
    text = """g (int8[a, b, c] x) => (int64[?, ?, ?] y) {
        m, y = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [3]>(x)
    }"""
    assert run(text, x=np.int8([[[5], [-128]]])).tolist() == [[[0], [1]]]


def test_a_tensor_of_five_axes_is_tiled_by_repeats_that_are_not_stored():
    text = """g (float[a, b, c, d] x, int64[5] r) => (float[?, ?, ?, ?, ?] y) {
        k = Constant<value_ints = [2, 1, 1, 1, 1]>()  t = Expand(x, k)  y = Tile(t, r)
    }"""
    x, repeats = np.arange(324, dtype=np.float32).reshape(6, 6, 3, 3), [3, 1, 1, 1, 3]
    np.testing.assert_array_equal(run(text, x=x, r=repeats), np.tile([x, x], repeats))


@pytest.mark.parametrize("paged", [True, False])
def test_slots_that_grow_shrink_and_are_copied_give_the_logits_of_onnx_runtime(decoder_that_can_fail, paged):
    random = np.random.default_rng(0)
    settings = {"openvino": {"paged_attention": paged}}
    with (
        support.runtime(decoder_that_can_fail, "openvino", backend_options=settings) as ours,
        support.runtime(decoder_that_can_fail, "ort") as theirs,
    ):
        states = [runtime.new_state(slots=6) for runtime in (ours, theirs)]

        def step(slots, count):
            inputs = {
                "input_ids": random.integers(0, 4000, (len(slots), count)),
                "first_logit": np.full(len(slots), count - 1),
                "indices": np.zeros((len(slots), 1, 1), np.int64),
            }
            got, expected = (state.step(inputs, slots, ["logits"])[0] for state in states)
            np.testing.assert_allclose(got, expected, rtol=0, atol=5e-3)

        for _ in range(2):  # Each round takes more pages than a new pool has, and then frees them all.
            for slot in range(5):
                step([slot], 200)
                step([slot], 250 + slot)
            step([3, 0, 4], 1)
            for state in states:
                state.truncate(3, 65)
                state.copy(0, 5, 97)
            step([5, 3, 1], 1)
            step([3, 0], 40)
            for state, slot in itertools.product(states, range(6)):
                state.truncate(slot, 0)


def test_a_decoder_keeps_its_kv_cache_in_variables_if_paged_attention_fails(decoder_that_can_fail, monkeypatch, caplog):
    monkeypatch.delattr("openvino._offline_transformations.paged_attention_transformation")
    with support.runtime(decoder_that_can_fail, "openvino") as runtime:
        assert type(runtime.new_state()._state).__name__ == "VariableState"
    assert "keeps the KV cache in variables" in caplog.text
