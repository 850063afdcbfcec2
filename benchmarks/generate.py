"""Generating 128 tokens after 128, beside each engine's own runtime for language models."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import ratios, spread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = {"ort int4": "onnxruntime_genai", "openvino int8": "openvino_genai"}
HERE = Path(__file__).parent
PEERS = os.environ.get("PEERS_PYTHON", HERE.parent / ".venv-peers" / "bin" / "python")
ROUNDS = 11


def main():
    from huggingface_hub import snapshot_download

    checkpoint = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with ExitStack() as stack:
        sides, cold = {}, {}
        for name in ("ort int8", *PAIRS, *PAIRS.values()):
            folder, log = (
                stack.enter_context(tempfile.TemporaryDirectory()),
                stack.enter_context(tempfile.TemporaryFile()),
            )
            command = [
                PEERS if name in PAIRS.values() else sys.executable,
                HERE / "generators.py",
                name,
                checkpoint,
                folder,
            ]
            start, pipe = time.perf_counter(), subprocess.PIPE
            sides[name] = side = stack.enter_context(subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=log))
            if not side.stdout.readline():
                log.seek(0)
                raise SystemExit(f"{name} failed:\n{log.read().decode()[-2000:]}")
            cold[name] = time.perf_counter() - start
        rates = {name: [] for name in sides}
        for turn in range(ROUNDS):
            for name in list(sides)[:: 1 if turn % 2 else -1]:
                time.sleep(0.2)
                sides[name].stdin.write(b"\n")
                rates[name].append(json.loads(sides[name].stdout.readline()))
    prefill, decode = ({name: [pair[part] for pair in pairs] for name, pairs in rates.items()} for part in (0, 1))
    for name in sides:
        print(
            f"{name}: prefill {spread(prefill[name])}, "
            f"decode {spread(decode[name])} tokens/s, cold start {cold[name]:.1f} s"
        )
    for name, peer in PAIRS.items():
        shares = (spread(ratios(rate[name], rate[peer])) for rate in (prefill, decode))
        print(
            f"{name} over {peer}: prefill {next(shares)}, decode {next(shares)}, "
            f"cold start {cold[name] / cold[peer]:.2f}"
        )


if __name__ == "__main__":
    main()
