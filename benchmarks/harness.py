"""Timing rivals in turns, each in a process of its own, so that noise falls on all alike and idle threads on none."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")

THREADS = 2
ROWS = []
_calls = []


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def alone(function, *arguments):
    with process() as pool:
        return pool.submit(function, *arguments).result()


def race(rivals, rounds=21, seconds=0.3):
    """`rivals` maps a name to a function that sets up and returns the call to time.

    Returns, by name, the seconds of the median call in each round. With `seconds=None`, a call returns its own figure.
    """
    with ExitStack() as stack:
        pools = {name: stack.enter_context(process()) for name in rivals}
        for name, pool in pools.items():
            pool.submit(_set_up, rivals[name]).result()
        return in_turns(rivals, rounds, lambda name, turn: pools[name].submit(_time, seconds).result())


def in_turns(names, rounds, measure):
    figures = {name: [] for name in names}
    for turn in range(rounds):
        for name in list(names)[:: 1 if turn % 2 else -1]:
            time.sleep(0.15)
            figures[name].append(measure(name, turn))
    return figures


def _set_up(make):
    _calls.append(make())
    _time(0.5)


def _time(seconds):
    if seconds is None:
        return _calls[0]()
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        _calls[0]()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def report(work, measure, values, target="", detail=""):
    """One row of the results. `values` has a figure for each round, and `target` is as in '>= 1.15'."""
    quartiles = statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else values * 3
    low, median, high = (float(f"{value:.3g}") for value in quartiles)
    ROWS.append(dict(work=work, measure=measure, median=median, low=low, high=high, target=target, detail=detail))  # noqa: C408
    print(f"{work}, {measure}: {median} ({low} to {high}) {target}  {detail}", flush=True)


def faster(work, times, ours, theirs, least=None, detail=""):
    """Reports how many times as fast the rival `ours` is."""
    both = " and ".join(f"{statistics.median(times[name]) * 1e3:,.1f}" for name in (ours, theirs)) + " ms"
    target = f">= {least}" if least else ""
    report(work, f"speed over {theirs}", ratios(times[theirs], times[ours]), target, f"{both}; {detail}".strip("; "))


def has_bf16():
    return "_bf16" in Path("/proc/cpuinfo").read_text()


def peak_memory():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def command(*arguments):
    return [sys.executable, "-m", "ultra_infer", *map(str, arguments)]


def tuned(source, inputs, output, *flags):
    """Runs `tune` as a user would, and returns what it chose."""
    done = subprocess.run(command("tune", source, inputs, "--output", output, "--json", *flags), capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    found = json.loads(done.stdout)
    for row in found["candidates"]:
        print("   ", row["candidate"], row["speedup"], row["error"], row["verdict"], sep=" | ")
    return found["chosen"]["candidate"]


def ratios(top, bottom):
    return [a / b for a, b in zip(top, bottom, strict=True)]


def onnx_file(source):
    from ultra_infer.deploy.description import describe
    from ultra_infer.deploy.resolving import resolve

    return str(resolve(describe(source, {})).graphs["model"].model)
