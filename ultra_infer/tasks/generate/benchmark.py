"""How `bench` measures a language model: tokens a second, and the KL divergence from fp32."""

import statistics
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ultra_infer.base.machine import peak_memory
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.results import Stats
from ultra_infer.ir.tensor import Array
from ultra_infer.tasks.benchmark import Benchmark, Measurement
from ultra_infer.tasks.generate.generator import TextGenerator

PROMPT_TOKENS = 128
NEW_TOKENS = 128
PASSAGE = (
    "The town stands where two rivers meet, and for most of its history it lived from the trade that they carried. "
    "Timber came down from the hills in spring, when the water was high, and salt went up again in the autumn. "
    "The railway changed all that within a few years. The boatmen sold their barges, the warehouses along the quay "
    "were turned into workshops, and a new quarter of brick houses grew up around the station. People who had never "
    "been further than the next market could now reach the capital in a day, and many of the young did not come back. "
    "Those who stayed built a school, a library and a small hospital, all of which are still in use. "
    "A flood in the following winter destroyed the old wooden bridge, and the council argued for three years about "
    "what should replace it. Some wanted stone, because it would last; others wanted iron, because it was cheap and "
    "quick to put up. In the end the engineer persuaded them to use both, and the result is the bridge that visitors "
    "photograph today. From the middle of it you can see the difference between the rivers: one is clear and cold, "
    "the other brown with the soil of the plain, and they run side by side for almost a mile before they mix. "
    "Scientists explain that the two differ in temperature and in density, so that the heavier water slides beneath "
    "the lighter. The children of the town have a simpler explanation, which is that the rivers once quarrelled."
)
"""What the KL divergence is measured on."""

_TIMED_STATS = ("load_seconds", "first_token_seconds", "prefill_tokens_per_second", "decode_tokens_per_second")


def kl_divergence(expected: Array, got: Array) -> float:
    """Return the mean KL divergence between two sets of logits, over their rows, in nats."""
    divergences = []
    for expected_row, got_row in zip(expected, got, strict=True):
        log_p = _log_softmax(expected_row)
        log_q = _log_softmax(got_row)
        divergences.append(max(np.exp(log_p) @ (log_p - log_q), 0))
    return statistics.fmean(divergences)


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


class GenerationBenchmark(Benchmark):
    """Generates 128 tokens after the user's prompt, or after 128 tokens of the passage. The probe is the passage."""

    figures = (*_TIMED_STATS, "peak_memory_bytes", "kl")
    reference_precision = "fp32"
    rebuilds_for_precision = True

    def precisions(self, supported: Collection[str], reference: str) -> list[str | None]:
        return ["fp32", "int8", "int4"]

    def default_item(self, task: TextGenerator) -> Any:
        return [self.probe(task, None)[:PROMPT_TOKENS]]

    def probe(self, reference: TextGenerator, item: Any) -> list[int]:
        return reference.tokenize(PASSAGE)[: reference.context - 1]

    def outputs(self, task: TextGenerator, probe: list[int]) -> list[Array]:
        return [task.logits(probe)]

    def errors(self, outputs: list[Array], expected: list[Array]) -> dict[str, float]:
        return {"kl": kl_divergence(expected[0], outputs[0])}

    def measure(self, load: Callable[[], Any], item: Any, probe: list[int], seconds: float) -> Measurement:
        with load() as model:
            with peak_memory() as peak:
                model.warm_up()
                runs = _generate_for(model, item, seconds)
            figures = {name: statistics.median(getattr(run, name) for run in runs) for name in _TIMED_STATS}
            figures["peak_memory_bytes"] = peak[0]
            return Measurement(model.backend_name, model.precision, figures, self.outputs(model, probe))


def _generate_for(model: TextGenerator, prompt: Any, seconds: float) -> list[Stats]:
    """Generate for about this long, and at least once. Each run reads the whole prompt."""
    model.kept_sessions = 0
    config = GenerationConfig(max_new_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
    runs: list[Stats] = []
    spent = 0.0
    while not runs or spent < seconds:
        stats = model.stream_continuation(prompt, config).finish().stats
        runs.append(stats)
        spent += stats.first_token_seconds + NEW_TOKENS / (stats.decode_tokens_per_second or 1)
    return runs
