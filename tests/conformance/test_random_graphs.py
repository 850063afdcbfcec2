import json
import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from ultra_infer.conformance import run_random
from ultra_infer.conformance.random_graphs import generator
from ultra_infer.conformance.random_graphs.case import GraphCase
from ultra_infer.conformance.random_graphs.draft import Draft
from ultra_infer.conformance.random_graphs.engines import Engines, GraphRun, find_judges, run_here
from ultra_infer.conformance.random_graphs.recipes import OPERATORS, PATTERNS
from ultra_infer.conformance.random_graphs.shrinking import shrink
from ultra_infer.conformance.random_graphs.voting import judge_case

f32 = np.float32


def case_of(text, **feed):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {text}')
    return GraphCase(model.SerializeToString(), [feed])


def saved_tensor(path):
    return onnx.numpy_helper.to_array(onnx.load_tensor(path))


class InProcess(Engines):
    """Runs the backends in this process. Those in `scripted` give a set answer to `case`, or None to refuse it."""

    def __init__(self, case=None, **scripted):
        super().__init__(find_judges())
        self.case, self.scripted = case, scripted

    def run(self, case, option):
        if case is not self.case or option.backend not in self.scripted:
            return run_here(case, option)
        answer = self.scripted[option.backend]
        return GraphRun("refused" if answer is None else "answered", option.backend, [[answer]])


def outcome_of(case, answer, precision=None, **judges):
    option = ui.RuntimeOption(backend="tested", precision=precision)
    return judge_case(case, option, InProcess(case, tested=answer, **judges)).outcome


def test_no_graph_of_a_quick_run_is_silently_wrong_or_crashes():
    """The backends share one set of child processes, which take longer to start than many graphs take to run."""
    least_right = {"ort": 85, "openvino": 65, "reference": 90}
    right, failures = Counter(), []
    with Engines(find_judges()) as engines:
        for number in range(100):
            case = generator.make_case(1, number)
            for backend in least_right:
                option = ui.RuntimeOption(backend=backend, threads=1, verify="off", program_cache=False).snapshot()
                ruling = judge_case(case, option, engines)
                right[backend] += ruling.outcome == "right"
                if ruling.outcome in ("wrong", "crashed"):
                    failures.append(f"--backend {backend} --random 100 --seed 1 --only {number}: {ruling.detail}")
    assert failures == []
    assert right >= Counter(least_right)


def test_a_graph_is_the_same_when_it_is_made_alone_in_another_process():
    case = [generator.make_case(5, number) for number in range(8)][-1]
    script = (
        "from ultra_infer.conformance.random_graphs.generator import make_case\n"
        "case = make_case(5, 7)\n"
        "print(case.model.hex(), [x.tobytes().hex() for feed in case.feeds for x in feed.values()])"
    )
    inputs = [x.tobytes().hex() for feed in case.feeds for x in feed.values()]
    assert support.python("-c", script).stdout.strip() == f"{case.model.hex()} {inputs}"
    assert generator.make_case(6, 7).model != case.model


def test_the_graphs_vary_in_operators_opsets_shapes_and_values():
    cases = [generator.make_case(0, number) for number in range(400)]
    inputs = [x for case in cases for x in case.feeds[0].values()]
    assert len({operator for case in cases for operator in case.operators()}) > 120
    assert {case.parse().opset_import[0].version for case in cases} >= set(range(11, 24))
    assert any(x.shape != case.feeds[1][name].shape for case in cases for name, x in case.feeds[0].items())
    assert any(x.size == 0 for x in inputs)
    assert any(x.dtype == "float32" and np.isinf(x).any() for x in inputs)
    assert {x.dtype.name for x in inputs} >= {"float16", "float32", "float64", "int8", "int32", "int64", "bool"}


def test_every_recipe_makes_valid_graphs():
    for recipe in (*OPERATORS, *PATTERNS):
        made = 0
        for attempt in range(300):
            draft = Draft(str(attempt))
            with draft.attempt():
                recipe(draft)
                onnx.checker.check_model(draft.finish().model, full_check=True)
                made += 1
            if made == 3:
                break
        assert made == 3, recipe.__name__


def test_a_wrong_fusion_is_shrunk_to_its_two_nodes(install):
    case = case_of(
        """(float[N] x) => (float[?] y, float[?] z)
        { a = Abs(x) b = Add(a, x) n = Neg(b) s = Sigmoid(n) y = Mul(s, x) z = Exp(a) }""",
        x=f32([1, -2]),
    )
    option = ui.RuntimeOption(backend=install("FusesWrongly"), verify="off")
    engines = InProcess()
    small, ruling = shrink(case, judge_case(case, option, engines), option, engines)
    assert (ruling.outcome, small.operators()) == ("wrong", ["Neg", "Sigmoid"])
    np.testing.assert_array_equal(small.feeds[0]["b"], [2, 0])
    np.testing.assert_allclose(ruling.expected[0][0], [1 / (1 + np.exp(2)), 0.5], rtol=1e-5)


def test_the_command_finds_a_planted_fault_and_saves_its_one_node(install, tmp_path):
    flags = ["--backend", install("LeaksThroughRelu"), "--random", 60, "--seed", 2, "--only", "Relu", "--json"]
    done = support.cli("conformance", *flags, "--failures", tmp_path / "found", "--junit", tmp_path / "junit.xml")
    wrong = [case for case in json.loads(done.stdout)["random"]["cases"] if case["outcome"] == "wrong"]
    assert done.returncode == 1
    assert len(ElementTree.parse(tmp_path / "junit.xml").findall(".//failure")) == len(wrong) > 0
    for case in wrong:
        model = Path(re.search("Saved as (.*)", case["detail"])[1])
        assert model == tmp_path / "found" / case["case"] / "model.onnx"
        assert [node.op_type for node in onnx.load(model).graph.node] == ["Relu"]
        x, y = (saved_tensor(model.parent / "test_data_set_0" / name) for name in ("input_0.pb", "output_0.pb"))
        np.testing.assert_array_equal(y, np.maximum(x, 0))


def test_writing_to_the_callers_input_is_a_crash(monkeypatch):
    def infer_in_place(runtime, feed):
        return [np.negative(feed["x"], out=feed["x"])]

    monkeypatch.setattr(ui.Runtime, "infer", infer_in_place)
    case = case_of("(float[2] x) => (float[2] y) { y = Neg(x) }", x=f32([1, 2]))
    run = run_here(case, ui.RuntimeOption(backend="reference", verify="off"))
    assert (run.status, run.detail) == ("crashed", "it wrote to the caller's array for the input 'x'")


def test_a_crash_is_shrunk_and_the_other_graphs_still_run(install, tmp_path):
    seed = next(seed for seed in range(5000) if generator.make_case(seed, 0).operators()[1:] == ["Tile"])
    crash, *others = run_random(ui.RuntimeOption(backend=install("CrashesOnTile")), 5, seed, folder=tmp_path)
    assert crash.outcome == "crashed" and crash.detail.startswith("Tile: the process died")
    assert (tmp_path / crash.case / "test_data_set_0" / "output_0.pb").is_file()
    assert "right" in [result.outcome for result in others]


@pytest.mark.parametrize(
    ("judges", "outcome"),
    [
        ({"ort": 1, "reference": 1, "openvino": 2}, "right"),
        ({"ort": 1, "reference": None, "openvino": None}, "right"),
        ({"ort": 2, "reference": 2, "openvino": None}, "wrong"),
        ({"ort": 1, "reference": 2, "openvino": 2}, "undecided"),
        ({"ort": 2, "reference": 3, "openvino": None}, "undecided"),
        ({"ort": None, "reference": None, "openvino": None}, "undecided"),
    ],
)
def test_the_majority_decides(judges, outcome):
    case = case_of("(float[1] x) => (float[1] y) { y = Abs(x) }", x=f32([1]))
    answers = {name: None if value is None else f32([value]) for name, value in judges.items()}
    assert outcome_of(case, f32([1]), **answers) == outcome


@pytest.mark.parametrize(
    ("nodes", "x", "answer", "outcome"),
    [
        ("e = Exp(x) y = Floor(e)", np.log([3, 3.5]), [2, 3], "right"),
        ("e = Exp(x) y = Floor(e)", np.log([3, 3.5]), [3, 3], "right"),
        ("e = Exp(x) y = Floor(e)", np.log([3, 3.5]), [3, 4], "wrong"),
        ("k = Constant<value_float=7.0>() q = Div(x, k) y = Ceil(q)", [21, 42], [4, 6], "wrong"),
        ("k = Constant<value_float=1e9>() s = Add(x, k) y = Sub(s, k)", [1, 2], [1, 2], "right"),
        ("k = Constant<value_float=7.0>() y = Mod<fmod=1>(x, k)", [1e9, 1], [0, 1], "wrong"),
        ("e = Exp(x) y = Hardmax(e)", [1, 1.0000001], [1, 0], "right"),
        ("e = Abs(x) y = Hardmax(e)", [1, -1], [0, 1], "wrong"),
        ("s = Sigmoid(x) y = Log(s)", [-42, 0], [-np.inf, np.log(0.5)], "right"),
        ("s = ReduceSum(x) a = Abs(s) l = Log(a) y = Add(l, x)", [-0.9999999, 1], [-np.inf, -np.inf], "right"),
        ("y = Reciprocal(x)", [1e-9, 1], [np.inf, 1], "wrong"),
        ("y = Neg(x)", [np.nan, 1], [0, -1], "wrong"),
        ("e = Exp(x) y = Div(e, e)", [-200, 1], [1, 1], "undecided"),
        ("e = Exp(x) y = Div(e, e)", [-20, 1], [2, 1], "wrong"),
        ("y = Relu(x)", [np.nan, 1], [5, 1], "undecided"),
        ("i = Cast<to=6>(x) y = Cast<to=1>(i)", [1e20, 1], [5, 1], "undecided"),
    ],
)
def test_only_rounding_and_what_onnx_leaves_open_are_excused(nodes, x, answer, outcome):
    case = case_of(f"(float[2] x) => (float[2] y) {{ {nodes} }}", x=f32(x))
    assert outcome_of(case, f32(answer), openvino=None) == outcome


@pytest.mark.parametrize(
    ("x", "answer", "outcome"), [(2.9999, 3, "right"), (2.5, 3, "wrong"), (1e6, np.inf, "undecided")]
)
def test_at_fp16_the_inputs_are_rounded_too(x, answer, outcome):
    case = case_of("(float[1] x) => (float[1] y) { y = Floor(x) }", x=f32([x]))
    assert outcome_of(case, f32([answer]), "fp16", openvino=None) == outcome


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": 0}, "must be from 1 to"),
        ({"count": 2.5}, "must be from 1 to"),
        ({"count": 5, "seed": -1}, "seed must be a whole number"),
        ({"count": 5, "seed": "a"}, "seed must be a whole number"),
        ({"count": 5, "pattern": "5"}, "numbered from 0 to 4"),
        ({"count": 40, "pattern": "Transpoes"}, "Did you mean 'Transpose'"),
        ({"count": 5, "folder": Path(__file__)}, "cannot make the folder"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ui.ConfigError, match=message):
        run_random(ui.RuntimeOption(backend="ort"), **arguments)


def test_a_seed_without_random_graphs_is_a_mistake():
    done = support.cli("conformance", "--backend", "ort", "--seed", 3)
    assert done.returncode == 2 and "--random" in done.stderr
