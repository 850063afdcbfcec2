"""Measuring a language model on each backend and weight precision, each in a process of its own."""

import multiprocessing
import statistics
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ultra_infer.base.machine import peak_memory
from ultra_infer.base.progress import progress
from ultra_infer.deploy.loading import load
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.results import Stats
from ultra_infer.ir.tensor import Array
from ultra_infer.tools.bench import REFUSED, rivals

PROMPT_TOKENS = NEW_TOKENS = 128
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


@dataclass(frozen=True)
class TextMeasurement:
    backend: str
    precision: str
    load_seconds: float | None = None
    first_token_seconds: float | None = None
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    peak_memory_bytes: int | None = None
    kl: float | None = None
    """The mean over the passage's tokens, against fp32 on the best-ranked backend."""
    refused: str | None = None


def bench_text(source: str, overrides: Mapping[str, Any], prompt: Any, seconds: float) -> list[TextMeasurement]:
    """Without a prompt, it times 128 tokens of the passage. Either way, 128 tokens are generated."""
    ranked, baseline = rivals(source, overrides)
    with load(source, **{**overrides, "backend": baseline, "precision": "fp32"}) as model:
        tokens = model.tokenize(PASSAGE)[: model.context - 1]
        expected = model.logits(tokens)
    precisions = [overrides["precision"]] if overrides.get("precision") else ["fp32", "int8", "int4"]
    rows = []
    with progress("Measuring", len(ranked) * len(precisions)) as advance:
        for backend, precision in ((one.name, precision) for one in ranked for precision in precisions):
            chosen = {**overrides, "backend": backend, "precision": precision}
            try:
                load(source, **chosen).close()  # So that converting is not measured.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    row, logits = pool.submit(_measure, source, chosen, tokens, prompt, seconds).result()
                rows.append(replace(row, kl=kl_divergence(expected, logits)))
            except REFUSED as error:
                rows.append(TextMeasurement(backend, precision, refused=str(error)))
            advance(1)
    return rows


def kl_divergence(expected: Array, got: Array) -> float:
    """The mean over rows of logits, in nats."""

    def log_probabilities(logits: Array) -> Array:
        shifted = logits.astype(np.float64) - logits.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))

    pairs = zip(map(log_probabilities, expected), map(log_probabilities, got), strict=True)
    return statistics.fmean(max(np.exp(true) @ (true - other), 0) for true, other in pairs)


def _measure(
    source: str, overrides: dict[str, Any], tokens: list[int], prompt: Any, seconds: float
) -> tuple[TextMeasurement, Array]:
    config, runs, spent = (
        GenerationConfig(max_new_tokens=NEW_TOKENS, temperature=0, ignore_eos=True),
        list[Stats](),
        0.0,
    )
    with load(source, **overrides) as model:
        with peak_memory() as peak:
            model.warm_up()
            while not runs or spent < seconds:
                with model.session() as session:
                    runs.append(session.generate(prompt or [tokens[:PROMPT_TOKENS]], config).stats)
                spent += runs[-1].first_token_seconds + NEW_TOKENS / (runs[-1].decode_tokens_per_second or 1)
        names = ("load_seconds", "first_token_seconds", "prefill_tokens_per_second", "decode_tokens_per_second")
        load_seconds, first, prefill, decode = (statistics.median(getattr(run, name) for run in runs) for name in names)
        return TextMeasurement(
            model.backend_name, model.precision, load_seconds, first, prefill, decode, peak[0]
        ), model.logits(tokens)
