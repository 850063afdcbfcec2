"""Guesses at the next tokens, and a record of how often guesses of each kind have been right."""

from collections.abc import Sequence
from dataclasses import dataclass

_WEIGHT_OF_THE_PRIOR = 4
"""The prior chance counts as this many guesses."""
_MEMORY = 0.95
"""Each new guess of a kind leaves this share of the weight to the earlier ones."""


@dataclass(frozen=True)
class Guess:
    """A token that may come next, if the guesses before it are right."""

    token: int
    kind: int
    """How sure its source is. It is an index into that source's prior chances."""


class HitRates:
    """The chance that a guess of each kind is right. It starts at a prior, and follows what one answer shows."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._hits = [0.0] * len(priors)
        self._tries = [0.0] * len(priors)

    def chance(self, kind: int) -> float:
        """Return the chance that the next guess of this kind is right."""
        hits = self._hits[kind] + _WEIGHT_OF_THE_PRIOR * self._priors[kind]
        return hits / (self._tries[kind] + _WEIGHT_OF_THE_PRIOR)

    def learn(self, guesses: Sequence[Guess], tokens: Sequence[int]) -> None:
        """Compare guesses with the tokens that came. Nothing is known of those after the first wrong one."""
        for guess, token in zip(guesses, tokens, strict=False):
            self._hits[guess.kind] = _MEMORY * self._hits[guess.kind] + (guess.token == token)
            self._tries[guess.kind] = _MEMORY * self._tries[guess.kind] + 1
            if guess.token != token:
                return

    def fade(self, share: float) -> None:
        """Move every chance a little towards its prior, by forgetting this share of what was learnt."""
        self._hits = [hits * (1 - share) for hits in self._hits]
        self._tries = [tries * (1 - share) for tries in self._tries]
