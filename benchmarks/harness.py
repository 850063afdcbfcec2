"""Timing rivals in turns, each in a process of its own, so that noise falls on all alike and idle threads on none."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")

THREADS = 2
_calls = []


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def race(rivals, rounds=31, seconds=0.3):
    """`rivals` maps a name to a function that sets up and returns the call to time.

    Returns, by name, the seconds of the median call in each round.
    """
    with ExitStack() as stack:
        pools = {name: stack.enter_context(process()) for name in rivals}
        for name, pool in pools.items():
            pool.submit(_set_up, rivals[name]).result()
        times = {name: [] for name in rivals}
        for turn in range(rounds):
            for name in list(rivals)[:: 1 if turn % 2 else -1]:
                time.sleep(0.1)
                times[name].append(pools[name].submit(_time, seconds).result())
    return times


def _set_up(make):
    _calls.append(make())
    _time(0.5)


def _time(seconds):
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        _calls[0]()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def spread(values, scale=1.0):
    """The median, with the quartiles."""
    low, middle, high = (value * scale for value in statistics.quantiles(values, n=4, method="inclusive"))
    return f"{middle:.3g} ({low:.3g} to {high:.3g})"


def ratios(top, bottom):
    return [a / b for a, b in zip(top, bottom, strict=True)]


def onnx_file(source):
    from ultra_infer.deploy.description import describe
    from ultra_infer.deploy.plan import make_plan

    return str(make_plan(describe(source, {})).graphs["model"].model)


def photo(folder, name="chelsea"):
    from PIL import Image
    from skimage import data

    Image.fromarray(getattr(data, name)()).save(path := f"{folder}/{name}.jpg", quality=92)
    return path
