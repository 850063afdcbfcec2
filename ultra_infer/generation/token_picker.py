"""Choosing the tokens of one answer: sampling under a constraint, drafting ahead, and scoring what was chosen."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ultra_infer.generation.constraint import Constraint
from ultra_infer.generation.device_sampler import DeviceSampler, Settings
from ultra_infer.generation.logprobs import Logprobs, logprobs_of
from ultra_infer.generation.prefix_cache import CacheOwner
from ultra_infer.generation.sampling import Sampler
from ultra_infer.generation.speculation import Drafter
from ultra_infer.generation.token_rules import TokenRule
from ultra_infer.ir.tensor import Array


@dataclass(frozen=True)
class PickedToken:
    """A token's id, with its log probabilities if the config asks for them."""

    id: int
    logprobs: Logprobs | None = None


@dataclass(frozen=True)
class ForcedTokens:
    """The tokens that a checkpoint puts at the start of every answer, and at the end of one that runs out of room."""

    first: int | None = None
    last: int | None = None


class TokenPicker:
    """Picks the tokens of one generation.

    Each token is sampled from its own logits, whether or not it was drafted, so a draft changes nothing but the speed.
    """

    def __init__(
        self,
        sampler: Sampler,
        vocabulary_size: int,
        eos_tokens: Collection[int],
        constraint: Constraint | None,
        device_sampler: DeviceSampler | None,
        rules: Sequence[TokenRule] = (),
        forced: ForcedTokens | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        """Without a `device_sampler`, the host picks every token. Only the host applies `rules` and `forced`."""
        self._rules = rules
        self._forced = forced or ForcedTokens()
        self._is_at_start = True
        self.eos_tokens = eos_tokens
        self.device_sampler = device_sampler
        self.calls_user_code = sampler.config.sampler is not None
        self.sampling_seconds = 0.0
        """The time spent on the host so far, outside the decoder."""

        self._sampler = sampler
        self._vocabulary_size = vocabulary_size
        self._constraint = constraint
        self._drafter = drafter
        self._next_settings: Settings | None = None

    def settings(self) -> Settings:
        """Return the settings of the next pick. They have its random number, so a repeated step gets the same ones."""
        if self._next_settings is None:
            with self._timed():
                allowed = self._constraint.allowed_tokens() if self._constraint else None
                self._next_settings = self._sampler.settings(self._vocabulary_size, allowed)
        return self._next_settings

    def pick(self, logits: Array, is_last: bool = False) -> PickedToken:
        """Return the token that follows from one position's logits. It is not accepted.

        `is_last` says that the answer has no room for another token after it.
        """
        settings = self.settings()
        alternatives = self._sampler.config.logprobs
        with self._timed():
            token = self._forced_token(is_last)
            if token is None:
                token = self._sampler.pick(self._with_rules(logits), settings)
            return PickedToken(token, None if alternatives is None else logprobs_of(token, logits, alternatives))

    def accept(self, token: int) -> bool:
        """Add a token to the answer, and return whether the answer ends with it."""
        self._next_settings = None
        was_forced = self._is_at_start and self._forced.first is not None
        self._is_at_start = False
        if token in self.eos_tokens:
            return True
        self._sampler.accept([token], generated=True)
        for rule in self._rules:
            rule.accept(token)
        if self._constraint is None or was_forced:
            return False
        self._constraint.accept(token)
        return self._constraint.is_complete

    def draft(self, tokens: Sequence[int], room: int, owner: CacheOwner) -> list[int]:
        """Return at most `room` tokens that may follow the owner's `tokens`. The list is empty if none is worth it."""
        return self._drafter.draft(tokens, room, owner, self._sampler) if self._drafter else []

    @property
    def forces_the_end(self) -> bool:
        """Whether an answer that runs out of room gets an end-of-sequence token as its last."""
        return self._forced.last is not None

    def _forced_token(self, is_last: bool) -> int | None:
        if is_last and self.forces_the_end:
            return self._forced.last
        return self._forced.first if self._is_at_start else None

    def _with_rules(self, logits: Array) -> Array:
        if not self._rules:
            return logits
        changed = logits.astype(np.float32)
        for rule in self._rules:
            rule.apply(changed)
        return changed

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.sampling_seconds += time.perf_counter() - start
