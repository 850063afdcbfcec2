"""Measures what verifying adds to a first load, to a load with a cached verdict, and to a call."""

import os
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from harness import THREADS, alone, in_turns, onnx_file, race, ratios, report
from overhead import write_tiny_model

RESNET = "microsoft/resnet-50"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKENDS = ("ort", "openvino")
SETTINGS = ("first", "off")
ROUNDS = 7


def seconds_to_first_answer(source, backend, verify, cache):
    """Load a model and get one answer from it. The import of the product is not timed, but those of the engines are."""
    os.environ["ULTRA_INFER_CACHE"] = cache
    import ultra_infer as ui

    load = ui.load
    start = time.perf_counter()
    with load(source, backend=backend, threads=THREADS, verify=verify) as task:
        if source == SMOLLM:
            task.predict("Why is the sky blue?", ui.GenerationConfig(max_new_tokens=1))
        else:
            task.predict(task.example())
        seconds = time.perf_counter() - start
        assert verify == "off" or task.verification.status == "agreed", task.verification
    return seconds


def remove_from_cache(cache, is_removed):
    for section in Path(cache).iterdir():
        if is_removed(section.name):
            shutil.rmtree(section)


def measure_loads(source, backend, cache):
    """Report the three kinds of load. Each starts from a cache that lacks the sections which its test names."""
    kinds = {
        "first load": (lambda section: section not in ("hub", "digests"), "<= 2"),
        "load from ONNX with no verdict": (lambda section: section not in ("hub", "digests", "models"), ""),
        "load with a cached verdict": (lambda section: False, "<= 1.05"),
    }
    for kind, (is_removed, target) in kinds.items():

        def measure(verify, turn, is_removed=is_removed):
            remove_from_cache(cache, is_removed)
            return alone(seconds_to_first_answer, source, backend, verify, cache)

        alone(seconds_to_first_answer, source, backend, "first", cache)
        times = in_turns(SETTINGS, ROUNDS, measure)
        detail = " and ".join(f"{statistics.median(seconds):.2f}" for seconds in times.values()) + " s"
        report(
            f"{source.partition('/')[2]} on {backend}", f"{kind}, on over off", ratios(*times.values()), target, detail
        )


def calls(path, backend, verify, feed):
    import ultra_infer as ui

    return partial(ui.Runtime(ui.RuntimeOption(path, backend=backend, threads=THREADS, verify=verify)).infer, feed)


def measure_calls(label, path, feed, backend, verify, target):
    times = race({setting: partial(calls, path, backend, setting, feed) for setting in (verify, "off")})
    detail = " and ".join(f"{statistics.median(seconds) * 1e3:.3g}" for seconds in times.values()) + " ms"
    report(
        f"{label} on {backend}", f"a call with `verify={verify}` over `off`", ratios(*times.values()), target, detail
    )


def main():
    with tempfile.TemporaryDirectory() as cache:
        for source in (RESNET, SMOLLM):
            for backend in BACKENDS:
                measure_loads(source, backend, cache)

    pixels = {"pixel_values": np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        tiny = write_tiny_model(folder)
        for backend in BACKENDS:
            measure_calls("one Relu", tiny, {"x": np.ones((1, 4), np.float32)}, backend, "first", "<= 1.05")
            measure_calls("resnet-50", onnx_file(RESNET), pixels, backend, 1, "")
