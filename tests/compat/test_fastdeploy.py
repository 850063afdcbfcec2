"""Code that was written for FastDeploy, including PaddleX's runner, works unchanged."""

import numpy as np
import pytest

import support
import ultra_infer as ui


def test_calls_write_through_and_the_last_write_wins():
    option = ui.RuntimeOption(backend="ort", threads=4)
    option.use_gpu(1)
    option.use_trt_backend()
    option.set_cpu_thread_num(-1)
    option.trt_option.enable_fp16 = True
    option.trt_option.set_shape("x", [1], [2], [3])
    option.openvino_option.num_streams = 2
    assert (option.device, option.backend, option.threads, option.precision) == ("gpu:1", "tensorrt", None, "fp16")
    assert (option.shapes["x"].max, option.backend_options) == ((3,), {"openvino": {"num_streams": 2}})
    assert (option.trt_option.max_batch_size, option.trt_option.max_workspace_size) == (32, 2**30)
    with pytest.raises(AttributeError):
        option.trt_option.enable_fp61 = True


def test_a_paddle_model_is_refused_with_the_converters_name():
    with pytest.raises(ui.UnsupportedError, match="paddle2onnx"):
        ui.RuntimeOption().set_model_path("inference.pdmodel", "inference.pdiparams")


def test_bound_tensors_are_read_and_filled_in_place(engine):
    option = ui.RuntimeOption(backend=engine)
    option.set_model_buffer(support.model(support.DOUBLE).SerializeToString())
    runtime = ui.Runtime(option)
    x = np.ones((1, 2), np.float32)
    y = np.zeros((1, 2), np.float32)
    assert (runtime.num_inputs(), runtime.num_outputs(), runtime.get_output_info(0).name) == (1, 1, "y")
    runtime.bind_input_tensor("x", ui.FDTensor.from_numpy(x))
    runtime.zero_copy_infer()
    assert np.from_dlpack(runtime.get_output_tensor("y")).tolist() == [[2, 2]]
    runtime.bind_output_tensor("y", ui.FDTensor.from_numpy(y))
    x += 1
    runtime.zero_copy_infer()
    assert y.tolist() == [[4, 4]]


def test_it_says_which_engines_are_usable():
    assert ui.is_built_with_ort() and ui.is_built_with_openvino()


@pytest.mark.live
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_paddlexs_own_runner_runs_a_model_through_us(backend, tmp_path):
    support.save("g (float[n] b, float[n] a) => (float[n] y) { y = Sub(b, a) }", tmp_path / "inference.onnx")
    script = """
import logging, sys, numpy
from pathlib import Path
from paddlex.inference.models.runners.hpi.config import HPIConfig
from paddlex.inference.models.runners.hpi.runner import HPIRunner
logger = logging.getLogger("ultra_infer")
logger.addHandler(logging.StreamHandler(sys.stdout)); logger.setLevel("INFO")
config = HPIConfig(model_name="ResNet50", device_type="cpu", auto_config=False, backend=sys.argv[2],
                   backend_config={"cpu_num_threads": 2})
print(HPIRunner(Path(sys.argv[1]), "inference", config)([numpy.float32([1]), numpy.float32([5])])[0].tolist())
"""
    done = support.python("-c", script, tmp_path, backend)
    assert done.stdout.endswith("[4.0]\n"), done.stderr
    assert f"loaded on {backend.replace('onnxruntime', 'ort')}" in done.stdout
