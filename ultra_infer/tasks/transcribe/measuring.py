"""How `tune` and `bench` judge a speech model."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ultra_infer.tasks.benchmark import Benchmark
from ultra_infer.tasks.tuning import Metric, Tally, Tuning

_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+(?:'\w+)?")
"""In Thai, Lao, Japanese and Chinese, which have no spaces, each character counts as a word."""


def word_errors(got: str, expected: str) -> Tally:
    """Return how many words must be changed, added or dropped to get the expected text, and how many that has.

    Letter case and punctuation do not count.
    """
    expected_words = _WORD.findall(expected.lower())
    return _edit_distance(_WORD.findall(got.lower()), expected_words), len(expected_words)


def _edit_distance(got: Sequence[str], expected: Sequence[str]) -> int:
    """Return Levenshtein's distance. Each pass gives the distances from one more word to every start of `expected`."""
    expected_words = np.array(expected, str)
    lengths = np.arange(len(expected) + 1)
    distances = lengths
    for word in got:
        by_dropping = distances + 1
        by_changing = distances[:-1] + (expected_words != word)
        best = np.concatenate([by_dropping[:1], np.minimum(by_dropping[1:], by_changing)])
        distances = np.minimum.accumulate(best - lengths) + lengths  # This allows for added words.
    return int(distances[-1])


class TranscriptionTuning(Tuning):
    """`tune` counts the words that differ from the reference's."""

    metric = Metric(description="the share of changed words", limit=0.02, unit="words", compare=word_errors)
    min_batches = 1

    def answer(self, task: Any, item: Any, hint: Any) -> str:
        return str(task.predict(item).text)


class TranscriptionBenchmark(Benchmark):
    """`bench` builds the model in each precision, and compares the logits of the first window."""

    reference_precision = "fp32"
    rebuilds_for_precision = True

    def precisions(self, supported: Collection[str], reference: str) -> list[str | None]:
        return ["fp32", "int8"]
