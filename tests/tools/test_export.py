import numpy as np
import onnx
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import support
import ultra_infer as ui
from support.decoders import tiny_llama
from support.pictures import MINILM, planted, red_finder
from ultra_infer.deploy.description import describe
from ultra_infer.graph import GraphBuilder
from ultra_infer.graph.splitting import split
from ultra_infer.tools.export import export


def tangled(skips):
    """Layers of equal size, each of which also adds an earlier one. An inner tensor is an output too."""
    g, random = GraphBuilder(), np.random.default_rng(0)
    tensors = [g.input("x", np.float32, ["n", 16])]
    g.input("unused", np.float32, [1])
    for skip in skips:
        weight = g.op("Transpose", g.weight("w", random.standard_normal((16, 16), np.float32)))
        tensors.append(g.op("Add", g.op("Tanh", g.op("MatMul", tensors[-1], weight)), tensors[skip % len(tensors)]))
    g.output(tensors[-1], "y", np.float32, ["n", 16])
    g.output(tensors[1], "early", np.float32, ["n", 16])
    return g.model()


X = {"x": np.ones((2, 16), np.float32), "unused": np.zeros(1, np.float32)}


@settings(max_examples=15)
@given(skips=st.lists(st.integers(0, 11), min_size=12, max_size=12), count=st.sampled_from([2, 3, 4, 6]))
def test_parts_have_similar_sizes_and_give_the_wholes_outputs(skips, count):
    parts = split(ui.Graph(model := tangled(skips)), count)
    assert {part.size for part in parts} == {12 // count * 16 * 16 * 4}
    with ui.GraphSet({f"m.{index}": ui.RuntimeOption(part) for index, part in enumerate(parts)}) as graphs:
        np.testing.assert_array_equal(graphs.run("m", X), support.infer(model, "ort", X))


def test_a_subgraph_gets_what_it_reads_from_an_earlier_part():
    text = """g (float[2] x, bool c) => (float[2] y) { a = Neg(x)  b = Abs(x)
        y = If(c) <then_branch = t () => (float[2] u) { u = Add(a, b) },
                   else_branch = e () => (float[2] v) { v = Identity(x) }> }"""
    parts = split(ui.Graph(support.model(text)), 3)
    graphs = ui.GraphSet({str(index): ui.RuntimeOption(part) for index, part in enumerate(parts)})
    assert graphs.run(None, {"x": np.float32([-1, 2]), "c": np.array(True)})[0].tolist() == [2, 0]
    with pytest.raises(ui.UnsupportedError, match="at most 3 parts"):
        split(ui.Graph(support.model(text)), 4)


def test_the_command_writes_a_chain_that_runs_elsewhere_and_notices_other_weights(tmp_path, engine):
    onnx.save(model := tangled(range(8)), tmp_path / "m.onnx")
    done = support.cli("export", tmp_path / "m.onnx", "--parts", 4, "--output", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    (tmp_path / "m.onnx").unlink()
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    with ui.load(moved, backend=engine, residency="on_demand") as task:
        assert (task.task, task.backend_name, list(task.predict(X))) == ("chain", engine, ["y", "early"])
        np.testing.assert_allclose(task.predict(X)["y"], support.infer(model, "ort", X)[0], atol=1e-4)
    (moved / "model.1.onnx.data").write_bytes((moved / "model.2.onnx.data").read_bytes())
    with pytest.raises(ui.ModelError, match="not the file"):
        ui.load(moved)


def test_a_detector_in_parts_keeps_its_labels_and_options_also_inside_another_deployment(tmp_path):
    (tmp_path / "names.txt").write_text("a\nno\nc")
    given = {"task": "detect", "labels": tmp_path / "names.txt", "options": {"iou_threshold": 1}, "threads": 1}
    export(describe(red_finder(tmp_path / "m.onnx", "yolov8"), given), tmp_path / "out", parts=2)
    (tmp_path / "names.txt").unlink()
    (tmp_path / "outer.yaml").write_text("model: out\nresidency: loop")
    for source in ("out", "outer.yaml"):
        assert ui.load(tmp_path / source).predict(planted((99, 50), (9, 9, 40, 40))).labels == ["no"] * 3
    assert yaml.safe_load((tmp_path / "out" / "deploy.yaml").read_text())["threads"] == 1
    with pytest.raises(ui.ConfigError, match="exists already"):
        export(describe(tmp_path / "out", {}), tmp_path / "out")


def test_text_models_run_from_their_folders_with_no_hub_and_no_cache(tmp_path):
    (tmp_path / "tiny").mkdir()
    greedy = {"options": {"temperature": 0, "max_new_tokens": 6}}
    for name, source, more in (("embed", MINILM, {}), ("generate", tiny_llama(tmp_path / "tiny"), greedy)):
        export(describe(source, more), tmp_path / name)
        nothing = {"HF_HUB_OFFLINE": 1, "HF_HOME": tmp_path / "hub", "ULTRA_INFER_CACHE": tmp_path / "cache"}
        done = support.cli("run", tmp_path / name, "word " * 400, "--json", "--backend", "ort", env=nothing)
        result, expected = yaml.safe_load(done.stdout), ui.load(source, **more).predict("word " * 400)
        if name == "embed":
            np.testing.assert_allclose(np.float32(result["embedding"]), expected, atol=1e-6)
        else:
            assert (result["tokens"], result["precision"]) == (expected.tokens, "int8")
