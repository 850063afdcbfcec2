"""What `Runtime.infer` adds to a bare engine."""

import tempfile
from functools import partial
from statistics import median

import numpy as np
import onnx.parser

from harness import THREADS, onnx_file, race, ratios, report

TINY = '<ir_version: 8, opset_import: ["": 17]> tiny (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }'


def write_tiny_model(folder):
    path = f"{folder}/tiny.onnx"
    onnx.save(onnx.parser.parse_model(TINY), path)
    return path


def ours(backend, path, feed):
    import ultra_infer as ui

    return partial(ui.Runtime(ui.RuntimeOption(path, backend=backend, threads=THREADS)).infer, feed)


def bare_ort(path, feed):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return partial(onnxruntime.InferenceSession(path, options).run, None, feed)


def bare_openvino(path, feed):
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": THREADS}
    return partial(openvino.Core().compile_model(path, "CPU", settings).create_infer_request().infer, feed)


def main():
    with tempfile.TemporaryDirectory() as folder:
        tiny = write_tiny_model(folder)
        pixels = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
        for label, path, feed, unit, scale in (
            ("one Relu", tiny, {"x": np.ones((1, 4), np.float32)}, "µs", 1e6),
            ("ResNet-50", onnx_file("microsoft/resnet-50"), {"pixel_values": pixels}, "ms", 1e3),
        ):
            for backend, bare in (("ort", bare_ort), ("openvino", bare_openvino)):
                times = race({"ours": partial(ours, backend, path, feed), "bare": partial(bare, path, feed)})
                detail = " and ".join(f"{median(seconds) * scale:.3g}" for seconds in times.values()) + f" {unit}"
                report(f"{label} on {backend}", "time over the bare engine's", ratios(*times.values()), "", detail)
