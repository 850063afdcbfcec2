"""Other backends check a runtime's answers. The faulty backends are in support/plugins.py."""

import json
import logging
import threading

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from support import plugins
from ultra_infer.base import machine
from ultra_infer.runtime.verifying.tolerance import differing
from ultra_infer_openvino import OpenVinoBackend
from ultra_infer_ort import OrtBackend
from ultra_infer_reference import ReferenceBackend

pytestmark = [pytest.mark.usefixtures("empty_cache"), pytest.mark.repairs]

CHAIN = "chain (float[n] x) => (float[n] y) { a = Abs(x) b = Sqrt(a) c = Neg(b) d = Sigmoid(c) y = Add(d, x) }"
X = {"x": np.float32([-4, 1, 9])}
RIGHT = 1 / (1 + np.exp(np.float32([2, 1, 3]))) + X["x"]


@pytest.fixture
def planted(install, monkeypatch):
    monkeypatch.setenv("PLANTED", "b")
    return install("Planted", "PlantedAndPreferred", "PlantedAndRoundsDifferently")


@pytest.fixture
def judge_loads(monkeypatch):
    """A list that gets an entry each time that ONNX Runtime or the reference loads a model."""
    loads = []
    for backend in (OrtBackend, ReferenceBackend):

        def init(self, option, original=backend.init):
            if option.backend in ("ort", "reference"):
                loads.append(option.backend)
            original(self, option)

        monkeypatch.setattr(backend, "init", init)
    return loads


def pieces(runtime):
    return [(piece.backend, list(piece.nodes)) for piece in runtime.placement]


@pytest.mark.parametrize("backend", [*support.ENGINES, "reference"])
def test_the_first_call_brings_a_verdict_from_another_engine(backend):
    with support.runtime(CHAIN, backend) as runtime:
        assert runtime.verification is None
        np.testing.assert_allclose(runtime.infer(X)[0], RIGHT, rtol=1e-5)
        assert runtime.verification.status == "agreed"
        assert backend not in runtime.verification.detail


def test_a_wrong_node_goes_to_another_backend_before_the_first_answer(planted, caplog):
    with support.runtime(CHAIN, planted) as runtime:
        np.testing.assert_allclose(runtime.infer(X)[0], RIGHT, rtol=1e-5)
        assert runtime.verification.status == "repaired"
        assert pieces(runtime) == [("planted", ["a"]), ("ort", ["b"]), ("planted", ["c", "d", "y"])]
        assert runtime.backend_name == "planted"
        np.testing.assert_allclose(runtime.infer({"x": np.float32([4])})[0], 1 / (1 + np.exp(2)) + 4, rtol=1e-5)
    (record,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "'b' (Sqrt)" in record.message


def test_with_verify_off_the_backends_own_answer_comes_back(planted):
    with support.runtime(CHAIN, planted, verify="off") as runtime:
        assert not np.allclose(runtime.infer(X)[0], RIGHT, rtol=1e-4)
        assert runtime.verification is None


def test_a_wrong_fusion_is_repaired_on_the_same_backend(install):
    with support.runtime(CHAIN, install("FusesWrongly")) as runtime:
        np.testing.assert_allclose(runtime.infer(X)[0], RIGHT, rtol=1e-5)
        assert "'c' (Neg), 'd' (Sigmoid), so its optimiser is kept off" in runtime.verification.detail
        assert pieces(runtime) == [("fuseswrongly", ["a", "b", "c", "d", "y"])]
        assert [info.name for info in runtime.outputs] == ["y"]


def test_every_place_with_a_fault_is_repaired(install):
    nodes = " ".join(f"n{k} = Neg(x{k}) s{k} = Sigmoid(n{k}) x{k + 1} = Add(s{k}, x{k})" for k in range(10))
    expected = x = np.float32([-1, 2])
    for _ in range(10):
        expected = expected + 1 / (1 + np.exp(expected))
    answer = support.infer(f"g (float[2] x0) => (float[2] x10) {{ {nodes} }}", install("FusesWrongly"), {"x0": x})
    np.testing.assert_allclose(answer[0], expected, rtol=1e-5)


def test_a_named_backend_that_would_keep_no_node_is_refused_with_the_nodes_name(planted):
    single = "g (float[n] x) => (float[n] b) { b = Abs(x) }"
    with support.runtime(single, planted) as runtime:
        for _ in range(2):
            with pytest.raises(ui.UnsupportedError, match=r"outvoted planted at the node 'b' \(Abs\)"):
                runtime.infer(X)
    with pytest.raises(ui.UnsupportedError, match="'b'"):
        ui.Runtime(ui.RuntimeOption(support.model(single).SerializeToString(), backend=planted), trial=X)

    for settings, taker in [({"backend": None}, "ort"), ({"backend": planted, "fallback": "reference"}, "reference")]:
        with support.runtime(single, **settings) as runtime:
            np.testing.assert_array_equal(runtime.infer(X)[0], [4, 1, 9])
            assert runtime.backend_name == taker


def test_a_fault_that_no_part_shows_is_refused_with_the_outputs_node(install):
    model = support.model(CHAIN)
    model.doc_string = "the whole"
    with pytest.raises(ui.UnsupportedError, match=r"at the output of the node 'y' \(Add\)"):
        support.infer(model, install("WrongOnlyWhenWhole"), X)


def test_without_a_majority_it_warns_now_and_at_each_later_load(planted, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "judge_rank", None)
    monkeypatch.setattr(OpenVinoBackend, "judge_rank", None)
    with support.runtime(CHAIN, planted) as runtime, pytest.warns(ui.AccuracyWarning, match=r"'b' \(Sqrt\)"):
        runtime.infer(X)
    assert runtime.verification.status == "undecided"
    with pytest.warns(ui.AccuracyWarning, match="no third backend"):
        support.runtime(CHAIN, planted).close()


def test_a_judge_has_no_vote_on_a_node_for_which_it_has_a_known_defect(planted, monkeypatch):
    for backend in (ReferenceBackend, OpenVinoBackend):
        monkeypatch.setattr(backend, "defects", [ui.Defect("Sqrt", "it is doubtful", warn=True)])
    with pytest.warns(ui.AccuracyWarning, match="no third backend"):
        support.infer(CHAIN, planted, X)


def test_a_suspect_with_a_known_defect_is_outvoted_by_one_judge(planted, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "judge_rank", None)
    monkeypatch.setattr(OpenVinoBackend, "judge_rank", None)
    monkeypatch.setattr(plugins.Planted, "defects", [ui.Defect("Sqrt", "it is doubtful", warn=True)])
    with pytest.warns(ui.AccuracyWarning, match="doubtful"):
        np.testing.assert_allclose(support.infer(CHAIN, planted, X)[0], RIGHT, rtol=1e-5)


def test_a_wrong_judge_is_outvoted_in_turn(monkeypatch):
    monkeypatch.setenv("PLANTED", "b")
    monkeypatch.setattr(ReferenceBackend, "lower", plugins.Planted.lower)
    with support.runtime(CHAIN, "ort") as runtime:
        np.testing.assert_allclose(runtime.infer(X)[0], RIGHT, rtol=1e-5)
        assert runtime.verification.status == "agreed"
        assert "openvino sides with ort" in runtime.verification.detail


def test_a_cached_verdict_loads_no_judge_and_keeps_the_repair(planted, judge_loads, caplog):
    support.infer(CHAIN, planted, X)
    judge_loads.clear()
    caplog.clear()
    with support.runtime(CHAIN, planted) as runtime, runtime.clone() as clone:
        assert runtime.verification.status == clone.verification.status == "repaired"
        np.testing.assert_allclose(clone.infer(X)[0], RIGHT, rtol=1e-5)
    assert judge_loads == ["ort", "ort"]  # The piece of each.
    assert "'b' (Sqrt)" in caplog.text


def test_a_verdict_holds_only_for_its_model_and_settings():
    support.infer(CHAIN, "ort", X)
    with support.runtime(CHAIN, "ort", rebuild=False) as runtime:
        assert runtime.verification.status == "agreed"
    others = [(CHAIN.replace("Neg", "Exp"), "ort", {}), (CHAIN, "openvino", {}), (CHAIN, "ort", {"threads": 1})]
    for text, backend, settings in others:
        with support.runtime(text, backend, **settings) as runtime:
            assert runtime.verification is None


FLOOR = "g (float[n] x) => (float[n] y) { f = Floor(x) y = Neg(f) }"


@pytest.mark.parametrize(("verify", "later"), [("first", 1), (0, 1), (1, 2)])
def test_a_fault_that_depends_on_the_values_is_found_by_later_checks(install, verify, later):
    with support.runtime(FLOOR, install("FloorsTowardsZero"), verify=verify) as runtime:
        assert runtime.infer({"x": np.float32([1.5])})[0] == -1
        assert runtime.verification.status == "agreed"
        assert runtime.infer({"x": np.float32([-1.5])})[0] == later


def test_a_share_checks_about_that_many_calls(monkeypatch):
    runs = []
    original = ReferenceBackend.infer
    monkeypatch.setattr(ReferenceBackend, "infer", lambda self, inputs: runs.append(1) or original(self, inputs))
    with support.runtime(CHAIN, "ort", verify=0.25) as runtime:
        for _ in range(400):
            runtime.infer(X)
    assert 40 < len(runs) < 160  # Seven standard deviations.


@pytest.mark.filterwarnings("ignore:.*an input with NaN:ultra_infer.AccuracyWarning")
@pytest.mark.parametrize("weak", [[0, 0], [], [np.nan], [np.inf]])
def test_calls_that_show_little_do_not_use_up_the_check(install, judge_loads, weak):
    backend = install("FloorsTowardsZero")
    for _ in range(4):
        support.infer(FLOOR, backend, {"x": np.float32(weak)})
    with support.runtime(FLOOR, backend) as runtime:
        for _ in range(10):
            runtime.infer({"x": np.float32(weak)})
        assert len(judge_loads) <= 5
        assert runtime.infer({"x": np.float32([-1.5])})[0] == 2


def test_no_thread_gets_an_answer_before_the_verdict(planted):
    answers = []
    with support.runtime(CHAIN, planted) as runtime:
        threads = [threading.Thread(target=lambda: answers.append(runtime.infer(X)[0])) for _ in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    np.testing.assert_allclose(answers, [RIGHT] * 6, rtol=1e-5)


def test_a_call_on_buffers_is_checked_too(planted):
    with support.runtime(CHAIN, planted) as runtime:
        output = runtime.allocate(runtime.outputs[0])
        runtime.infer_into(X, {"y": output})
        np.testing.assert_allclose(output.read(), RIGHT, rtol=1e-5)


def test_outputs_that_the_first_call_leaves_out_are_checked_too(planted):
    text = "g (float[3] x) => (float[3] a, float[3] b) { a = Abs(x) b = Sqrt(a) }"
    with support.runtime(text, planted) as runtime:
        runtime.infer_into(X, {"a": np.empty(3, np.float32)})
        np.testing.assert_array_equal(runtime.infer(X)[1], [2, 1, 3])


def test_a_clone_is_as_free_to_change_its_backend_as_its_original(planted):
    single = "g (float[n] x) => (float[n] b) { b = Abs(x) }"
    with support.runtime(single) as runtime, runtime.clone() as clone:
        np.testing.assert_array_equal(clone.infer(X)[0], [4, 1, 9])
    with pytest.raises(ui.UnsupportedError, match="no node"):
        support.infer(single, "plantedandpreferred", X)


def test_a_refusal_withdraws_a_tasks_verdict_and_under_verify_1_stops_only_that_call(install, tmp_path):
    model = support.save("g (float[n] x) => (float[n] y) { y = Floor(x) }", tmp_path / "m.onnx")
    with ui.load(model, backend=install("FloorsTowardsZero"), verify=1) as task:
        task.predict({"x": np.float32([1.5])})
        with pytest.raises(ui.UnsupportedError, match="'y'"):
            task.predict({"x": np.float32([-1.5])})
        assert task.verification is None
        assert task.raw_outputs({"x": np.float32([2.5])})[0] == 2


@pytest.mark.parametrize(
    ("got", "expected", "precision"),
    [
        (np.float64([1]), np.float32([1]), "fp32"),
        (np.int32([993]), np.int32([1007]), "int8"),
        (np.float32([-1e9, 1.3]), np.float32([-1e9, 1]), "fp32"),
        (np.float32([[1]]), np.float32([1]), "fp32"),
        (np.float32([1e38]), np.float32([np.inf]), "fp16"),
    ],
)
def test_these_answers_differ(got, expected, precision):
    assert differing({"y": got}, {"y": expected}, precision) == ["y"]


def test_a_dropout_that_does_not_train_is_not_random(planted):
    text = """g (float[n] x) => (float[n] y) {
        r = Constant<value_float = 0.5>() t = Constant<value = bool {0}>() b = Dropout(x, r, t) y = Neg(b) }"""
    np.testing.assert_array_equal(support.infer(text, planted, X)[0], [4, -1, -9])


def test_a_trial_is_checked_at_load_and_one_that_fails_is_passed_over(planted):
    option = ui.RuntimeOption(support.model(CHAIN).SerializeToString(), backend=planted)
    with ui.Runtime(option, trial={"x": np.zeros((2, 2), np.float32)}) as runtime:
        assert runtime.verification is None
    with ui.Runtime(option, trial=X) as runtime:
        assert runtime.verification.status == "repaired"


def test_the_file_may_be_gone_by_the_first_call(planted, tmp_path):
    path = support.save(CHAIN, tmp_path / "model.onnx")
    with support.runtime(path, planted) as runtime:
        path.unlink()
        np.testing.assert_allclose(runtime.infer(X)[0], RIGHT, rtol=1e-5)


def test_an_input_that_must_fail_is_an_error_and_the_runtime_stays_usable(install):
    text = "g (float[3] x, int64[1] i) => (float[1] y) { a = Abs(x) pick = Gather(a, i) y = Neg(pick) }"
    with support.runtime(text, install("ClampsIndices"), verify=1) as runtime:
        with pytest.raises(ui.InferenceError, match=r"makes the node 'pick' \(Gather\) fail"):
            runtime.infer(X | {"i": np.int64([7])})
        assert runtime.infer(X | {"i": np.int64([2])})[0] == -9


@pytest.mark.parametrize("operator", ["Relu", "Exp"])
def test_nan_that_arises_in_the_model_survives_on_openvino_when_every_call_is_checked(operator):
    text = f"g (float[n] x) => (float[n] y) {{ a = Sqrt(x) y = {operator}(a) }}"
    with support.runtime(text, "openvino", verify=1) as runtime:
        runtime.infer({"x": np.float32([4, 1])})
        assert np.isnan(runtime.infer({"x": np.float32([-4, 1])})[0]).tolist() == [True, False]


def test_an_input_whose_nan_is_dropped_gets_a_warning_and_changes_nothing(install):
    with support.runtime(FLOOR, install("FloorsTowardsZero"), verify=1) as runtime:
        runtime.infer({"x": np.float32([1.5])})
        with pytest.warns(ui.AccuracyWarning, match="an input with NaN"):
            runtime.infer({"x": np.float32([np.nan])})
        assert (runtime.verification.status, len(runtime.placement)) == ("agreed", 1)


def test_an_index_out_of_range_is_an_error_on_openvino_when_every_call_is_checked():
    text = "g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"
    with support.runtime(text, "openvino", verify=1) as runtime:
        runtime.infer(X | {"i": np.int64([1])})
        with pytest.raises(ui.UltraInferError):
            runtime.infer(X | {"i": np.int64([3])})


# Exp(0) is 1 or a hair below it, which decides each of these.
BORDERLINE = {
    "floor": "(float[n] y) { e = Exp(x) y = Floor(e) }",
    "threshold": "(int64[1, ?] y) { e = Exp(x) c = Cos(x) b = GreaterOrEqual(e, c) y = NonZero(b) }",
    "tie": "(int64 y) { e = Exp(x) c = Cos(x) both = Concat<axis = 0>(e, c) y = ArgMax<keepdims = 0>(both) }",
    "cancellation": """(float[n] y) {
        e = Exp(x) c = Cos(x) d = Sub(e, c) k = Constant<value_float = 1e6>() y = Mul(d, k) }""",
}


@pytest.mark.parametrize("case", BORDERLINE)
def test_rounding_at_a_threshold_or_a_tie_is_no_disagreement(install, case):
    text, inputs = f"g (float[n] x) => {BORDERLINE[case]}", {"x": np.float32([0, -1e-9])}
    with support.runtime(text, install("RoundsDifferently")) as runtime:
        assert not np.array_equal(runtime.infer(inputs)[0], support.infer(text, "ort", inputs, verify="off")[0])
        assert runtime.verification.status == "agreed"
        assert "rounding" in runtime.verification.detail


def test_a_tie_does_not_hide_a_fault_behind_it(planted):
    text = """g (float[n] x, float[m] z) => (float y) {
        e = Exp(x) c = Cos(x) both = Concat<axis = 0>(e, c) i = ArgMax<keepdims = 0>(both) p = Gather(z, i) b = Sqrt(p)
        y = Neg(b) }"""
    inputs = {"x": np.float32([0]), "z": np.float32([4, 100])}
    with support.runtime(text, "plantedandroundsdifferently") as runtime:
        assert runtime.infer(inputs)[0] in (-2, -10)
        assert "'b' (Sqrt)" in runtime.verification.detail


RANDOM = (
    "g (float[n] x) => (float[n] y) { r = RandomUniformLike<low = 1.0, high = 4.0>(x) b = Mul(x, x) y = Add(r, b) }"
)


def test_random_draws_are_no_disagreement(engine):
    with support.runtime(RANDOM, engine) as runtime:
        runtime.infer(X)
        assert runtime.verification.status == "agreed"


def test_random_draws_do_not_hide_a_fault(planted):
    (answer,) = support.infer(RANDOM, planted, {"x": np.float32([100])})
    assert 10_001 <= answer[0] <= 10_004


def test_the_tolerance_follows_the_precision():
    text = "g (float[n] x) => (float[n] y) { a = Mul(x, x) b = Mul(a, a) c = Mul(b, b) y = Mul(c, c) }"
    with support.runtime(text, "reference", precision="fp16") as runtime:
        inputs = {"x": np.float32([1.0004, 1.2003])}
        assert not np.allclose(runtime.infer(inputs)[0], inputs["x"] ** 16, rtol=1e-3)
        assert runtime.verification.status == "agreed"


def test_a_file_that_only_one_engine_reads_is_skipped(tmp_path):
    from ultra_infer_openvino import engine

    openvino = engine.module()
    openvino.save_model(openvino.Core().read_model(support.save(CHAIN, tmp_path / "m.onnx")), tmp_path / "m.xml")
    with support.runtime(tmp_path / "m.xml", verify=1) as runtime:
        runtime.infer(X)
        assert runtime.verification.status == "skipped"


def test_a_model_that_no_other_backend_runs_is_skipped(monkeypatch):
    for backend in (OrtBackend, OpenVinoBackend):
        monkeypatch.setattr(backend, "defects", [ui.Defect("*", "it runs nothing")])
    with support.runtime(CHAIN, "reference") as runtime:
        runtime.infer(X)
        assert runtime.verification.status == "skipped"
    with support.runtime(CHAIN, "reference") as runtime:
        assert runtime.verification.status == "skipped"  # The search for a judge is not repeated.


def with_weights(text):
    model = support.model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1000, np.float32), "unused"))
    return model


@pytest.fixture
def memory_for_one_model(monkeypatch):
    """Makes the memory seem too small for two copies of a model, and yields the most that were ever open at once."""
    open_models, most = set(), [0]
    for backend in (OrtBackend, ReferenceBackend, OpenVinoBackend):

        def init(self, option, original=backend.init):
            if any(tensor.name == "unused" for tensor in option.graph().tensors()):
                open_models.add(self)
                most[0] = max(most[0], len(open_models))
            original(self, option)

        def close(self, original=backend.close):
            open_models.discard(self)
            original(self)

        monkeypatch.setattr(backend, "init", init)
        monkeypatch.setattr(backend, "close", close)
    monkeypatch.setattr(plugins.Plain, "close", lambda self: self.inner.close())
    monkeypatch.setattr(machine, "available_memory", lambda: 0 if open_models else 6000)
    return most


@pytest.mark.parametrize(("backend", "status"), [("openvino", "agreed"), ("planted", "repaired")])
def test_a_model_too_large_to_hold_twice_is_checked_one_load_after_the_other(
    planted, memory_for_one_model, backend, status
):
    with support.runtime(with_weights(CHAIN), backend) as runtime:
        for _ in range(2):
            np.testing.assert_allclose(runtime.infer(X)[0], RIGHT, rtol=1e-5)
        assert runtime.verification.status == status
    assert memory_for_one_model == [1]


def test_a_model_that_the_memory_cannot_hold_for_a_judge_is_skipped(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 10)
    with support.runtime(with_weights(CHAIN), "ort") as runtime:
        np.testing.assert_allclose(runtime.infer(X)[0], RIGHT, rtol=1e-5)
        assert "memory" in runtime.verification.detail
        assert runtime.verification.status == "skipped"
        runtime.infer(X)
    with support.runtime(with_weights(CHAIN), "ort") as runtime:
        assert runtime.verification is None  # There may be more memory now.


# Each position's output is the sum of the square roots of all tokens so far.
SUMS = """g (float[B, T] x, float[B, P] past) => (float[B, 1] y, float[B, ?] present) {
    present = Concat<axis = 1>(past, x) b = Sqrt(present) one = Constant<value_ints = [1]>() y = ReduceSum(b, one) }"""
SPEC = ui.StateSpec((ui.StateTensor("past", "present", 1),), tokens="x")


def step(state, *rows, slots=None):
    return state.step({"x": np.float32(rows)}, slots or range(len(rows)), ["y"])[0].ravel().tolist()


@pytest.mark.parametrize(
    ("backend", "words"), [("planted", "'b' (Sqrt)"), ("forgetsthepast", "own state"), ("ort", "same answer")]
)
def test_a_states_steps_are_checked_and_its_sequences_survive_a_repair(install, monkeypatch, backend, words):
    monkeypatch.setenv("PLANTED", "b")
    install("Planted", "ForgetsThePast")
    with support.runtime(SUMS, backend) as runtime, runtime.new_state(SPEC, 2) as state:
        other = runtime.new_state(SPEC)
        other.step({"x": np.float32([[25, 36]])}, [0], [])
        other.truncate(0, 1)
        assert step(state, [1, 4], [9, 16]) == [3, 7]
        assert step(state, [4], [4]) == [5, 9]
        assert words in runtime.verification.detail
        assert step(other, [1]) == [6]
        state.truncate(1, 1)
        assert step(state, [1], slots=[1]) == [4]
        assert (state.length(0), state.length(1), other.length(0)) == (3, 2, 2)
    with support.runtime(SUMS, backend) as runtime, runtime.new_state(SPEC) as state:
        assert [step(state, [4]), step(state, [9])] == [[2], [5]]


def test_a_verdict_on_plain_calls_does_not_vouch_for_the_state(install):
    with support.runtime(SUMS, install("ForgetsThePast")) as runtime, runtime.new_state(SPEC) as state:
        runtime.infer({"x": np.float32([[4]]), "past": np.float32([[1]])})
        assert runtime.verification.status == "agreed"
        assert [step(state, [4]), step(state, [9])] == [[2], [5]]


def test_prompts_alone_do_not_vouch_for_the_state(install):
    with support.runtime(SUMS, install("ForgetsThePast")) as runtime, runtime.new_state(SPEC, 5) as state:
        for slot in range(5):
            step(state, [4], slots=[slot])
        assert step(state, [9], slots=[4]) == [5]


def test_later_steps_are_checked_across_truncations(install):
    text = SUMS.replace("Sqrt", "Floor")
    with support.runtime(text, install("FloorsTowardsZero"), verify=1) as runtime, runtime.new_state(SPEC) as state:
        assert [step(state, [1.5, 2.5]), step(state, [3.5]), step(state, [4.5])] == [[3], [6], [10]]
        state.truncate(0, 1)
        assert runtime.verification.status == "agreed"
        assert [step(state, [-0.5]), step(state, [2.0])] == [[0], [2]]
        assert runtime.verification.status == "repaired"


def test_a_state_too_large_to_hold_twice_is_built_again_after_each_check(memory_for_one_model):
    with support.runtime(with_weights(SUMS), "ort") as runtime, runtime.new_state(SPEC) as state:
        assert [step(state, [1, 4]), step(state, [9]), step(state, [16])] == [[3], [6], [10]]
        assert runtime.verification.status == "agreed"
    assert memory_for_one_model == [1]


@pytest.mark.parametrize("precision", ["fp32", "int8", "int4"])
def test_a_decoder_is_verified_at_load_through_its_state(tiny, engine, precision):
    with ui.load(tiny, backend=engine, precision=precision) as model:
        assert model.backend_name == engine
        assert model.verification.status == "agreed"


@pytest.mark.parametrize(
    ("given", "standard"), [("First", "first"), (" OFF", "off"), (False, "off"), ("0.5", 0.5), (1, 1.0)]
)
def test_verify_has_several_spellings(given, standard):
    assert ui.RuntimeOption(verify=given).snapshot().verify == standard


@pytest.mark.parametrize("given", ["always", 1.5, -0.1, float("nan"), None, [1]])
def test_a_wrong_value_of_verify_is_refused(given):
    with pytest.raises(ui.ConfigError, match="verify must be"):
        ui.RuntimeOption(verify=given).snapshot()


def test_the_commands_show_the_verdict_and_prepare_stores_it(planted, tmp_path):
    support.save(CHAIN.replace("[n]", "[3]"), tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **X)
    (tmp_path / "d.yaml").write_text("model: m.onnx\nbackend: planted\n")
    (tmp_path / "off.yaml").write_text("model: m.onnx\nbackend: planted\nverify: off\n")

    def cli(*arguments):
        done = support.cli(*arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done

    shown = cli("inspect", "d.yaml", "--backend", "planted").stdout
    assert "piece 2: ort on cpu: b" in shown
    assert "verification: repaired: " in shown
    with ui.load(tmp_path / "d.yaml") as task:
        assert task.verification is None  # A made-up input does not vouch for real ones.

    assert json.loads(cli("prepare", "d.yaml", "--json").stdout)["verification"]["status"] == "repaired"
    with ui.load(tmp_path / "d.yaml", rebuild=False) as task:
        assert task.verification.status == "repaired"
    assert cli("run", "off.yaml", "x.npz", "--verify", "1").stderr.endswith("; verification: repaired\n")
    with ui.load(tmp_path / "off.yaml") as task:
        assert not np.allclose(task.raw_outputs(X)[0], RIGHT, rtol=1e-4)
