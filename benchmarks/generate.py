"""Prefill, decode, memory and the first start of language models, beside the vendors' own runtimes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from harness import THREADS, in_turns, ratios, report

SIZES = ("135M", "360M")
OURS = ("ort int8", "openvino int8")
THEIRS = ("onnxruntime_genai int8", "openvino_genai int8", "llama_cpp Q8_0")
PAIRS = {"ort int8": THEIRS[0], "ort int4": "onnxruntime_genai int4", "openvino int8": THEIRS[1]}
HERE = Path(__file__).parent
PEERS = os.environ.get("PEERS_PYTHON", HERE.parent / ".venv-peers" / "bin" / "python")


def model_id(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


class Side:
    """A runtime in its own process and environment. `cold` is the time from the checkpoint to a first token."""

    def __init__(self, stack, name, checkpoint):
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())
        log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        python = sys.executable if name in (*OURS, *PAIRS) else PEERS
        convert, generate = (
            [python, HERE / f"{x}.py", name, checkpoint, self.folder] for x in ("converters", "generators")
        )
        start, pipe = time.perf_counter(), subprocess.PIPE
        if python is PEERS:
            subprocess.run(convert, stdout=log, stderr=log)
        subprocess.run(
            generate, input=b"", stdout=log, stderr=log
        )  # Converting is no part of the memory that is measured.
        self.cold = time.perf_counter() - start
        self._process = stack.enter_context(subprocess.Popen(generate, 0, stdin=pipe, stdout=pipe, stderr=log))
        if not self._process.stdout.readline():
            log.seek(0)
            raise SystemExit(f"{name} failed:\n{log.read().decode()[-2000:]}")

    def ask(self, *question):
        self._process.stdin.write(f"{json.dumps(question)}\n".encode())
        return json.loads(self._process.stdout.readline())


def bandwidth():
    """The bytes a second that all threads can read from memory."""
    parts, best = np.ones((THREADS, 2**26), np.int64), 0
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(15):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            best = max(best, parts.nbytes / (time.perf_counter() - start))
    return best


def beside_the_best(work, rates, target):
    ours, theirs = (max(names, key=lambda name: median(rates[name])) for names in (OURS, THEIRS))
    detail = ", ".join(f"{name} {median(rates[name]):,.0f}" for name in (*OURS, *THEIRS)) + " tokens/s"
    report(work, "speed over the fastest peer", ratios(rates[ours], rates[theirs]), target, detail)
    return median(rates[ours])


def measure(size, names, rounds):
    from huggingface_hub import snapshot_download

    checkpoint = snapshot_download(model_id(size), allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with ExitStack() as stack:
        sides = {name: Side(stack, name, checkpoint) for name in names}
        short = in_turns(sides, rounds, lambda name, turn: sides[name].ask(turn, 128, 128))
        long = in_turns(OURS + THEIRS, 5, lambda name, turn: sides[name].ask(100 + turn, 1024, 1)["prefill"])
        weights = sum(file.stat().st_size for file in Path(sides[OURS[0]].folder).rglob("*.data"))
    prefill, decode, memory = (
        {name: [one[key] for one in short[name]] for name in sides} for key in ("prefill", "decode", "memory")
    )
    work, limit = f"SmolLM2-{size}", bandwidth()
    rate = beside_the_best(f"{work} decode", decode, ">= 1.15")
    detail = f"{weights / 1e6:.0f} MB of weights, {limit / 1e9:.0f} GB/s"
    report(f"{work} decode", "share of the memory-bandwidth limit", [rate * weights / limit], "", detail)
    beside_the_best(f"{work} prefill of 128", prefill, ">= 1")
    beside_the_best(f"{work} prefill of 1,024", long, ">= 1")
    report(f"{work} decode", "ort int4 over ort int8", ratios(decode["ort int4"], decode["ort int8"]), ">= 1")
    ours, theirs = (min(memory[name][-1] for name in group) for group in (OURS, THEIRS))
    detail = ", ".join(f"{name} {memory[name][-1] / 1e6:,.0f}" for name in OURS + THEIRS) + " MB"
    report(work, "peak memory over the leanest peer's", [ours / theirs], "<= 1.25", detail)
    for name, peer in PAIRS.items() if size == SIZES[0] else ():
        report(f"{work} decode", f"{name} over {peer}", ratios(decode[name], decode[peer]), ">= 0.9")
        mine, other = sides[name].cold, sides[peer].cold
        detail = f"{mine:.1f} and {other:.1f} s"
        report(f"{work} checkpoint to first token", f"time of {name} over {peer}", [mine / other], "<= 0.5", detail)


def main():
    measure(SIZES[0], dict.fromkeys((*PAIRS, *THEIRS, *PAIRS.values())), 11)
    measure(SIZES[1], (*PAIRS, *THEIRS), 5)
