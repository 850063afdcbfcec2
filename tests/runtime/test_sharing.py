"""Backends share a graph that none takes whole. `RefusesInSilence` lacks the operators in the variable LACKS."""

import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import support
import ultra_infer as ui
from support import plugins
from ultra_infer.graph.dataflow import Dataflow
from ultra_infer.graph.scheduling import schedule
from ultra_infer_openvino import OpenVinoBackend
from ultra_infer_ort import OrtBackend

pytestmark = pytest.mark.usefixtures("empty_cache")

CHAIN = "g (float[n] x) => (float[n] y) { a = Abs(x) b = Sqrt(a) c = Neg(b) y = Add(c, x) }"
X = {"x": np.float32([-4, 1, 9])}
RIGHT = [-6, 0, 6]


@pytest.fixture
def lacking(install, monkeypatch):
    """Returns the settings of a backend without these operators, which has ort as its fallback."""
    name = install("RefusesInSilence")

    def without(operators, **more):
        monkeypatch.setenv("LACKS", operators)
        return {"backend": name, "fallback": ["ort"], **more}

    return without


def refuse(monkeypatch, backend, operators):
    monkeypatch.setattr(backend, "defects", [ui.Defect(operators, "it is lacking")])


def pieces(runtime):
    return [(piece.backend.replace("refusesinsilence", "main"), " ".join(piece.nodes)) for piece in runtime.placement]


def test_a_graph_that_one_backend_takes_is_one_piece(monkeypatch):
    refuse(monkeypatch, OrtBackend, "Sqrt")
    with support.runtime(CHAIN) as runtime:
        assert pieces(runtime) == [("openvino", "a b c y")]


@pytest.mark.parametrize("backend", [None, "fastest"])
def test_each_node_goes_to_the_best_backend_that_takes_it(monkeypatch, caplog, backend):
    refuse(monkeypatch, OrtBackend, "Sqrt Neg")
    refuse(monkeypatch, OpenVinoBackend, "Neg")
    with support.runtime(CHAIN, backend) as runtime, runtime.clone() as clone:
        assert pieces(runtime) == pieces(clone) == [("ort", "a"), ("openvino", "b"), ("reference", "c"), ("ort", "y")]
        assert runtime.backend_name == "ort"
        np.testing.assert_array_equal(runtime.infer(X)[0], RIGHT)
        np.testing.assert_array_equal(runtime.infer({"x": np.float32([16])})[0], [12])
        assert runtime.verification.status == "agreed"
    assert "reference runs the node 'c' (Neg)" in caplog.text


def test_a_named_backend_shares_only_with_its_fallback(lacking):
    with pytest.raises(ui.UnsupportedError, match="error 7"):
        support.runtime(CHAIN, **lacking("Sqrt", fallback=[]))
    with support.runtime(CHAIN, **lacking("Sqrt", fallback="reference, ORT")) as runtime:
        assert pieces(runtime) == [("main", "a"), ("reference", "b"), ("main", "c y")]


def test_a_node_that_no_backend_takes_is_named(lacking, monkeypatch):
    refuse(monkeypatch, OrtBackend, "Sqrt")
    with pytest.raises(ui.UnsupportedError, match=r"none of them takes the node 'b' \(Sqrt\)"):
        support.runtime(CHAIN, **lacking("Sqrt Neg"))


def test_a_devices_graph_falls_back_to_the_cpu_but_not_whole_unasked(lacking):
    with support.runtime(CHAIN, **lacking("Sqrt", backend=None, fallback=[], device="gpu")) as runtime:
        assert [piece.device for piece in runtime.placement] == ["gpu", "cpu", "gpu"]
        np.testing.assert_array_equal(runtime.infer(X)[0], RIGHT)

    single = "g (float[n] x) => (float[n] y) { y = Sqrt(x) }"
    with pytest.raises(ui.UnsupportedError, match="no node would run on the gpu"):
        support.runtime(single, **lacking("Sqrt", backend=None, fallback=[], device="gpu"))
    with support.runtime(single, **lacking("Sqrt", device="gpu")) as runtime:
        assert (runtime.backend_name, runtime.device) == ("ort", "cpu")


def test_refused_nodes_of_parallel_branches_are_one_piece(lacking):
    branches = " ".join(f"a{k} = Abs(x) s{k} = Sqrt(a{k}) n{k} = Neg(s{k})" for k in range(3))
    text = f"g (float[n] x) => (float[n] y) {{ {branches} y = Sum(n0, n1, n2) }}"
    with support.runtime(text, **lacking("Sqrt")) as runtime:
        assert pieces(runtime) == [("main", "a0 a1 a2"), ("ort", "s0 s1 s2"), ("main", "n0 n1 n2 y")]
        np.testing.assert_array_equal(runtime.infer(X)[0], [-6, -3, -9])


def test_each_weight_goes_only_to_the_piece_that_reads_it(lacking, monkeypatch, tmp_path):
    model = support.model("g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, v) b = Erf(a) y = MatMul(b, w) }")
    weights = {name: np.random.default_rng(k).normal(size=(64, 64)).astype(np.float32) for k, name in enumerate("vw")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    support.runtime(tmp_path / "m.onnx", **lacking("Erf")).close()

    held = []
    original = OrtBackend.init
    monkeypatch.setattr(
        OrtBackend, "init", lambda self, o: held.append([t.name for t in o.graph().tensors()]) or original(self, o)
    )
    x = {"x": np.ones((2, 64), np.float32)}
    answer = support.infer(tmp_path / "m.onnx", inputs=x, **lacking("Erf", verify="off"))
    assert held == [["v"], [], ["w"]]  # With the cached layout, nothing is searched again.
    np.testing.assert_allclose(answer[0], support.infer(tmp_path / "m.onnx", "reference", x)[0], atol=1e-4)


AWKWARD = {
    "a refused node on weights": (
        "(float[n] y) { k = Constant<value_float = 4.0>() r = Sqrt(k) y = Mul(x, r) }",
        [("ort", "k r"), ("main", "y")],
        [[-8, 2, 18]],
    ),
    "a sequence": (
        """(float[?] y) { a = Abs(x) s = SequenceConstruct(a, x) r = Sqrt(a) t = SequenceInsert(s, r)
        c = ConcatFromSequence<axis = 0>(t) y = Neg(c) }""",
        [("main", "a"), ("ort", "s r t c"), ("main", "y")],
        [[-4, -1, -9, 4, -1, -9, -2, -1, -3]],
    ),
    "a branch": (
        """(float[n] y) { a = Abs(x) m = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(m)
        i = If(c) <then_branch = t () => (float[n] p) { p = Sqrt(a) },
                   else_branch = e () => (float[n] q) { q = Neg(x) }>
        y = Neg(i) }""",
        [("main", "a m c"), ("ort", "i"), ("main", "y")],
        [[-2, -1, -3]],
    ),
    "outputs that are inputs, constants or read again": (
        """(float[n] x, float k, float[n] b, float[n] y) {
        k = Constant<value_float = 2.0>() a = Abs(x) b = Sqrt(a) y = Mul(b, k) }""",
        [("main", "k a"), ("ort", "b"), ("main", "y")],
        [[-4, 1, 9], 2, [2, 1, 3], [4, 2, 6]],
    ),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_graphs_are_shared(lacking, case):
    text, placement, expected = AWKWARD[case]
    with support.runtime(f"g (float[n] x, float[1] unread) => {text}", **lacking("Sqrt")) as runtime:
        answers = runtime.infer(X | {"unread": np.float32([0])})
        assert pieces(runtime) == placement
    assert [answer.tolist() for answer in answers] == expected
    assert not any(np.shares_memory(answer, X["x"]) for answer in answers)


def test_a_custom_operator_whose_type_onnx_cannot_infer_moves_alone(lacking):
    model = support.model(
        "g (float[n] x) => (float[n] y) { a = Abs(x) b = com.microsoft.Gelu(a) c = Neg(b) y = Neg(c) }"
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    with support.runtime(model, **lacking("Gelu")) as runtime:
        assert pieces(runtime) == [("main", "a"), ("ort", "b"), ("main", "c y")]
        np.testing.assert_allclose(runtime.infer(X)[0], [3.999873, 0.841345, 9], rtol=1e-5)


def test_sizes_that_a_dynamic_model_declares_wrongly_are_overlooked(lacking):
    model = support.model(CHAIN)
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [1]))
    np.testing.assert_array_equal(support.infer(model, inputs=X, **lacking("Sqrt"))[0], RIGHT)


def test_a_refused_node_that_nothing_needs_is_left_out(lacking):
    with support.runtime("g (float[n] x) => (float[n] y) { b = Sqrt(x) y = Neg(x) }", **lacking("Sqrt")) as runtime:
        assert pieces(runtime) == [("main", "y")]


def test_an_operator_that_openvino_lacks_goes_to_its_fallback():
    text = "g (float[n, 2, 2] x) => (float[n] y) { a = Abs(x) d = Det(a) y = Neg(d) }"
    x = {"x": np.float32([[[1, -2], [3, 4]]])}
    with support.runtime(text, "openvino", fallback=["ort", "reference"]) as runtime:
        assert pieces(runtime) == [("openvino", "a"), ("ort", "d"), ("openvino", "y")]
        np.testing.assert_allclose(runtime.infer(x)[0], [2], rtol=1e-5)


def test_buffers_and_closing_work_on_a_shared_graph(lacking, monkeypatch):
    closed = []
    settings = lacking("Sqrt", verify="off")
    runtime = support.runtime(CHAIN, **settings)
    monkeypatch.setattr(plugins.RefusesInSilence, "close", lambda self: closed.append(self))
    output = np.empty(3, np.float32)
    runtime.infer_into(X, {"y": output})
    np.testing.assert_array_equal(output, RIGHT)
    runtime.close()
    assert len(closed) == 2


def test_a_shared_decoder_generates_the_same_tokens(tiny, lacking):
    config = ui.GenerationConfig(max_new_tokens=6, temperature=0)
    with ui.load(tiny, backend="ort", precision="fp32") as model:
        expected = model.predict("Hello", config).text
    with ui.load(tiny, precision="fp32", **lacking("Sigmoid Swish")) as model:
        assert model.predict("Hello", config).text == expected
        assert model.verification.status == "agreed"


def test_the_fallback_is_a_key_and_a_flag_and_is_exported(lacking, tmp_path):
    name = lacking("Sqrt")["backend"]
    support.save(CHAIN, tmp_path / "m.onnx")
    done = support.cli("export", "m.onnx", "--output", "out", "--backend", name, "--fallback", "ort", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    with ui.load(tmp_path / "out") as task:
        np.testing.assert_array_equal(task.raw_outputs(X)[0], RIGHT)
    with pytest.raises(ui.ConfigError, match="unknown backend 'orb'"):
        ui.load(tmp_path / "out", fallback=["orb"])


@settings(max_examples=40)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=6))
def test_two_owners_take_as_few_turns_as_any_order_allows(nodes):
    lines = [f"t{k + 1} = Add(t{left % (k + 1)}, t{right % (k + 1)})" for k, (_, left, right) in enumerate(nodes)]
    outputs = ", ".join(f"float t{k + 1}" for k in range(len(nodes)))
    groups = Dataflow(ui.Graph(support.model(f"g (float t0) => ({outputs}) {{ {' '.join(lines)} }}"))).groups
    owners = {group: node[0] for group, node in zip(groups, nodes, strict=True)}

    def is_runnable(order):
        return all(
            set(group.reads) <= {"t0"}.union(*(earlier.writes for earlier in order[:k]))
            for k, group in enumerate(order)
        )

    turns = schedule(groups, owners)
    assert is_runnable([group for _, turn in turns for group in turn])
    orders = filter(is_runnable, itertools.permutations(groups))
    assert len(turns) == min(len(list(itertools.groupby(order, owners.get))) for order in orders)
