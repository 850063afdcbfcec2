"""What speculation, batching and a CPU's own layout of weights gain."""

import time
from functools import partial
from statistics import median

from generate import model_id
from harness import THREADS, alone, in_turns, race, ratios, report

ROUNDS_BY_SIZE = {"135M": 9, "360M": 5, "1.7B": 3}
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


def decode_rate(model, prompts, **settings):
    import ultra_infer as ui

    config = ui.GenerationConfig(temperature=0, **settings)
    runs = [model.predict(prompt, config).stats for prompt in prompts]
    seconds = sum(one.generated_tokens / one.decode_tokens_per_second for one in runs)
    return sum(one.generated_tokens for one in runs) / seconds


def rate_together(model, count):
    import ultra_infer as ui

    config = ui.GenerationConfig(max_new_tokens=96, temperature=0, ignore_eos=True, speculate=False)
    start = time.perf_counter()
    answers = model.batch_predict(_FREE[:count], config)
    return sum(len(one.tokens) for one in answers) / (time.perf_counter() - start)


def speculating_and_not(size, prompts, rounds):
    """Both sides use one loaded model, since two copies of it differ in speed by a few percent."""
    model = load(size)

    def rate(speculate):
        return decode_rate(model, prompts, max_new_tokens=110, speculate=speculate)

    rate(speculate=True)  # This warms the model up.
    return in_turns((True, False), rounds, lambda speculate, turn: rate(speculate))


def eight_and_one(size, rounds):
    model = load(size)
    rate_together(model, 8)  # This warms the model up.
    return in_turns((8, 1), rounds, lambda count, turn: rate_together(model, count))


def in_layout(size, layout):
    return partial(decode_rate, load(size, weight_layout=layout), _FREE[:1], max_new_tokens=48, ignore_eos=True)


def compare(work, measure, rates, target):
    first, second = rates.values()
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
            rates = alone(speculating_and_not, size, prompts, rounds)
            compare(f"{work}, {name}", "speculation over plain decode", rates, target)
        compare(work, "eight sequences over one", alone(eight_and_one, size, rounds), ">= 4")
        layouts = {layout: partial(in_layout, size, layout) for layout in ("cpu", "accelerator")}
        compare(f"{work} decode", "`weight_layout: cpu` over `accelerator`", race(layouts, rounds, None), ">= 1")
