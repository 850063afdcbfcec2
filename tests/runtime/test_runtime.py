import logging

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from support import DOUBLE, plugins
from ultra_infer import debug
from ultra_infer.graph import WeightFile

STATIC = DOUBLE.replace("n,", "1,")
X = {"x": np.float32([[1, 2]])}


def test_the_ranked_order_starts_with_ort_and_passes_over_a_refusal(caplog):
    assert support.runtime(DOUBLE).backend_name == "ort"
    short = "g (int16[1] x) => (int16[1] y) { y = Max(x, x) }"
    with caplog.at_level(logging.INFO, "ultra_infer"):
        assert support.runtime(short).backend_name == "openvino"
    assert "ort cannot load" in caplog.text
    with pytest.raises(ui.UnsupportedError, match="^ort"):
        support.runtime(short, "ort")


def test_a_plugin_without_a_rank_runs_only_when_named(install):
    name = install("Plain")
    assert support.runtime(DOUBLE).backend_name == "ort"
    assert support.runtime(DOUBLE, name).backend_name == name


def test_fastest_passes_over_the_slow_and_the_wrong_and_remembers(install, empty_cache):
    install("Slow", "QuickAndWrong")
    winner = support.runtime(STATIC, "fastest").backend_name
    loaded = plugins.Slow.loaded
    assert winner in support.ENGINES
    assert support.runtime(STATIC, "fastest").backend_name == winner
    assert plugins.Slow.loaded == loaded
    support.runtime(STATIC, "fastest", threads=1)
    assert plugins.Slow.loaded > loaded


def test_with_dynamic_shapes_fastest_waits_for_the_first_input(install, empty_cache):
    install("Slow")
    with support.runtime(DOUBLE, "fastest") as runtime:
        assert runtime.backend_name == "slow"
        assert runtime.infer(X)[0].tolist() == [[2, 4]]
        assert runtime.backend_name in support.ENGINES


def test_only_the_backend_that_fastest_chooses_warns(empty_cache, recwarn):
    runtime = support.runtime("g (double[1] x) => (double[1] y) { y = Neg(x) }", "fastest")
    assert len(recwarn) == (runtime.backend_name == "openvino")


def test_a_function_operator_that_the_engine_rejects_is_expanded(install, monkeypatch):
    init = plugins.Plain.init

    def init_without_elu(self, option):
        if any(node.op_type == "Elu" for node in option.graph().nodes()):
            raise RuntimeError("no kernel for Elu")
        init(self, option)

    monkeypatch.setattr(plugins.Plain, "init", init_without_elu)
    model = support.model("g (float[1, 2] x) => (float[1, 2] y) { y = Elu(x) }", 18)
    assert support.infer(model, install("Plain"), X)[0].tolist() == [[1, 2]]


def test_when_a_retry_fails_too_the_first_error_is_reported(install, monkeypatch):
    messages = ["no kernel for Elu", "something else"]

    def failing_init(self, option):
        raise RuntimeError(messages.pop(0))

    monkeypatch.setattr(plugins.Plain, "init", failing_init)
    model = support.model("g (float[1, 2] x) => (float[1, 2] y) { y = Elu(x) }", 18)
    with pytest.raises(ui.UnsupportedError, match="plain cannot load the model: no kernel for Elu"):
        support.runtime(model, install("Plain"))
    assert not messages


def test_the_option_is_a_snapshot():
    option = ui.RuntimeOption(support.model(DOUBLE).SerializeToString(), backend="ONNXRuntime", device="CPU")
    runtime = ui.Runtime(option)
    option.backend = "openvino"
    assert runtime.clone().backend_name == "ort"


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"backend": "openvion"}, ui.ConfigError, "Did you mean 'openvino'"),
        ({"device": "cuda"}, ui.ConfigError, "Did you mean 'gpu'"),
        ({"device": "npu"}, ui.BackendUnavailableError, "no backend can use the npu"),
        ({"threads": 0}, ui.ConfigError, "threads"),
        ({"precision": "int8"}, ui.UnsupportedError, "needs a quantised graph"),
        ({"backend": "ort", "precision": "bf16"}, ui.UnsupportedError, "cannot compute in bf16"),
        ({"backend": "ort", "backend_options": {"ort": {"spining": 0}}}, ui.ConfigError, "Did you mean 'spinning'"),
        ({"shapes": {"z": [1, 2]}}, ui.ConfigError, "no such input"),
    ],
)
def test_a_wrong_option_is_named(settings, error, message):
    with pytest.raises(error, match=message):
        support.runtime(DOUBLE, **settings)


def test_only_the_width_of_an_input_is_converted(engine):
    with support.runtime("g (int8[1] x) => (int8[1] y) { y = Neg(x) }", engine) as runtime:
        assert runtime.infer({"x": [100]})[0].tolist() == [-100]
        for value, message in (([300], "cannot hold 300"), ([1.0], "must be int8, got float64")):
            with pytest.raises(ui.InputError, match=message):
                runtime.infer({"x": value})


def test_an_invalid_model_is_the_models_fault(engine):
    with pytest.raises(ui.ModelError, match="not valid ONNX"):
        support.runtime("g (float[1] x) => (float[1] y) { y = Add(x, nowhere) }", engine)


def test_a_forked_child_exits_in_the_ordinary_way(engine, tmp_path):
    script = f"""
import os, signal, sys, numpy, ultra_infer as ui
runtime = ui.Runtime(ui.RuntimeOption(sys.argv[1], backend={engine!r}, threads=2))
runtime.infer({{"x": numpy.ones((999, 2))}})
if not os.fork():
    signal.alarm(60)
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert support.python("-c", script, support.save(DOUBLE, tmp_path / "m.onnx")).stdout == "7\n"


@pytest.mark.live
def test_weights_past_two_gigabytes_load_and_trace(engine, tmp_path):
    model = support.model(
        "g (int64[1] i) => (float[1, 1024] y) { a = Gather(w0, i)  b = Gather(w1, i)  y = Add(a, b) }"
    )
    with WeightFile(tmp_path / "big.data") as weights:
        for index in range(2):
            model.graph.initializer.append(weights.add(f"w{index}", np.full((280_000, 1024), index + 1, np.float32)))
    onnx.save(model, tmp_path / "big.onnx")
    last = {"i": np.array([279_999])}
    assert support.infer(tmp_path / "big.onnx", engine, last)[0].mean() == 3
    assert [t.statistics.mean for t in debug.trace(tmp_path / "big.onnx", last, backend=engine).tensors] == [1, 2, 3]
    (tmp_path / "big.data").unlink()


def test_a_graph_set_runs_each_role_on_its_own_backend():
    model = support.model(DOUBLE).SerializeToString()
    with ui.GraphSet({role: ui.RuntimeOption(model, backend=role) for role in support.ENGINES}) as graphs:
        assert graphs.run("openvino", {"x": graphs.run("ort", X)[0]})[0].tolist() == [[4, 8]]
        assert graphs.backend_name == "ort+openvino"
        with pytest.raises(ui.InputError, match="Did you mean 'ort'"):
            graphs.run("orb", X)
