"""Prefill, decode, accuracy, memory and the first start of language models, beside the vendors' own runtimes."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

import generators
from harness import THREADS, alone, in_turns, ratios, report

OURS = ("ort int8", "openvino int8")
THEIRS = ("onnxruntime_genai int8", "openvino_genai int8", "llama_cpp Q8_0")
INT4 = "ort int4"
VENDORS = dict(zip(OURS, THEIRS, strict=False))
HERE = Path(__file__).parent
PEERS = os.environ.get("PEERS_PYTHON", HERE.parent / ".venv-peers" / "bin" / "python")
USUAL_CONTEXT = 1280
LONG_PROMPT = 4096


@dataclass(frozen=True)
class Plan:
    """How much of each kind of work a model gets, and the targets that hold only for some sizes."""

    size: str
    new_tokens: int
    rounds: int
    rounds_of_1024: int
    rounds_of_4096: int
    memory_target: str = ""
    int4_target: str = ""
    int4_kl_target: str = ""


PLANS = (
    Plan("135M", 128, 11, 5, 3),
    Plan("360M", 64, 7, 3, 2, "<= 1.15"),
    Plan("1.7B", 32, 5, 2, 1, "<= 1.15", ">= 1.4", "<= 0.07"),
)


def model_id(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def checkpoint_of(size):
    from huggingface_hub import snapshot_download

    return snapshot_download(model_id(size), allow_patterns=["*.json", "*.txt", "model.safetensors"])


class Converted:
    """A checkpoint in one runtime's format. `cold` is the time from the checkpoint to a first token."""

    def __init__(self, stack, name, size):
        self.name = name
        self.checkpoint = checkpoint_of(size)
        self.folder = stack.enter_context(tempfile.TemporaryDirectory())
        is_peer = name.split()[0] in generators.PEERS
        self._python = PEERS if is_peer else sys.executable

        start = time.perf_counter()
        if is_peer:
            command = [PEERS, HERE / "converters.py", name, self.checkpoint, self.folder]
            subprocess.run(command, capture_output=True, check=True)
        with self.running():  # Converting is no part of the memory that later processes measure.
            self.cold = time.perf_counter() - start

    @contextmanager
    def running(self, context=USUAL_CONTEXT, draft=None):
        """Start the runtime in its own process and environment, and yield a function that calls its `Timer`."""
        command = [self._python, HERE / "generators.py", self.name, self.checkpoint, self.folder, str(context)]
        command += [draft] if draft else []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with tempfile.TemporaryFile() as log, subprocess.Popen(command, 0, stderr=log, **pipes) as process:

            def next_line():
                line = process.stdout.readline()
                if not line:
                    log.seek(0)
                    raise SystemExit(f"{self.name} failed:\n{log.read().decode()[-2000:]}")
                return line

            def ask(*question):
                process.stdin.write(f"{json.dumps(question)}\n".encode())
                return json.loads(next_line())

            next_line()
            yield ask


def bandwidth():
    """The bytes a second that all threads can read from memory."""
    parts, best = np.ones((THREADS, 2**26), np.int64), 0
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(15):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            best = max(best, parts.nbytes / (time.perf_counter() - start))
    return best


def generate_in_turns(sides, rounds, prompt_tokens, new_tokens):
    """Return each figure of each side in each round. A round's prompt is new, so that no cache has it."""

    def generate(name, turn):
        prompt = random.Random(prompt_tokens + turn).sample(range(1000, 30000), prompt_tokens)
        return sides[name]("generate", prompt, new_tokens)

    runs = in_turns(sides, rounds, generate)
    return {key: {name: [run[key] for run in runs[name]] for name in sides} for key in ("prefill", "decode", "memory")}


def exact_logits(size):
    """Return the tokens of the passage, and transformers' logits for them at float32."""
    import torch
    import transformers

    from ultra_infer.tasks.generate.benchmark import PASSAGE

    tokens = transformers.AutoTokenizer.from_pretrained(model_id(size))(PASSAGE).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(model_id(size), dtype="float32")
    with torch.no_grad():
        return tokens, model(torch.tensor([tokens])).logits[0].numpy()


def divergence(side, tokens, expected):
    from ultra_infer.tasks.generate.benchmark import kl_divergence

    with tempfile.TemporaryDirectory() as folder:
        side("save_logits", tokens, f"{folder}/logits.npy")
        return kl_divergence(expected, np.load(f"{folder}/logits.npy"))


def beside_the_best(work, rates, target):
    """Report our default, which is ONNX Runtime, beside the fastest peer."""
    theirs = max(THEIRS, key=lambda name: median(rates[name]))
    detail = ", ".join(f"{name} {median(rates[name]):,.1f}" for name in (*OURS, *THEIRS)) + " tokens/s"
    report(work, "speed over the fastest peer", ratios(rates[OURS[0]], rates[theirs]), target, detail)


def measure_usual_prompts(plan, models):
    work = f"SmolLM2-{plan.size}"
    tokens, expected = alone(exact_logits, plan.size)
    with ExitStack() as stack:
        sides = {name: stack.enter_context(model.running()) for name, model in models.items()}
        short = generate_in_turns(sides, plan.rounds, 128, plan.new_tokens)
        long = generate_in_turns({name: sides[name] for name in OURS + THEIRS}, plan.rounds_of_1024, 1024, 1)
        divergences = {name: divergence(side, tokens, expected) for name, side in sides.items()}

    beside_the_best(f"{work} prefill of 128", short["prefill"], ">= 1.25")
    beside_the_best(f"{work} prefill of 1,024", long["prefill"], ">= 1.25")
    decode = short["decode"]
    beside_the_best(f"{work} decode", decode, ">= 1.1")
    weights = sum(file.stat().st_size for file in Path(models[OURS[0]].folder).rglob("*.data"))
    limit = bandwidth()
    detail = f"{weights / 1e6:,.0f} MB of weights, {limit / 1e9:.0f} GB/s"
    report(f"{work} decode", "share of the bandwidth limit", [median(decode[OURS[0]]) * weights / limit], "", detail)

    detail = ", ".join(f"{name} {divergences[name]:.2g}" for name in (*OURS[1:], *THEIRS))
    report(work, f"KL of {OURS[0]} from fp32", [divergences[OURS[0]]], "<= 0.01", detail)
    report(f"{work} decode", f"{INT4} over {OURS[0]}", ratios(decode[INT4], decode[OURS[0]]), plan.int4_target)
    report(work, f"KL of {INT4} from fp32", [divergences[INT4]], plan.int4_kl_target)

    memory = {name: short["memory"][name][-1] for name in OURS + THEIRS}
    detail = ", ".join(f"{name} {size / 1e6:,.0f}" for name, size in memory.items()) + " MB"
    leanest = min(memory[name] for name in THEIRS)
    report(work, "peak memory over the leanest peer's", [memory[OURS[0]] / leanest], plan.memory_target, detail)


def measure_long_prompts(plan, models):
    context = LONG_PROMPT + 1
    for name, vendor in VENDORS.items():
        with models[name].running(context) as ours, models[vendor].running(context) as theirs:
            rates = generate_in_turns({name: ours, vendor: theirs}, plan.rounds_of_4096, LONG_PROMPT, 1)["prefill"]
        detail = f"{median(rates[name]):,.1f} and {median(rates[vendor]):,.1f} tokens/s"
        work = f"SmolLM2-{plan.size} prefill of {LONG_PROMPT:,}"
        report(work, f"{name} over {vendor}", ratios(rates[name], rates[vendor]), ">= 1", detail)


def report_first_starts(plan, models):
    for name, vendor in VENDORS.items():
        ours, theirs = models[name].cold, models[vendor].cold
        work = f"SmolLM2-{plan.size} checkpoint to first token"
        report(work, f"time of {name} over {vendor}", [ours / theirs], "<= 0.5", f"{ours:.1f} and {theirs:.1f} s")


def main():
    for plan in PLANS:
        with ExitStack() as stack:
            models = {name: Converted(stack, name, plan.size) for name in (*OURS, INT4, *THEIRS)}
            measure_usual_prompts(plan, models)
            measure_long_prompts(plan, models)
            if plan is PLANS[0]:
                report_first_starts(plan, models)
