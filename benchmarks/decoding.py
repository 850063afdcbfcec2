"""What speculation, batching and a CPU's own layout of weights gain."""

import time
from functools import partial
from statistics import median

from generate import model_id
from harness import THREADS, race, ratios, report

ROUNDS_BY_SIZE = {"135M": 5, "360M": 5, "1.7B": 3}
_TYPOS = {"history": "histroy", "autumn": "autum", "railway": "railwey", "warehouses": "warehowses", "which": "wich"}
_FREE = ["Write a short story about a lighthouse keeper.", "Explain how rain forms.", "How do I bake bread?"]
_FREE += ["Describe a city at night.", "Why do cats purr?", "What is a database?", "Plan a picnic.", "Who was Plato?"]
_RENAMING = """Rename the variable `rows` to `records` in this function, and give the whole function.

```python
def totals_by_town(path):
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    totals = {}
    for row in rows:
        town = row["town"].strip().title()
        totals[town] = totals.get(town, 0) + float(row["amount"])
    print(f"Read {len(rows)} lines from {path}")
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)
```"""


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


def in_layout(size, layout):
    import ultra_infer as ui

    model = load(size, weight_layout=layout)
    config = ui.GenerationConfig(max_new_tokens=48, temperature=0, ignore_eos=True, speculate=False)
    return lambda: model.predict(_FREE[0], config).stats.decode_tokens_per_second


def compare(work, measure, rivals, target, rounds):
    first, second = race(dict(enumerate(rivals)), rounds, seconds=None).values()
    report(work, measure, ratios(first, second), target, f"{median(first):.1f} and {median(second):.1f} tokens/s")


def main():
    texts = (
        ("fixing spelling", [misspelt()], ">= 2.8"),
        ("renaming in code", [_RENAMING], ">= 2.8"),
        ("free text", _FREE[:2], ">= 0.98"),
    )
    for size, rounds in ROUNDS_BY_SIZE.items():
        work = f"SmolLM2-{size}"
        for name, prompts, target in texts:
            rivals = (partial(decoding, size, prompts, speculate) for speculate in (True, False))
            compare(f"{work}, {name}", "speculation over plain decode", rivals, target, rounds)
        rivals = (partial(together, size, count) for count in (8, 1))
        compare(work, "eight sequences over one", rivals, ">= 4", rounds)
        rivals = (partial(in_layout, size, layout) for layout in ("cpu", "accelerator"))
        compare(f"{work} decode", "`weight_layout: cpu` over `accelerator`", rivals, ">= 1", rounds)
