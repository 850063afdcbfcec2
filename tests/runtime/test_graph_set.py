import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

import support
import ultra_infer as ui
from ultra_infer.base import machine
from ultra_infer.runtime import graph_set

GRAPHS = {
    "a": "g (float[n] x) => (float[n] p, float[n] skip) { p = Add(x, x)  skip = Neg(x) }",
    "b": "g (float[n] p, float[1] bias) => (float[n] q) { q = Add(p, bias) }",
    "c": "g (float[n] q, float[n] skip) => (float[n] y) { y = Mul(q, skip) }",
}
X = {"x": np.float32([1, 2]), "bias": np.float32([1])}
NO_MARGIN = {"margin_bytes": 0}


@pytest.fixture
def options(tmp_path):
    return {role: ui.RuntimeOption(support.save(text, tmp_path / f"{role}.onnx")) for role, text in GRAPHS.items()}


@pytest.fixture
def events(monkeypatch):
    """Record '+a' for a load in the caller's thread, '~a' for one in the background, and '-a' for a release.

    Once a test has appended 'fail', every load in the background fails.
    """
    seen = []

    class Watched(ui.Runtime):
        def __init__(self, option, **more):
            self.role = option.model.stem
            in_background = threading.current_thread() is not threading.main_thread()
            if in_background and "fail" in seen:
                raise MemoryError
            super().__init__(option, **more)
            seen.append(f"~{self.role}" if in_background else f"+{self.role}")

        def close(self):
            seen.append(f"-{self.role}")
            super().close()

    monkeypatch.setattr(graph_set, "Runtime", Watched)
    return seen


def loads(events):
    return " ".join(event for event in events if event[0] in "+~")


@pytest.mark.parametrize("residency", ["resident", "on_demand", "loop", "prefetch"])
def test_every_residency_gives_each_thread_its_answer_and_releases_all(options, events, residency):
    with ui.GraphSet(options, residency, prefetch=NO_MARGIN) as graphs, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: graphs.run(None, X | {"x": np.float32([n])})[0][0], range(12)))
    assert results == [-n * (2 * n + 1) for n in range(12)]
    assert len(events) == 2 * len(loads(events).split())
    with pytest.raises(ui.InferenceError, match="closed"):
        graphs.run("a", {"x": X["x"]})


@pytest.mark.parametrize(("residency", "expected"), [("on_demand", "+a -a +a -a +a -a"), ("loop", "+a -a +a -a")])
def test_a_loop_keeps_its_graphs_only_under_that_residency(options, events, residency, expected):
    graphs = ui.GraphSet(options, residency)
    with graphs.loop("a"):
        graphs.run("a", {"x": X["x"]})
        graphs.run("a", {"x": X["x"]})
    graphs.run("a", {"x": X["x"]})
    assert " ".join(events) == expected


def test_prefetch_loads_the_next_graph_in_the_background_and_learns_a_loop(options, events):
    with ui.GraphSet(options, "prefetch", prefetch=NO_MARGIN) as graphs:
        for _ in range(3):
            graphs.run(None, X)
    assert loads(events) == "+a ~b ~c +a ~b ~c ~a ~b ~c ~a"


def test_prefetch_holds_back_when_memory_is_short_and_gives_up_after_a_failure(options, events, monkeypatch):
    events.append("fail")
    assert ui.GraphSet(options, "prefetch", prefetch=NO_MARGIN).run(None, X)[0].tolist() == [-3, -10]
    assert loads(events) == "+a +b +c"
    events.clear()
    monkeypatch.setattr(machine, "available_memory", lambda: 1_999_999_999)
    ui.GraphSet(options, "prefetch").run(None, X)
    assert loads(events) == "+a +b +c"


@pytest.mark.parametrize(
    ("line", "place", "names"),
    [
        ("0::/jobs/one", "jobs", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/absent", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_cgroups_limit_counts(tmp_path, line, place, names):
    group = f"sys/fs/cgroup/{place}"
    texts = {f"{group}/{names[0]}": "1000", f"{group}/{names[1]}": "900", f"{group}/memory.stat": f"{names[2]} 50"}
    for name, text in (texts | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.available_memory(tmp_path) == 150


def test_host_tensors_fill_inputs_and_dumps_keep_each_run(options, tmp_path):
    save_file({"bias": np.float32([10])}, tmp_path / "host.safetensors")
    graphs = ui.GraphSet(options, host_tensors=tmp_path / "host.safetensors", dumps=["b", "a/x"])
    with graphs.dumping() as dumps:
        assert graphs.run(None, {"x": X["x"]})[0].tolist() == [-12, -28]
        graphs.run("b", {"p": X["x"]})
    assert {name: value.tolist() for name, value in dumps.items()} == {
        "a/x": [1, 2],
        "b/q": [12, 14],
        "b/q#2": [11, 12],
    }
    with pytest.raises(ui.ConfigError, match="Did you mean 'skip'"):
        ui.GraphSet(options, dumps=["skpi"])


def test_what_is_expected_is_checked_before_anything_loads(options, events):
    digest = hashlib.sha256(options["c"].model.read_bytes()).hexdigest()
    for role, wrong in (("a", {"sha256": digest}), ("c", {"inputs": ["q"]}), ("c", {"outputs": ["z"]})):
        with pytest.raises(ui.ModelError, match=f"'{role}' should have"):
            ui.GraphSet(options, expected={role: wrong})
    assert not events
    right = {"sha256": digest.upper(), "inputs": ["skip", "q"]}
    assert ui.GraphSet(options, expected={"c": right}).roles == ["a", "b", "c"]


def test_all_missing_files_are_reported_together(options, tmp_path):
    options["a"].model.unlink()
    options["c"].model.unlink()
    with pytest.raises(ui.ModelError, match=r"(?s)3 files.*pack.*a\.onnx.*c\.onnx"):
        ui.GraphSet(options, "on_demand", host_tensors=tmp_path / "pack")
    (tmp_path / "d.yaml").write_text("graphs: {a: {model: a.onnx}, c: {model: c.onnx}}\nlabels: names.txt")
    with pytest.raises(ui.ModelError, match=r"(?s)3 files.*a\.onnx.*c\.onnx.*names\.txt"):
        ui.load(tmp_path / "d.yaml")


def test_programs_are_cached_for_the_roles_with_a_prefix(options):
    graphs = ui.GraphSet(options, program_cache=["b"])
    assert [graphs.take(role)._option.program_cache for role in "abc"] == [False, True, False]
