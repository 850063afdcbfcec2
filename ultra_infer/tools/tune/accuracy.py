"""How far a candidate's answers are from the reference's, in each task's own terms."""

import difflib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ultra_infer.generation.config import GenerationConfig
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.agreement import relative_error
from ultra_infer.tasks.detect.task import Detections, overlap
from ultra_infer.tasks.generate.benchmark import kl_divergence

ANSWER_TOKENS = 32
_SURE = 0.5
_MAP_SIDE = 256

Tally = tuple[float, float]
"""One input's error, summed over its units, and the number of those."""


@dataclass(frozen=True)
class Gate:
    what: str
    limit: float
    unit: str
    compare: Callable[[Any, Any], Tally]
    """Of a candidate's answer, and the reference's."""
    answer: Callable[[Any, Any, Any], Any] = lambda task, item, expected: task.predict(item)
    enough: int | None = None
    """Units. Without it, so many that one wrong one stays within the limit."""
    worst: bool = False
    """The error is the worst input's, and not the mean over units."""
    counted: bool = False
    """Wrong units are rare events, and among several candidates one passes by luck unless a margin is added."""

    def error(self, tallies: Sequence[Tally]) -> float:
        if self.worst:
            return max(error for error, _ in tallies)
        total = sum(error for error, _ in tallies)
        return (total + math.sqrt(total) * self.counted) / max(sum(units for _, units in tallies), 1)

    def needed(self) -> int:
        return self.enough or math.ceil(1 / max(self.limit, 1e-3))


def _labels(got: Any, expected: Any) -> Tally:
    """Where the model is unsure, any rounding changes the label."""
    sure = expected.scores[0] > _SURE
    same = got.label_ids[0] == expected.label_ids[0]
    if len(expected.scores) == 1:  # With one output, the answer is the side that its score falls on.
        return float((got.scores[0] > _SURE) != sure), 1
    return float(sure and not same), sure


def _boxes(got: Detections, expected: Detections) -> Tally:
    """Each box is paired with the best one left of its class. One without a partner has no overlap."""
    boxes, ids = np.reshape(got.boxes, (-1, 4)), np.array(got.label_ids)
    shared, pairs = 0.0, 0
    for box, label in zip(expected.boxes, expected.label_ids, strict=True):
        overlaps = overlap(np.array(box), boxes) * (ids == label)
        if overlaps.max(initial=0) > 0:
            shared, pairs, ids[overlaps.argmax()] = shared + overlaps.max(), pairs + 1, -1
    count = len(got.boxes) + len(expected.boxes) - pairs
    return max(count - shared, 0), count


def _label_map(task: Any, item: Any, expected: Any) -> Array:
    whole = task.predict(item).label_map
    step = math.ceil(max(whole.shape) / _MAP_SIDE)
    return np.array(whole[::step, ::step])


def _characters(got: Any, expected: Any) -> Tally:
    edits = difflib.SequenceMatcher(None, str(expected), str(got), autojunk=False).get_opcodes()
    return sum(max(b - a, d - c) for kind, a, b, c, d in edits if kind != "equal"), len(str(expected))


def _cosine(got: Array, expected: Array) -> Tally:
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    return float(np.maximum(1 - got @ expected / (np.linalg.norm(got) * np.linalg.norm(expected) or 1), 0)), 1


def _scored_answer(task: Any, item: Any, expected: Any) -> tuple[list[int], Array]:
    """The reference's answer, and this model's logits along it."""
    greedy = GenerationConfig(max_new_tokens=ANSWER_TOKENS, temperature=0)
    tokens = expected[0] if expected else task.predict(item, greedy).tokens
    logits = task.logits_after(item, tokens[:-1])
    return tokens, (logits - logits.max(1, keepdims=True)).clip(-1e4).astype(np.float16)


def _picture(task: Any, item: Any, expected: Any) -> Array:
    return np.asarray(task.predict(item, seed=0), np.int16)


_ARRAYS = Gate(
    "the largest difference over the largest value",
    0.01,
    "inputs",
    lambda got, expected: (relative_error(list(got.values()), list(expected.values())), 1),
    enough=8,
    worst=True,
)
GATES = {
    "tensor": _ARRAYS,
    "chain": _ARRAYS,
    "classify": Gate(
        "the share of changed labels, plus its standard error",
        0.02,
        f"pictures that score above {_SURE}",
        _labels,
        counted=True,
    ),
    "detect": Gate("1 minus the boxes' mean overlap", 0.05, "boxes", _boxes),
    "segment": Gate(
        "the share of changed pixels", 0.01, "pictures", lambda a, b: (float(np.mean(a != b)), 1), _label_map, 8
    ),
    "ocr": Gate("the share of changed characters", 0.002, "characters", _characters),
    "embed": Gate("1 minus the lowest cosine", 0.002, "texts", _cosine, enough=16, worst=True),
    "generate": Gate(
        "the mean KL divergence",
        0.01,
        "generated tokens",
        lambda got, expected: (kl_divergence(expected[1], got[1]) * len(got[1]), len(got[1])),
        _scored_answer,
        128,
    ),
    "diffuse": Gate(
        "the mean change of a pixel, out of 1",
        0.01,
        "pictures",
        lambda got, expected: (float(np.abs(got - expected).mean()) / 255, 1),
        _picture,
        4,
    ),
}
