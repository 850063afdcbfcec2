"""Tests the TensorRT backend on fakes, which test_tensorrt_bindings.py checks against NVIDIA's packages."""

import gc
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import support
import ultra_infer as ui
from support import DOUBLE
from support.gpu import faked
from ultra_infer.conformance import run_contract

RANGE = {"x": {"min": [1, 2], "max": [4, 2]}}
BUILD = "build_serialized_network"


@pytest.fixture(params=[("10", "pycuda"), ("11", "cuda")], ids="-".join)
def gpu(request, empty_cache):
    """Provide a fake GPU, with each version of TensorRT and each CUDA package."""
    with faked(*request.param) as fake:
        yield fake


def assert_doubles(runtime, *shape):
    """Run a model that doubles its input, on random values of this shape."""
    x = np.random.default_rng(0).random(shape, np.float32)
    np.testing.assert_array_equal(runtime.infer({"x": x})[0], x + x)


def test_it_passes_the_whole_contract(gpu):
    results = run_contract(ui.RuntimeOption(backend="tensorrt"))
    expected_reasons = ("cannot pass", "only a CPU")
    for result in results:
        if result.outcome != "passed":
            assert any(reason in result.detail for reason in expected_reasons), result
    assert "failed" not in {result.outcome for result in results}


def test_it_is_the_first_choice_on_a_gpu_and_is_not_imported_for_a_cpu(gpu):
    assert support.runtime(DOUBLE).backend_name == "ort" and "tensorrt" not in sys.modules
    with support.runtime(DOUBLE, device="gpu") as runtime:
        assert runtime.backend_name == "tensorrt" and runtime.device_memory() == 0


def test_without_shapes_it_builds_at_the_first_input_and_warns_when_it_widens(gpu, caplog):
    model = DOUBLE.replace("2]", "m]")
    with support.runtime(model, "trt") as runtime:
        assert BUILD not in gpu.calls
        for shape in ((2, 5), (32, 5), (1, 6), (3, 8)):
            assert_doubles(runtime, *shape)
    assert gpu.calls.count(BUILD) == 2
    assert "building the engine again, because the input 'x' has the shape [1, 6]" in caplog.text
    with support.runtime(model, "trt") as runtime:
        assert_doubles(runtime, 7, 7)
    assert gpu.calls.count(BUILD) == 2


def test_the_profile_widens_while_other_threads_run(gpu):
    with support.runtime(DOUBLE, "tensorrt") as runtime, ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda rows: assert_doubles(runtime, rows, 2), range(1, 600, 7)))


def load_like_paddlex(model, file, shapes):
    """Load through FastDeploy's calls, with the engine kept in `file`. `shapes` says whether a range is set."""
    option = ui.RuntimeOption()
    option.use_gpu(0)
    option.set_model_path(str(model), "", ui.ModelFormat.ONNX)
    option.use_trt_backend()
    option.trt_option.serialize_file = str(file)
    if shapes:
        option.trt_option.set_shape("x", [1, 2], [2, 2], [4, 2])
    return ui.Runtime(option)


def test_a_serialized_file_keeps_its_profile_and_is_rebuilt_when_stale_or_damaged(gpu, tmp_path):
    model = support.save(DOUBLE, tmp_path / "m.onnx")
    file = tmp_path / "cache" / "m.trt"
    load_like_paddlex(model, file, shapes=True).close()
    for spoil, builds in (
        (lambda: None, 1),
        (lambda: file.write_bytes(file.read_bytes()[:50]), 2),
        (lambda: support.save(DOUBLE.replace("double", "renamed"), model), 3),
    ):
        spoil()
        with load_like_paddlex(model, file, shapes=False) as runtime:
            assert_doubles(runtime, 4, 2)
            with pytest.raises(ui.InputError, match=r"range of \[1, 2\] to \[4, 2\]"):
                assert_doubles(runtime, 5, 2)
        assert gpu.calls.count(BUILD) == builds
    with support.runtime(file, "tensorrt") as runtime:
        assert runtime.inputs == [ui.TensorInfo("x", (-1, 2), np.float32)]
        assert_doubles(runtime, 3, 2)
        with pytest.raises(ui.InputError, match=r"range of \[1, 2\] to \[4, 2\]"):
            assert_doubles(runtime, 5, 2)


def test_another_version_or_precision_gets_its_own_engine(empty_cache):
    for version, precision, builds in (("10", None, 1), ("10", None, 0), ("11", None, 1), ("11", "fp16", 1)):
        with faked(version) as gpu, support.runtime(DOUBLE, "tensorrt", shapes=RANGE, precision=precision):
            assert gpu.calls.count(BUILD) == builds


def test_junk_for_an_engine_gives_tensorrts_own_reason(gpu, tmp_path):
    (tmp_path / "m.engine").write_bytes(b"junk")
    with pytest.raises(ui.ModelError, match="magic tag"):
        support.runtime(tmp_path / "m.engine", "tensorrt")


def test_a_function_operator_that_it_lacks_is_spelt_out_and_another_is_refused(gpu):
    (y,) = support.infer("g (float[1] x) => (float[1] y) { y = Mish(x) }", "tensorrt", {"x": [1.0]}, 18)
    np.testing.assert_allclose(y, np.tanh(np.log1p(np.e)), 1e-6)
    with pytest.raises(ui.UnsupportedError, match="no importer for Det"):
        support.runtime("g (float[2, 2] x) => (float y) { y = Det(x) }", "tensorrt")


class ForeignTensor:
    """Stands for another library's array, which shows a buffer's memory only through the CUDA array interface."""

    def __init__(self, buffer):
        self.__cuda_array_interface__ = buffer.__cuda_array_interface__


def test_device_arrays_go_in_and_out_with_no_copy(gpu):
    with support.runtime(DOUBLE, "tensorrt", shapes=RANGE) as runtime:
        info = ui.TensorInfo("", (3, 2), np.float32)
        x = runtime.allocate(info)
        y = runtime.allocate(info)
        x.write(np.ones((3, 2), np.float32))
        runtime.bind_input_tensor("x", ForeignTensor(x))
        runtime.bind_output_tensor("y", ForeignTensor(y))
        runtime.zero_copy_infer()  # The first call is copied for the judge.
        assert runtime.verification.status == "agreed"
        gpu.calls.clear()
        runtime.zero_copy_infer()
        assert "copy" not in gpu.calls and y.read().sum() == 12


@pytest.mark.parametrize("pinned", [True, False])
def test_a_warm_call_allocates_nothing(gpu, pinned):
    with support.runtime(DOUBLE, "tensorrt", backend_options={"trt": {"pinned_memory": pinned}}) as runtime:
        assert_doubles(runtime, 30, 2)
        gpu.calls.clear()
        assert_doubles(runtime, 20, 2)
        assert not [name for name in gpu.calls if "malloc" in name or "create" in name]


NONZERO = "g (float[n, 2] x) => (int64[2, ?] y) { y = NonZero(x) }"


def test_a_failure_at_any_call_of_a_load_is_an_error_that_leaks_nothing(gpu):
    for position in itertools.count():
        gpu.calls.clear()
        gpu.failing = {position}
        try:
            support.runtime(DOUBLE, "tensorrt", shapes=RANGE, program_cache=False).close()
        except ui.UnsupportedError as error:
            assert "tensorrt" in str(error)
        else:
            assert position >= len(gpu.calls), gpu.calls[position]
            break
        gc.collect()
        assert set(gpu.held().values()) == {0}, gpu.calls[position]
    assert position > 10


@pytest.mark.parametrize("model", [DOUBLE, NONZERO], ids=["plain", "data-dependent"])
def test_a_failure_at_any_call_of_a_run_leaves_the_runtime_working(gpu, model):
    x = {"x": np.ones((200, 2), np.float32)}
    expected = support.infer(model, "ort", x)[0]
    for position in itertools.count():
        with support.runtime(model, "tensorrt", shapes={"x": {"min": [1, 2], "max": [200, 2]}}) as runtime:
            gpu.calls.clear()
            gpu.failing = {position}
            try:
                runtime.infer(x)
                assert position >= len(gpu.calls), gpu.calls[position]
                break
            except ui.InferenceError:
                np.testing.assert_array_equal(runtime.infer(x)[0], expected)
            finally:
                gpu.failing = set()
    assert position > 8


def test_without_the_hardware_each_says_why_and_what_to_install():
    backends = {backend["name"]: backend for backend in json.loads(support.cli("backends", "--json").stdout)}
    if backends["tensorrt"]["usable"] or backends["ascend"]["usable"]:
        pytest.skip("this machine has the hardware")
    assert "NVIDIA" in backends["tensorrt"]["missing"]["gpu"] and "CANN" in backends["ascend"]["missing"]["npu"]
    for backend in ("tensorrt", "ascend"):
        with pytest.raises(ui.BackendUnavailableError):
            support.runtime(DOUBLE, backend)
