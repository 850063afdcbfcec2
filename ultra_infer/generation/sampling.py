"""The sampler chain on the host. sampler_graph.py does the same arithmetic, in the same types."""

import copy
from collections.abc import Iterable
from typing import Self

import numpy as np

from ultra_infer.base.errors import ConfigError, InferenceError
from ultra_infer.generation.config import GenerationConfig, GenerationFields, with_defaults
from ultra_infer.ir.tensor import Array

STEPS = ("top_k", "top_p", "min_p", "draw")
"""What follows the mask, the bias and the penalty. The temperature belongs to the draw."""
_COLDEST = 1e-6


class Sampler:
    """Picks tokens from logits. Each pick takes one number from its seeded generator, on whichever side it is made."""

    def __init__(self, config: GenerationConfig | None = None) -> None:
        self.config = (config or GenerationConfig()).over(with_defaults(GenerationFields(), {}))
        self.reset()

    def reset(self) -> None:
        """Back to the seed, and to having seen no token."""
        self._random = np.random.default_rng(None if self.config.seed is None else self.config.seed % 2**64)
        self._seen: set[int] = set()

    def clone(self) -> Self:
        """One that goes on from here exactly as this one will."""
        twin = copy.copy(self)
        twin._random, twin._seen = copy.deepcopy(self._random), set(self._seen)
        return twin

    def accept(self, tokens: Iterable[int]) -> None:
        """Makes tokens count for the repetition penalty."""
        self._seen.update(token for token in tokens if token >= 0)

    def sample(self, logits: Array, allowed: Array | None = None) -> int:
        """Picks a token, and accepts it. `allowed` is a mask over the vocabulary."""
        token = self.pick(logits, self.settings(len(logits), allowed))
        self.accept([token])
        return token

    def settings(self, vocabulary: int, allowed: Array | None = None) -> dict[str, Array]:
        """The chain's inputs for one pick. The two that span the vocabulary have one column while they do nothing."""
        config = self.config
        bias = np.zeros(vocabulary if config.logit_bias else 1, np.float32)
        for token, value in (config.logit_bias or {}).items():
            if token >= vocabulary:
                raise ConfigError(f"logit_bias has the token {token}, and the vocabulary has {vocabulary}")
            bias[token] = max(value, -np.inf if value < -1e30 else value)
        penalised = config.repetition_penalty != 1 and self._seen
        penalty = np.ones(vocabulary if penalised else 1, np.float32)
        if penalised:
            penalty[list(self._seen)] = config.repetition_penalty
        temperature = config.temperature or 0.0
        greedy = temperature <= 0 and config.sampler is None
        numbers = {
            "top_p": 2.0 if config.top_p == 1 else config.top_p,  # Rounding must not drop the tail.
            "min_p": config.min_p,
            "temperature": max(temperature, _COLDEST),
            "uniform": self._random.random(dtype=np.float32),
        }
        return {
            "bias": (bias if allowed is None else np.where(allowed, bias, np.float32(-np.inf)))[None],
            "penalty": penalty[None],
            "top_k": np.array([1 if greedy else min(config.top_k or vocabulary, vocabulary)], np.int64),
            **{name: np.array([value], np.float32) for name, value in numbers.items()},
        }

    def pick(self, logits: Array, settings: dict[str, Array]) -> int:
        scores, (bias,), (penalty,) = np.asarray(logits, np.float32), settings["bias"], settings["penalty"]
        if len(bias) > 1:
            scores = scores + bias
        if len(penalty) > 1:
            scores = np.where(scores < 0, scores * penalty, scores / penalty)
        check_best(scores.max())
        count = int(settings["top_k"][0])
        if count == 1 and self.config.sampler is None:
            return int(scores.argmax())
        ids = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        return self.finish(ids, scores[ids], count, settings, STEPS[1:])

    def finish(self, ids: Array, scores: Array, count: int, settings: dict[str, Array], steps: Iterable[str]) -> int:
        """Runs the rest of the chain on the best `count` of these. Of equal scores, the lower id is the better."""
        order = np.argsort(-scores, kind="stable")[:count]
        ids, scores = ids[order], scores[order]
        weights = np.exp(scores - scores[0])
        kept = scores > -np.inf
        if "top_p" in steps:
            sums = np.cumsum(weights)
            kept &= sums - weights < settings["top_p"] * sums[-1]
        if "min_p" in steps:
            kept &= weights >= settings["min_p"]
        count = max(int(kept.sum()), 1)
        if self.config.sampler:
            chosen = self.config.sampler(ids[:count].astype(np.int64), scores[:count])
            if not isinstance(chosen, int | np.integer) or chosen not in ids[:count]:
                raise ConfigError(f"the sampler must return one of the candidates' ids, got {chosen!r}")
            return int(chosen)
        with np.errstate(over="ignore"):
            sums = np.cumsum(np.exp((scores[:count] - scores[0]) / settings["temperature"]))
        return int(ids[min(int(np.sum(sums <= settings["uniform"] * sums[-1])), count - 1)])


def check_best(score: float) -> None:
    if not np.isfinite(score):
        raise InferenceError(f"no token can be picked: the best logit is {score}. Check `logit_bias` and `precision`.")
