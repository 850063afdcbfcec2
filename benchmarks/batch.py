"""How a batch run's time and memory grow with its inputs."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from harness import THREADS, command, in_turns, ratios, report
from serve import MINILM

COUNTS = (1, 1000, 10_000)
"""The first gives the time that starting takes."""


def run(count, turn):
    with tempfile.TemporaryDirectory() as folder:
        rows, output = Path(folder, "rows.csv"), Path(folder, "out.jsonl")
        rows.write_text("prompt\n" + "".join(f"Where is parcel {10_000 + n} today?\n" for n in range(count)))
        flags, start = ("--output", output, "--backend", "openvino", "--threads", THREADS), time.perf_counter()
        subprocess.run(command("batch", MINILM, rows, *flags), capture_output=True, check=True)
        seconds = time.perf_counter() - start
        with output.open() as lines:
            return seconds, max(json.loads(line)["peak_memory_bytes"] for line in lines)


def main():
    run(1, 0)
    (start, _), (few, small), (many, large) = (zip(*runs, strict=True) for runs in in_turns(COUNTS, 3, run).values())
    growth = [(long - fixed) / (short - fixed) for fixed, short, long in zip(start, few, many, strict=True)]
    work = "`batch` on ten times the texts"
    report(work, "time, without the start", growth, "<= 11", f"{COUNTS[2]:,} and {COUNTS[1]:,} texts")
    report(work, "peak memory", ratios(large, small), "<= 1.1", f"{max(large) / 1e6:.0f} and {max(small) / 1e6:.0f} MB")
