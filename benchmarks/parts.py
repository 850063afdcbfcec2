"""A model of a gigabyte in eight parts, under each residency."""

import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from harness import alone, command, peak_memory, race, ratios, report

WIDTH, LAYERS, ROWS = 2048, 64, 256


def write_model(path):
    from ultra_infer.graph import GraphBuilder

    random = np.random.default_rng(0)
    with GraphBuilder(path) as g:
        x = g.input("x", np.float32, [ROWS, WIDTH])
        for index in range(LAYERS):
            weight = g.weight(f"w{index}", (random.random((WIDTH, WIDTH), np.float32) - 0.5) / 50)
            x = g.op("Add", x, g.op("Tanh", g.op("MatMul", x, weight)))
        g.output(x, "y", np.float32, [ROWS, WIDTH])


def runner(source, settings):
    import ultra_infer as ui

    # One thread computes, so that a core is free to load.
    task = ui.load(source, backend="ort", threads=1, **settings)
    x = np.random.default_rng(1).random((ROWS, WIDTH), np.float32)

    def call():
        time.sleep(0.5)  # What is prefetched between two calls is not timed, for any rival.
        start = time.perf_counter()
        return task.predict({"x": x})["y"], time.perf_counter() - start

    return call


def timer(source, settings):
    call = runner(source, settings)
    return lambda: call()[1]


def once(source, settings):
    return runner(source, settings)()[0], peak_memory()


def main():
    policies = {name: {"residency": name} for name in ("resident", "on_demand", "prefetch")}
    short = {"residency": "prefetch", "prefetch": {"margin_bytes": 2**50}}
    with tempfile.TemporaryDirectory() as folder:
        write_model(whole := Path(folder, "whole.onnx"))
        subprocess.run(
            command("export", whole, "--parts", 8, "--output", cut := f"{folder}/cut"), capture_output=True, check=True
        )
        runs = {name: alone(once, cut, settings) for name, settings in (policies | {"short": short}).items()}
        expected = alone(once, whole, {})[0]
        times = race({name: partial(timer, cut, one) for name, one in policies.items()}, rounds=7, seconds=None)
    work = f"{LAYERS * WIDTH**2 * 4 / 1e9:.2f} GB in eight parts"
    difference = max(float(np.abs(output - expected).max()) for output, _ in runs.values())
    report(work, "largest difference from the whole", [difference], "<= 0")
    for name, label in (
        ("on_demand", "`on_demand`"),
        ("prefetch", "`prefetch`"),
        ("short", "`prefetch`, short of memory,"),
    ):
        detail = f"{runs[name][1] / 1e6:,.0f} and {runs['resident'][1] / 1e6:,.0f} MB"
        target = "" if name == "prefetch" else "<= 0.35"
        report(work, f"peak memory of {label} over `resident`", [runs[name][1] / runs["resident"][1]], target, detail)
    detail = ", ".join(f"{name} {median(seconds):.2f} s" for name, seconds in times.items())
    report(work, "time of `prefetch` over `on_demand`", ratios(times["prefetch"], times["on_demand"]), "<= 1", detail)
