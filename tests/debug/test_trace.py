"""Tests `trace`, its callbacks and filters, and the folder that it saves."""

import json

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from ultra_infer import debug

CHAIN = "g (float[n] x) => (float[n] y) { [first] a = Neg(x)  [second] b = Sqrt(a)  [third] y = Add(b, b) }"
X = {"x": np.float32([-4, -9])}


@pytest.fixture
def chain(tmp_path):
    return support.save(CHAIN, tmp_path / "chain.onnx")


@pytest.mark.parametrize("backend", [*support.ENGINES, "reference"])
def test_every_tensor_is_saved_in_order_with_an_index(chain, tmp_path, backend):
    debug.trace(chain, X, tmp_path / "out", backend=backend)
    assert sorted(path.name for path in (tmp_path / "out").glob("*.npy")) == ["0000_a.npy", "0001_b.npy", "0002_y.npy"]
    assert np.load(tmp_path / "out" / "0001_b.npy").tolist() == [2, 3]
    assert json.loads((tmp_path / "out" / "index.json").read_text())["tensors"][1] == {
        "name": "b",
        "node": "second",
        "op_type": "Sqrt",
        "inputs": {"a": [2]},
        "dtype": "float32",
        "shape": [2],
        "statistics": {"min": 2, "max": 3, "mean": 2.5, "sum": 5, "nan": 0, "inf": 0},
        "file": "0001_b.npy",
    }
    assert debug.Trace.load(tmp_path / "out").array("y").tolist() == [4, 6]


def test_a_callback_is_asked_first_and_given_only_what_it_wants(chain):
    calls = []

    def ask(tensor):
        calls.append(f"ask {tensor.name}{tensor.shape}")
        return tensor.op_type != "Neg"

    def deliver_and_stop(tensor, values):
        calls.append(values.tolist())
        return False

    debug.trace(chain, X, ask=ask, deliver=deliver_and_stop)
    assert calls == ["ask a(2,)", "ask b(2,)", "ask y(2,)", [2, 3]]


@pytest.mark.parametrize(("names", "expected"), [("sqrt", ["b"]), ("ir", ["a", "y"]), (["y", "f*"], ["a", "y"])])
def test_a_filter_takes_operators_names_and_parts_of_names(chain, names, expected):
    assert [tensor.name for tensor in debug.trace(chain, X, names=names).tensors] == expected


def test_a_filter_that_matches_nothing_is_an_error(chain):
    with pytest.raises(ui.ConfigError, match="Did you mean 'Sqrt'"):
        debug.trace(chain, X, names="sqrtt")


def test_a_filter_that_resembles_nothing_lists_the_operators_in_alphabetical_order(tmp_path):
    nodes = "a = Tanh(x)  b = Neg(a)  c = Sin(b)  d = Abs(c)  e = Exp(d)  y = Cos(e)"
    model = support.save(f"g (float[n] x) => (float[n] y) {{ {nodes} }}", tmp_path / "m.onnx")
    with pytest.raises(ui.ConfigError, match="Choose from: Abs, Cos, Exp, Neg, Sin, Tanh"):
        debug.trace(model, X, names="zzz")


def test_the_first_nan_is_named_even_where_the_filter_hides_it(chain, tmp_path):
    np.savez(tmp_path / "x.npz", x=np.float32([4, -9]))
    done = support.cli("trace", chain, tmp_path / "x.npz", "--stop-on-nan", "--filter", "y")
    assert done.returncode == 1
    assert "stopped at the node 'second' (Sqrt): 'b' has 1 NaN" in done.stdout


def test_the_printed_form_has_the_edges_and_the_sum(chain, tmp_path):
    np.savez(tmp_path / "x.npz", x=-np.arange(1, 11, dtype=np.float32))
    printed = support.cli("trace", chain, tmp_path / "x.npz", "--filter", "Neg").stdout
    assert printed.splitlines()[:3] == [
        "a = Neg(x[10]) -> float32[10]",
        "[ 1.  2.  3. ...  8.  9. 10.]",
        "sum = 55.000000",
    ]


def test_a_small_budget_takes_several_passes_for_the_same_tensors(chain):
    at_once = debug.trace(chain, X)
    in_passes = debug.trace(chain, X, memory_bytes=16)
    assert (at_once.passes, in_passes.passes) == (1, 3)
    assert at_once.tensors == in_passes.tensors


@pytest.mark.parametrize("memory_bytes", [1, -10])
def test_a_budget_that_is_too_small_is_reported_as_it_was_given(chain, memory_bytes):
    with pytest.raises(ui.ConfigError, match=f"at least 2 bytes, got {memory_bytes}$"):
        debug.trace(chain, X, memory_bytes=memory_bytes)


def test_any_name_stays_inside_the_folder(tmp_path):
    names = ["x", "../../up", "é" * 300, 'a/b\\c:*?"<>|', "\n"]
    model = support.model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.ClearField("node")
    model.graph.node.extend(
        onnx.helper.make_node("Neg", [a], [b]) for a, b in zip(names, [*names[1:], "y"], strict=True)
    )
    traced = debug.trace(support.save(model, tmp_path / "m.onnx"), X, tmp_path / "a" / "out")
    assert {path.parent for path in tmp_path.rglob("*.npy")} == {tmp_path / "a" / "out"}
    assert [traced.tensors[i].file for i in (0, 2)] == ["0000_.._.._up.npy", "0002_a_b_c_______.npy"]
    assert traced.array("é" * 300).tolist() == [-4, -9]


def test_bfloat16_is_saved_as_float32(tmp_path):
    model = support.save(
        "g (float[2] x) => (float[2] y) { h = Cast<to = 16>(x)  y = Cast<to = 1>(h) }", tmp_path / "m.onnx"
    )
    traced = debug.trace(model, X, tmp_path / "out")
    assert traced.tensors[0].dtype == "bfloat16"
    assert traced.array("h").dtype == "f4"
    assert traced.array("h").tolist() == [-4, -9]


def test_a_trace_replaces_an_earlier_one_but_nothing_else(chain, tmp_path):
    debug.trace(chain, X, tmp_path / "out")
    with pytest.raises(ZeroDivisionError):
        debug.trace(chain, X, tmp_path / "out", deliver=lambda tensor, values: 1 / 0)
    assert len(list((tmp_path / "out").iterdir())) == 5
    debug.trace(chain, X, tmp_path / "out", names="y")
    assert [path.name for path in (tmp_path / "out").glob("*.npy")] == ["0000_y.npy"]
    with pytest.raises(ui.ConfigError, match="other than a trace"):
        debug.trace(chain, X, tmp_path)


def test_it_starts_from_a_photo(cat):
    best_classes = []

    def deliver(tensor, values):
        best_classes.append(values.argmax())

    debug.trace(support.RESNET, cat, names="logits", deliver=deliver)
    assert best_classes[-1] == 285


def test_a_trace_of_format_1_opens(tmp_path):
    tensor = {"name": "y", "node": "n", "op_type": "Neg", "inputs": {"x": [1]}, "dtype": "float32", "shape": [1]}
    tensor |= {"statistics": {"min": 1, "max": 1, "mean": 1, "sum": 1, "nan": 0, "inf": 0}, "file": "0000_y.npy"}
    index = {"version": 1, "model": "0", "backend": "ort", "backend_version": "1", "device": "cpu", "precision": "fp32"}
    (tmp_path / "index.json").write_text(json.dumps(index | {"tensors": [tensor], "stopped_at": None, "passes": 1}))
    np.save(tmp_path / "0000_y.npy", np.float32([1]))
    assert debug.Trace.load(tmp_path).array("y") == 1
