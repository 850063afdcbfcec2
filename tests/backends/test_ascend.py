import itertools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import support
import ultra_infer as ui
from support import DOUBLE
from ultra_infer.conformance import contract_tests, run_contract
from ultra_infer_ascend import engine
from ultra_infer_ascend.stub import StubAcl

STUB = {"ascend": {"runtime": "stub"}}
PICTURE = "g (float[n, 1, h, w] x) => (float[n, 1, h, w] y) { y = Add(x, x) }"
MODES = {
    "static": ({}, {"x": [1, 1, 2, 2]}, [(1, 1, 2, 2)], None),
    "batch": (
        {"batch_gears": [1, 4]},
        [[1, 1, 2, 2], [1, 1, 2, 2], [9, 1, 2, 2]],
        [(4, 1, 2, 2), (1, 1, 2, 2)],
        (2, 1, 2, 2),
    ),
    "size": (
        {"size_gears": [[2, 3], [5, 4]]},
        [[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 9, 9]],
        [(1, 1, 2, 3), (1, 1, 5, 4)],
        (1, 1, 3, 2),
    ),
    "dims": ({"dim_gears": [[1, 2, 3], [2, 4, 4]]}, None, [(2, 1, 4, 4), (1, 1, 2, 3)], (2, 1, 2, 3)),
    "range": ({}, [[1, 1, 2, 2], [1, 1, 2, 2], [3, 1, 9, 9]], [(3, 1, 9, 2), (1, 1, 2, 5)], None),
}

test_contract = contract_tests("ascend", backend_options=STUB)


@pytest.fixture(params=["host", "device"])
def acl(request, monkeypatch):
    """A new stub in each run mode. It must be able to finalise at the end, which a leak would prevent."""
    library = engine.Library(StubAcl(on_host=request.param == "host"))
    monkeypatch.setattr(engine, "_stub", lambda run_mode: library)
    yield library.acl
    library.finish()
    assert not library.acl._machine.handles


def in_mode(mode, **more):
    gears, shapes, *_ = MODES[mode]
    shapes = {"x": shapes} if isinstance(shapes, list) else shapes or {}
    return support.runtime(
        PICTURE, "ascend", shapes=shapes, backend_options={"ascend": {"runtime": "stub", **gears}}, **more
    )


def doubles(runtime, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    np.testing.assert_array_equal(runtime.infer({"x": x})[0], x + x, strict=True)


def test_the_contracts_memory_cases_pass_in_device_mode():
    option = ui.RuntimeOption(
        backend="ascend", backend_options={"ascend": {"runtime": "stub", "stub_run_mode": "device"}}
    )
    assert {result.outcome for result in run_contract(option, "[bs][uh][fa][fp]e*s.")} == {"passed"}


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_runs_its_shapes_from_arrays_and_buffers(acl, mode):
    *_, shapes, outside = MODES[mode]
    with in_mode(mode) as runtime:
        x, y = (runtime.allocate(runtime.inputs[0]) for _ in range(2))
        for shape in shapes:
            doubles(runtime, shape)
            x.write(np.ones(shape, np.float32))
            runtime.infer_into({"x": x}, {"y": y})
            np.testing.assert_array_equal(y.read(), np.full(shape, 2, np.float32), strict=True)
        if outside:
            with pytest.raises(ui.InputError, match=r"Its gears are: x \[1, 1, 2, [23]\]; x"):
                doubles(runtime, outside)


def test_a_compiled_file_brings_its_own_names_and_range(acl, tmp_path):
    model = support.save(DOUBLE, tmp_path / "m.onnx")
    compiled = acl.atc(
        [f"--model={model}", f"--output={tmp_path}/m", "--input_shape=x:2~8,2", "--precision_mode_v2=origin"]
    )
    option = ui.RuntimeOption(backend_options=STUB)
    option.use_ascend(0)
    option.set_model_path(str(compiled), "", ui.ModelFormat.OM)
    option.use_om_backend()
    with ui.Runtime(option) as runtime:
        assert runtime.outputs == [ui.TensorInfo("y", (-1, 2), np.float32)]
        with pytest.raises(ui.InputError, match=r"range of \[2, 2\] to \[8, 2\]"):
            doubles(runtime, (9, 2))
        doubles(runtime, (8, 2))


def test_gears_that_do_not_fit_the_model_are_refused(acl):
    with pytest.raises(ui.ConfigError, match="first axis, and no other"):
        support.runtime(PICTURE, "ascend", backend_options={"ascend": {"runtime": "stub", "batch_gears": [1, 2]}})


def test_the_stub_says_what_it_is_and_is_never_chosen(acl, caplog, tmp_path):
    with support.runtime(DOUBLE, "ascend", backend_options=STUB) as runtime:
        assert "stub" in caplog.text and "stub" in repr(runtime)
    with pytest.raises(ui.BackendUnavailableError):
        support.runtime(DOUBLE, device="npu", backend_options=STUB)
    (tmp_path / "real.om").write_bytes(b"IMOD" + bytes(300))
    with pytest.raises(ui.ModelError, match="a real .om file"):
        support.runtime(tmp_path / "real.om", "ascend", backend_options=STUB)


def test_the_stub_is_strict():
    acl, host = StubAcl(), np.zeros(16, np.uint8).ctypes

    def refused(status, words):
        return status != 0 and words in acl.get_recent_err_msg()

    assert (acl.init(), acl.rt.set_device(0), acl.init()) == (0, 0, 100002)
    context, _ = acl.rt.create_context(0)
    (one, _), (_, _) = acl.rt.malloc(8, 0), acl.rt.malloc(8, 0)
    assert refused(acl.rt.malloc(0, 0)[1], "above zero")
    assert refused(acl.rt.memcpy(one, 8, host.data, 8, 2), "wrong copy kind")
    assert refused(acl.rt.memcpy(one, 16, host.data, 16, 1), "overrun")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: refused(acl.rt.free(one), "no context")).result()
    assert acl.rt.free(one) == 0 and refused(acl.rt.free(one), "freed already")
    assert refused(acl.rt.destroy_context(context), "a leak")


def test_a_library_that_someone_else_initialised_is_not_finalised():
    acl = StubAcl()
    acl.init()
    (library := engine.Library(acl)).acquire(0)
    library.release(0)
    library.finish()
    assert acl._machine.initialised


@pytest.fixture
def injector(acl, monkeypatch):
    """Fails the call at the position `at`. A call that frees something does so all the same."""
    state = type("Injector", (), {"at": None, "calls": []})

    def wrap(name, real):
        def call(*arguments):
            state.calls.append(name)
            if len(state.calls) - 1 != state.at:
                return real(*arguments)
            if name.startswith(("destroy", "free", "unload", "reset")):
                real(*arguments)
            return real.failure

        return call

    for owner in (acl, acl.rt, acl.mdl):
        for name in dir(owner):
            if hasattr(real := getattr(owner, name), "failure"):
                monkeypatch.setattr(owner, name, wrap(name, real))
    return state


@pytest.mark.parametrize("mode", MODES)
def test_a_failure_at_any_call_is_an_error_that_leaks_nothing(acl, injector, mode):
    for injector.at in itertools.count():
        injector.calls.clear()
        try:
            runtime = in_mode(mode)
            break
        except ui.UnsupportedError as error:
            assert injector.calls[injector.at] in str(error) and not acl._machine.handles
    assert injector.at == len(injector.calls) > 15
    with runtime:
        injector.at = None
        doubles(runtime, shape := MODES[mode][2][0])
        held = len(acl._machine.handles)
        for injector.at in itertools.count():
            injector.calls.clear()
            try:
                doubles(runtime, shape)
                break
            except ui.InferenceError as error:
                assert injector.calls[injector.at] in str(error)
            doubles(runtime, shape)
            assert len(acl._machine.handles) == held, injector.calls[injector.at]
        assert injector.at == len(injector.calls) > 10
        injector.at = None


@pytest.fixture
def cann(monkeypatch):
    """The stub under the real module's name, so that the adapter takes its path for real hardware."""
    monkeypatch.setitem(sys.modules, "acl", StubAcl())
    engine._real.cache_clear()
    yield
    engine._real().finish()
    engine._real.cache_clear()


def test_without_atc_the_error_has_the_command_to_run(cann, empty_cache, tmp_path):
    model = support.save(DOUBLE, tmp_path / "my model.onnx")
    with pytest.raises(ui.BackendUnavailableError) as caught:
        support.runtime(model, device="npu", shapes={"x": {"min": [1, 2], "max": [8, 2]}})
    flags = "--framework=5 --soc_version=stub --precision_mode_v2=origin '--input_shape=x:1~8,2' --output=model"
    assert f"atc '--model={model}' {flags}" in str(caught.value)


def test_atc_runs_once_and_its_result_is_cached(cann, empty_cache, tmp_path, monkeypatch):
    (tmp_path / "atc").write_text(f"""#!{sys.executable}
import json, sys
from ultra_infer_ascend.stub import StubAcl
print(json.dumps(sys.argv[1:]), file=open({str(tmp_path / "log")!r}, "a"))
StubAcl.atc([*sys.argv[1:-1], sys.argv[-1] + "_linux_x86_64"])
""")
    (tmp_path / "atc").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for _ in range(2):
        with support.runtime(DOUBLE, device="npu") as runtime:
            assert runtime.backend_name == "ascend"
            doubles(runtime, (3, 2))
    assert "--input_shape=x:-1,2" in json.loads((tmp_path / "log").read_text())
