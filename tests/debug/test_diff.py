"""Tests `diff` and `diff_traces`, on real defects and on planted ones."""

import json
import random

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from ultra_infer import debug
from ultra_infer.deploy.description import describe
from ultra_infer.deploy.resolving import resolve

X = {"x": np.random.default_rng(0).random((1, 1, 8, 8), np.float32)}


def save_chain_around(folder, middle):
    """Save a chain of fifty harmless nodes, in which the text `middle` takes the step from t25 to t26."""
    operators = ("Sinh", "Asinh", "Neg")
    steps = [f"[n{i}] t{i + 1} = {operators[i % 3]}(t{i})" for i in range(50)]
    steps[25] = middle
    text = f"g (float[1, 1, 8, 8] x) => (float[1, 1, ?, ?] t50) {{ t0 = Identity(x) {' '.join(steps)} }}"
    return support.save(text, folder / "model.onnx", 19)


ANTIALIAS = """sizes = Constant<value_ints = [1, 1, 3, 3]>()
    [shrink] t26 = Resize<mode = "linear", antialias = 1>(t25, "", "", sizes)"""
"""OpenVINO gets this Resize wrong, which shows once the defect rules are switched off."""


def test_a_real_defect_is_found_and_saved_as_a_model_that_shows_it(tmp_path):
    np.savez(tmp_path / "x.npz", **X)
    flags = ["--backend", "openvino", "--against", "ort", "--defects", "ignore", "--json", "--output", tmp_path / "out"]
    done = support.cli("diff", save_chain_around(tmp_path, ANTIALIAS), tmp_path / "x.npz", *flags)
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert {"node": "shrink", "op_type": "Resize", "output": "t26"}.items() <= report["first_divergence"].items()
    assert [layer["verdict"] for layer in report["layers"][25:28]] == ["agrees", "causes", "inherits"]
    reproducer = tmp_path / "out" / "reproducer.onnx"
    inputs = dict(np.load(tmp_path / "out" / "inputs.npz"))
    onnx.checker.check_model(reproducer)
    assert [node.op_type for node in onnx.load(reproducer).graph.node] == ["Constant", "Resize"]
    expected = np.load(tmp_path / "out" / "expected.npz")["t26"]
    np.testing.assert_allclose(support.infer(reproducer, "reference", inputs)[0], expected, atol=1e-5)
    wrong = support.infer(reproducer, "openvino", inputs, defects="ignore", verify="off")[0]
    assert np.abs(wrong - expected).max() > 1e-3


def test_engines_that_agree_have_no_divergence(tmp_path):
    result = debug.diff(save_chain_around(tmp_path, "t26 = Abs(t25)"), X, "ort", backend="openvino")
    assert result.first_divergence is None and result.to_dict()["first_divergence"] is None


def test_a_fault_planted_in_resnet_is_named(install, monkeypatch, cat):
    nodes = resolve(describe(support.RESNET, {})).graphs["model"].graph().model.graph.node
    planted = random.Random(3).choice(nodes).name
    monkeypatch.setenv("PLANTED", planted)
    result = debug.diff(support.RESNET, cat, "ort", backend=install("Planted"))
    assert result.first_divergence.node == planted
    assert [layer.node for layer in result.layers if layer.verdict == "causes"] == [planted]


def test_a_fault_that_tracing_hides_is_found(install, tmp_path):
    model = save_chain_around(tmp_path, "[minus] m = Neg(t25)  [squash] t26 = Sigmoid(m)")
    result = debug.diff(model, X, "ort", tmp_path / "out", backend=install("FusesWrongly"))
    assert (result.first_divergence.kind, result.first_divergence.nodes) == ("fusion", ("minus", "squash"))
    assert len(onnx.load(result.reproducer).graph.node) == 2


def test_the_tolerance_suits_the_precision(tmp_path):
    model = support.save("g (float[1, 1, 8, 8] x) => (float[1, 1, 8, 8] y) { y = MatMul(x, x) }", tmp_path / "m.onnx")
    assert debug.diff(model, X, "fp32", backend="reference", precision="fp16").first_divergence is None
    assert debug.diff(model, X, "fp32", backend="reference", precision="fp16", tolerance=1e-6).first_divergence


def test_two_saved_traces_are_compared_without_the_model(tmp_path):
    model = save_chain_around(tmp_path, ANTIALIAS)
    debug.trace(model, X, tmp_path / "there", backend="openvino", defects="ignore")
    debug.trace(model, tmp_path / "there" / "inputs.npz", tmp_path / "here", backend="ort")
    debug.trace(model, {"x": X["x"] + 1}, tmp_path / "other", backend="ort")
    model.unlink()
    done = support.cli("diff", tmp_path / "there", "--against", tmp_path / "here", "--json")
    assert (done.returncode, json.loads(done.stdout)["first_divergence"]["node"]) == (1, "shrink")
    with pytest.raises(ui.InputError, match="different inputs"):
        debug.diff_traces(tmp_path / "there", tmp_path / "other")


def test_the_report_needs_nothing_else_and_keeps_names_as_text(tmp_path):
    model = support.model("g (float[1, 1, 8, 8] x) => (float[1, 1, 8, 8] y) { y = Neg(x) }")
    model.graph.node[0].name = "<script>alert(1)</script>"
    debug.diff(support.save(model, tmp_path / "m.onnx"), X, "ort", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "http" not in page
