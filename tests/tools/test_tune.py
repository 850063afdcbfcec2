import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

import support
import ultra_infer as ui
from support.servers import deployment
from ultra_infer.contract.registry import backend_class
from ultra_infer.deploy.description import describe
from ultra_infer.deploy.resolving import resolve
from ultra_infer.graph import GraphBuilder
from ultra_infer.tasks import Item
from ultra_infer.tasks.classify import Classification
from ultra_infer.tasks.detect.task import Detections
from ultra_infer.tasks.generate.tuning import ScoredAnswer
from ultra_infer.tasks.registry import find_task
from ultra_infer.tools.tune.calibration import quantise
from ultra_infer.tools.tune.candidates import Configuration, GraphConfig
from ultra_infer.tools.tune.comparison import Comparison
from ultra_infer.tools.tune.confidence import confidence_in
from ultra_infer.tools.tune.process import Profile
from ultra_infer.tools.tune.rendering import relative_to, render
from ultra_infer.tools.tune.search import Search
from ultra_infer.tools.tune.space import FixedSettings, SearchSpace
from ultra_infer.tools.tune.tuning import tune

STEPS = [{"resize": {"size": [16, 16]}}, {"normalize": {}}]


@pytest.fixture
def colours(tmp_path):
    """A deployment of three convolutions that names a picture's strongest colour, and twelve photos."""
    g = GraphBuilder()
    x = g.input("x", np.float32, ["n", 3, 16, 16])
    for layer in range(3):
        x = g.op("Relu", g.op("Conv", x, g.weight(f"w{layer}", 3 * np.eye(3, dtype=np.float32)[..., None, None])))
    g.output(g.op("Flatten", g.op("GlobalAveragePool", x)), "y", np.float32, ["n", 3])
    (home := tmp_path / "project").mkdir()
    support.save(g.model(), home / "colours.onnx")
    (home / "names.txt").write_text("red\ngreen\nblue\n")
    (photos := tmp_path / "photos").mkdir()
    for index in range(12):
        pixels = np.roll(np.asarray(support.photo("coffee").resize((60 + index, 40))), index, 2)
        Image.fromarray(pixels).save(photos / f"{index:02}.png")
    settings = {"task": "classify", "model": "colours.onnx", "labels": "names.txt", "preprocess": STEPS}
    return deployment(home, "colours", **settings), photos


def test_a_calibrated_deployment_gives_the_same_labels_on_both_engines_wherever_it_is_moved(colours, tmp_path):
    file, photos = colours
    output = file.parent / "tuned" / "fast.yaml"
    done = support.cli("tune", file, photos, "--output", output, "--precision", "int8", "--seconds", 0, "--json")
    found = json.loads(done.stdout)
    assert (found["calibrated_on"], found["chosen"]["error"]) == (3, 0)
    assert "too few inputs to judge" in done.stderr and "Raise --seconds" in done.stderr
    (graph,) = output.parent.glob("*.onnx")
    assert {"QuantizeLinear", "DequantizeLinear"} <= {node.op_type for node in onnx.load(graph).graph.node}
    assert not list(output.parent.glob(".*"))
    moved = shutil.move(file.parent, tmp_path / "elsewhere") / "tuned" / "fast.yaml"
    for engine in support.ENGINES:
        with ui.load(moved, backend=engine) as task:
            assert task.precision == "int8"
            assert [one.labels[0] for one in task.batch_predict(sorted(photos.iterdir()))] == [
                "red",
                "green",
                "blue",
            ] * 4


def test_the_fastest_candidate_within_the_gate_wins(tmp_path, monkeypatch):
    """The clock is scripted: OpenVINO takes half the time, and bf16 half again, but bf16 cannot hold these inputs."""
    speeds, real = {}, Comparison.start_process

    def opened(self, choice):
        engine = choice.graphs["model"]
        speeds[trial := real(self, choice)] = (
            1 / (1 + (engine.backend == "openvino")) / (1 + (engine.precision == "bf16"))
        )
        return trial

    monkeypatch.setattr(Comparison, "start_process", opened)
    monkeypatch.setattr(Comparison, "_time", lambda self, trial, count: speeds[trial])
    text = "g (float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1.001, 2, 3, 4.003}> { y = MatMul(x, w) }"
    items = [Item({"x": np.float32([[1.001, 0.3333]])}, "one")]
    source, output = support.save(text, tmp_path / "m.onnx"), tmp_path / "tuned.yaml"
    found = tune(str(source), {"threads": 1}, lambda task: items, output, False, 600, 1e-6)
    verdicts = {row.candidate: row.verdict for row in found.candidates}
    assert verdicts.pop("openvino bf16 1 thread", "its error is above 1e-06") == "its error is above 1e-06"
    assert verdicts == {
        "ort fp32 1 thread": "the reference",
        "openvino fp32 1 thread": "chosen",
        "int8": "calibrating needs at least 8 inputs",
    }
    assert found.chosen.speedup == 2
    written = {"version": 1, "model": "m.onnx", "backend": "openvino", "precision": "fp32", "threads": 1}
    assert yaml.safe_load(output.read_text()) == written


def test_a_language_model_is_judged_by_kl_and_a_failed_gate_leaves_the_old_file(tiny, tmp_path):
    (output := tmp_path / "tuned.yaml").write_text("model: old")
    (rows := tmp_path / "prompts.csv").write_text("\ufeffPrompt\r\nHello there\r\n\r\n")
    done = support.cli("tune", tiny, rows, "--output", output, "--precision", "int4", "--backend", "ort")
    assert done.returncode == 1 and "KL divergence" in done.stdout and "its error is above 0.01" in done.stdout
    assert output.read_text() == "model: old"


def test_mistakes_are_named_before_anything_is_written(colours):
    file, photos = colours
    before = file.read_text()
    (broken := photos / "broken.jpg").write_text("no picture")
    for arguments, message in (
        ([photos, "--output", file], "would overwrite"),
        ([photos, "--output", file.with_suffix(".json")], "is a deployment file"),
        (["--output", file.with_stem("new")], "needs inputs"),
        ([broken, "--output", file.with_stem("new")], "broken.jpg is not an image"),
    ):
        done = support.cli("tune", file, *arguments)
        assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
    assert file.read_text() == before and len(list(file.parent.iterdir())) == 3


def test_a_model_folders_parts_keep_their_order_and_labels(colours, tmp_path):
    file, photos = colours
    assert support.cli("export", file, "--parts", 2, "--output", tmp_path / "cut").returncode == 0
    shutil.copytree(tmp_path / "cut", tmp_path / "copy")
    first = GraphConfig("openvino", calibrated=tmp_path / "copy" / "model.0.onnx")
    values = render(
        resolve(describe(tmp_path / "cut", {})),
        Configuration({"model.0": first, "model.1": GraphConfig("ort")}),
        relative_to(tmp_path),
    )
    with ui.load(deployment(tmp_path, "tuned", **values)) as task:
        assert (task.backend_name, task.predict(photos / "01.png").labels[0]) == ("openvino+ort", "green")


def boxes(*rows):
    return Detections([row[:4] for row in rows], [1.0] * len(rows), [row[4] for row in rows], [])


def label(index, *scores):
    return Classification([index, 9][: len(scores)], list(scores), [])


def metric(task):
    return find_task(task, Path()).cls.tuning.metric


@pytest.mark.parametrize(
    ("task", "got", "expected", "tally"),
    [
        ("classify", label(1, 0.9, 0.1), label(2, 0.6, 0.4), (1, 1)),
        ("classify", label(1, 0.9, 0.1), label(2, 0.4, 0.3), (0, 0)),
        ("classify", label(0, 0.45), label(0, 0.55), (1, 1)),
        ("detect", boxes([0, 0, 10, 5, 1]), boxes([0, 0, 10, 10, 1]), (0.5, 1)),
        ("detect", boxes([0, 0, 10, 10, 2]), boxes([0, 0, 10, 10, 1]), (2, 2)),
        ("detect", boxes(), boxes([0, 0, 10, 10, 1]), (1, 1)),
        ("detect", boxes([0, 0, 9, 9, 1]), boxes([0, 0, 9, 9, 1], [0, 0, 9, 9, 1]), (1, 2)),
        ("ocr", "sitting", "kitten", (3, 6)),
        ("segment", np.array([1, 2, 3, 4]), np.array([1, 2, 3, 0]), (0.25, 1)),
        ("embed", np.array([3.0, 4]), np.array([1.0, 0]), (0.4, 1)),
        ("diffuse", np.array([0, 255]), np.array([51, 255]), (0.1, 1)),
        (
            "generate",
            ScoredAnswer([7], np.log([[0.25, 0.75]])),
            ScoredAnswer([7], np.log([[0.5, 0.5]])),
            (np.log(4 / 3) / 2, 1),
        ),
    ],
)
def test_each_gate_counts_in_its_tasks_terms(task, got, expected, tally):
    assert metric(task).compare(got, expected) == pytest.approx(tally)


@pytest.mark.parametrize(("changed", "count", "error"), [(0, 10, 0), (1, 80, 0.025), (4, 200, 0.03), (16, 1000, 0.02)])
def test_changed_labels_count_with_their_standard_error(changed, count, error):
    assert metric("classify").error([(1, 1)] * changed + [(0, 1)] * (count - changed)) == pytest.approx(error)


@pytest.mark.parametrize(("changed", "poisson_bound"), [(0, 2.996), (1, 4.744), (5, 10.513)])
def test_the_bound_on_rare_errors_is_that_of_the_poisson_tables(changed, poisson_bound):
    metric = find_task("classify", Path()).cls.tuning.metric
    confidence = confidence_in(metric, [(1.0, 1)] * changed + [(0.0, 1)] * (200 - changed) + [(0.0, 0)] * 50)
    assert confidence.error_bound == pytest.approx(poisson_bound / 200, rel=0.01)
    assert ("200 pictures that score above 0.5 are too few" in confidence.statement) == (changed > 0)


def test_the_bound_on_a_mean_counts_inputs_and_not_their_units():
    metric = find_task("detect", Path()).cls.tuning.metric
    errors = np.random.default_rng(0).uniform(0, 0.04, 30)
    expected = errors.mean() + 1.645 * errors.std(ddof=1) / np.sqrt(30)
    assert confidence_in(metric, [(100 * error, 100) for error in errors]).error_bound == pytest.approx(expected)
    assert confidence_in(metric, [(0.5, 100)]).error_bound is None


def test_a_gate_on_the_worst_input_says_how_many_inputs_may_be_worse():
    metric = find_task("tensor", Path()).cls.tuning.metric
    assert "at most 5% of inputs like these" in confidence_in(metric, [(0.001, 1)] * 59).statement


def test_no_copy_of_a_calibrating_input_judges(colours, tmp_path):
    file, photos = colours
    for index in range(20):
        shutil.copyfile(photos / "00.png", photos / f"copy-{index}.png")
    flags = ["--precision", "int8", "--backend", "ort", "--seconds", 60, "--json"]
    found = json.loads(support.cli("tune", file, photos, "--output", tmp_path / "tuned.yaml", *flags).stdout)
    assert found["calibrated_on"] == 8
    assert 3 <= found["judged_on"] <= 11
    assert found["confidence"]["error_bound"] > 0.02


class ScriptedComparison(Comparison):
    """Each candidate takes ten seconds of a scripted clock, and loses."""

    def __init__(self, deployment, shares, seconds, clock):
        super().__init__(deployment, deployment.task.cls.tuning.metric, False, Path(), seconds)
        self.clock = clock
        self.profile = Profile(shares, {}, 1, False)
        self.best = Configuration({role: GraphConfig("ort", "fp32", 1) for role in shares})
        self._tried = [self.best]
        self.winner = 0
        self.units = 100

    def start_process(self, candidate):
        self.clock[0] += 10
        raise ui.UnsupportedError("scripted")


def test_each_graph_gets_its_share_of_the_time_before_the_slowest_gets_the_rest(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("ultra_infer.tools.tune.comparison.time", SimpleNamespace(monotonic=lambda: clock[0]))
    for name, tensors in (("first", "xy"), ("second", "yz"), ("third", "zw")):
        text = "g (float[1] {0}) => (float[1] {1}) {{ {1} = Relu({0}) }}".format(*tensors)
        support.save(text, tmp_path / f"{name}.onnx")
    shares = {"first": 0.39, "second": 0.6, "third": 0.01}
    file = tmp_path / "chain.yaml"
    file.write_text(json.dumps({"graphs": {role: {"model": f"{role}.onnx"} for role in shares}}))
    chain = resolve(describe(file, {}))
    space = SearchSpace(chain, FixedSettings(threads=1))
    backends = [
        replace(backend, support=replace(backend.support, precisions=("fp32", "fp16", "bf16")))
        for backend in space.backends("first")
    ]
    monkeypatch.setattr(space, "backends", lambda role: backends)
    comparison = ScriptedComparison(chain, shares, 45, clock)
    Search(space, comparison, [], tmp_path).run([], throughput=False)

    changed = [
        next(role for role in shares if f"{role}: ort fp32" not in row.candidate)
        for row in comparison.verdicts
        if row.verdict == "scripted"
    ]
    assert changed == ["second", "second", "second", "first", "second"]


@pytest.mark.parametrize("groups", [1, 4])
def test_calibrating_leaves_no_shift_in_a_convolutions_channels(groups, tmp_path):
    random = np.random.default_rng(0)
    g = GraphBuilder()
    filters = random.standard_normal((16, 64 // groups, 3, 3), np.float32)
    filters[:, 0, 0, 0] = 40  # This makes the steps coarse.
    x = g.input("x", np.float32, [1, 64, 12, 12])
    y = g.op("Conv", x, g.weight("filters", filters), g.weight("bias", np.zeros(16, np.float32)), group=groups)
    g.output(y, "y", np.float32, [1, 16, 10, 10])
    source = support.save(g.model(), tmp_path / "float.onnx")
    samples = [{"x": random.uniform(0, 1, (1, 64, 12, 12)).astype(np.float32)} for _ in range(16)]
    assert backend_class("ort").quantise(ui.Graph.load(source), samples, set(), tmp_path / "int8.onnx")

    with support.runtime(source, "ort") as exact, support.runtime(tmp_path / "int8.onnx", "ort") as rounded:
        errors = np.concatenate([rounded.infer(sample)[0] - exact.infer(sample)[0] for sample in samples])
    shifts = errors.mean(axis=(0, 2, 3))
    assert np.abs(shifts).mean() < 0.2 * (errors - shifts[:, None, None]).std()


@pytest.mark.parametrize(("products", "quantised_products"), [(16, 0), (3, 2)])
def test_a_transformer_on_a_convolutional_backbone_stays_in_floats(products, quantised_products, tmp_path):
    g = GraphBuilder()
    x = g.input("x", np.float32, [1, 4, 4, 4])
    for _ in range(16):
        x = g.op("Conv", x, g.weight("filters", np.eye(4, dtype=np.float32)[..., None, None]))
    for _ in range(products):
        x = g.op("MatMul", x, g.weight("matrix", np.eye(4, dtype=np.float32)))
    g.output(x, "y", np.float32, [1, 4, 4, 4])
    graph = ui.Graph.load(support.save(g.model(), tmp_path / "float.onnx"))
    quantise(graph, [{"x": np.ones((1, 4, 4, 4), np.float32)}], 0, tmp_path / "int8.onnx")

    stored = {tensor.name for tensor in onnx.load(tmp_path / "int8.onnx").graph.initializer if len(tensor.dims) > 1}
    quantised = [name for name in stored if name.endswith("_quantized")]
    assert sum(name.startswith("filters") for name in quantised) >= 15
    assert sum(name.startswith("matrix") for name in quantised) == quantised_products
