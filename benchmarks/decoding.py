"""What speculation and batching gain, and what fewer bits cost."""

import time
from functools import partial
from statistics import median

from generate import SIZES, model_id
from harness import THREADS, alone, race, ratios, report

_TYPOS = {"history": "histroy", "autumn": "autum", "railway": "railwey", "warehouses": "warehowses", "which": "wich"}
_FREE = ["Write a short story about a lighthouse keeper.", "Explain how rain forms.", "How do I bake bread?"]
_FREE += ["Describe a city at night.", "Why do cats purr?", "What is a database?", "Plan a picnic.", "Who was Plato?"]


def misspelt():
    from ultra_infer.tasks.generate.benchmark import PASSAGE

    words = " ".join(_TYPOS.get(word, word) for word in PASSAGE.split()[:100])
    return f"Fix the spelling of this passage, and change nothing else:\n\n{words}"


def load(size, **settings):
    import ultra_infer as ui

    return ui.load(model_id(size), **{"backend": "ort", "precision": "int8", "threads": THREADS} | settings)


def decoding(size, prompts, speculate):
    import ultra_infer as ui

    model, config = load(size), ui.GenerationConfig(max_new_tokens=110, temperature=0, speculate=speculate)

    def call():
        runs = [model.predict(prompt, config).stats for prompt in prompts]
        return sum(one.generated_tokens for one in runs) / sum(
            one.generated_tokens / one.decode_tokens_per_second for one in runs
        )

    return call


def together(size, count):
    import ultra_infer as ui

    model, config = load(size), ui.GenerationConfig(max_new_tokens=96, temperature=0, ignore_eos=True, speculate=False)

    def call():
        start = time.perf_counter()
        return sum(len(one.tokens) for one in model.batch_predict(_FREE[:count], config)) / (
            time.perf_counter() - start
        )

    return call


def divergences(size):
    from ultra_infer.tasks.generate.benchmark import PASSAGE, kl_divergence

    with load(size, precision="fp32") as model:
        expected = model.logits(tokens := model.tokenize(PASSAGE))
    found = {}
    for backend, precision in (("ort", "int8"), ("openvino", "int8"), ("ort", "int4")):
        with load(size, backend=backend, precision=precision) as model:
            found[f"{backend} {precision}"] = kl_divergence(expected, model.logits(tokens))
    return found


def compare(work, measure, rivals, target):
    first, second = race(dict(enumerate(rivals)), rounds=7, seconds=None).values()
    report(work, measure, ratios(first, second), target, f"{median(first):.0f} and {median(second):.0f} tokens/s")


def main():
    for size in SIZES:
        work = f"SmolLM2-{size}"
        for name, prompts, target in (("fixing spelling", [misspelt()], ">= 2.5"), ("free text", _FREE[:2], ">= 0.95")):
            rivals = (partial(decoding, size, prompts, speculate) for speculate in (True, False))
            compare(f"{work}, {name}", "speculation over plain decode", rivals, target)
        compare(work, "eight sequences over one", (partial(together, size, count) for count in (8, 1)), ">= 2.7")
        for name, kl in alone(divergences, size).items():
            report(work, f"KL of {name} from fp32", [kl], "<= 0.1" if "int4" in name else "<= 0.01")
