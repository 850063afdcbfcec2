"""A small language model that guesses the next tokens of a large one, with which it shares its vocabulary."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from ultra_infer.generation.decoder_signature import LOGITS, PREFILL_CHUNK, DecoderSignature
from ultra_infer.generation.guesses import Guess
from ultra_infer.generation.prefix_cache import CacheLimits, CacheOwner, PrefixCache, PrefixEntry
from ultra_infer.generation.sampling import Sampler
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.runtime import Runtime

DRAFT = "draft"
"""The role of its graph."""

PRIOR_CHANCES = (0.3, 0.45, 0.65, 0.8, 0.95)
"""The chance that a guess is right if the draft model gives it a probability of 0 to 0.2, 0.2 to 0.4, and so on."""

_SLOTS = 64
_KEPT_TIMINGS = 9


class DraftModel:
    """The draft model's KV caches. Only the thread that runs the scheduler's turn may use them."""

    def __init__(
        self, runtime: Runtime, signature: DecoderSignature, limits: CacheLimits, vocabulary_size: int
    ) -> None:
        """`vocabulary_size` is that of the large model, whose output layer may be padded to another size."""
        self._state = runtime.new_state(signature.state_spec, _SLOTS)
        self._cache = PrefixCache(self._state, _SLOTS, limits)
        self._signature = signature
        self._vocabulary_size = vocabulary_size
        self._recent_seconds: deque[float] = deque(maxlen=_KEPT_TIMINGS)

    @property
    def seconds_per_guess(self) -> float:
        """How long a guess has taken lately, or 0 before the first."""
        return median(self._recent_seconds) if self._recent_seconds else 0.0

    def guess(self, owner: CacheOwner, tokens: Sequence[int], sampler: Sampler) -> Iterator[Guess]:
        """Yield guesses at what follows a sequence, each computed when it is asked for.

        `sampler` is a clone of the answer's, so it draws the random numbers that the large model is about to get.
        That makes both pick alike far more often. A long prompt is read over several calls, which yield nothing.
        """
        known_tokens = range(self._signature.vocabulary_size)
        text = [token for token in tokens if token in known_tokens]  # The draft model sees no images.
        if not text:
            return
        entry = self._cache.attach(owner, text[:-1], [owner])
        self._cache.make_room([owner], len(text))
        unread = text[len(entry.tokens) :]
        if len(unread) > PREFILL_CHUNK:
            self._read(entry, unread[:PREFILL_CHUNK])
            return

        while True:
            start = time.perf_counter()
            guess = _pick(self._read(entry, unread), sampler)
            if len(unread) <= 2:  # Catching up with a longer text says nothing of the next guess.
                self._recent_seconds.append(time.perf_counter() - start)
            yield guess
            if guess.token not in known_tokens:
                return
            unread = [guess.token]

    def drop_unwanted(self) -> None:
        """Free the caches that nobody wants any more."""
        self._cache.drop_unwanted()

    def _read(self, entry: PrefixEntry, tokens: list[int]) -> Array:
        """Add tokens to a cache, and return the last one's logits over the large model's vocabulary."""
        inputs = self._signature.step_inputs(tokens, len(entry.tokens), first_logit=len(tokens) - 1)
        (all_logits,) = self._state.step(inputs, [entry.slot], [LOGITS])
        entry.tokens += tokens
        logits = all_logits[0, -1, : self._vocabulary_size].astype(np.float32, copy=False)
        missing = self._vocabulary_size - len(logits)
        return np.pad(logits, (0, missing), constant_values=-np.inf) if missing else logits


def _pick(logits: Array, sampler: Sampler) -> Guess:
    """Pick as the answer's sampler would. The best token stands in for the choice of a user's own function."""
    token = int(logits.argmax()) if sampler.config.sampler else sampler.sample(logits)
    weights = np.exp(logits - logits.max())
    probability = float(weights[token] / weights.sum())
    return Guess(token, min(int(probability * len(PRIOR_CHANCES)), len(PRIOR_CHANCES) - 1))
