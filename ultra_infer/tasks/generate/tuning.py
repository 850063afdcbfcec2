"""How `tune` judges a language model: by the KL divergence along the reference's own answers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ultra_infer.generation.config import GenerationConfig
from ultra_infer.ir.tensor import Array
from ultra_infer.tasks.generate.benchmark import kl_divergence
from ultra_infer.tasks.generate.generator import TextGenerator
from ultra_infer.tasks.tuning import Metric, Switch, Tally, Tuning

ANSWER_TOKENS = 32
_LOWEST_LOGIT = -1e4
"""Logits are kept in float16, whose range this stays within."""


class ScoredAnswer(NamedTuple):
    """The reference's answer to a prompt, and one model's logits for each of its tokens."""

    tokens: list[int]
    logits: Array


def _compare_logits(got: ScoredAnswer, expected: ScoredAnswer) -> Tally:
    positions = len(got.logits)
    return kl_divergence(expected.logits, got.logits) * positions, positions


class GenerationTuning(Tuning):
    """A hint is the reference's answer, so that every candidate scores and generates as many tokens."""

    metric = Metric(
        description="the mean KL divergence",
        limit=0.01,
        unit="generated tokens",
        compare=_compare_logits,
        min_units=128,
    )
    max_items = 32  # The logits of every token are kept, and they are large.
    min_batches = 1

    def switches(self, items: Sequence[Any], throughput: bool, options: Mapping[str, Any]) -> list[Switch]:
        if throughput or "speculate" in options:
            return []
        return [Switch("speculate", lossy=False)]

    def prepare(self, task: TextGenerator) -> None:
        task.kept_sessions = 0  # A prompt that is timed again must be read again.
        task.warm_up()

    def answer(self, task: TextGenerator, item: Any, hint: list[int] | None) -> ScoredAnswer:
        tokens = hint
        if tokens is None:
            tokens = task.predict(item, GenerationConfig(max_new_tokens=ANSWER_TOKENS, temperature=0)).tokens
        logits = task.logits_after(item, tokens[:-1])
        shifted = logits - logits.max(axis=1, keepdims=True)
        return ScoredAnswer(tokens, shifted.clip(_LOWEST_LOGIT).astype(np.float16))

    def hint(self, reference_answer: ScoredAnswer) -> list[int]:
        return reference_answer.tokens

    def run(self, task: TextGenerator, items: Sequence[Any], hints: Sequence[list[int]], throughput: bool) -> None:
        configs = [
            GenerationConfig(max_new_tokens=max(len(tokens), 1), temperature=0, ignore_eos=True) for tokens in hints
        ]
        if throughput:
            task.batch_predict(items, configs)
            return
        for item, config in zip(items, configs, strict=True):
            task.predict(item, config)
