"""Rules that keep some tokens from being picked, given those that an answer has so far."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from ultra_infer.ir.tensor import Array


class TokenRule(Protocol):
    """Changes the logits of one answer before each pick."""

    def apply(self, logits: Array) -> None:
        """Change one position's logits in place. Minus infinity forbids a token."""

    def accept(self, token: int) -> None:
        """Learn which token was picked."""


class MinimumLength:
    """Forbids the end-of-sequence tokens until the answer has `length` tokens."""

    def __init__(self, length: int, eos_tokens: Collection[int]) -> None:
        self._missing = length
        self._eos_tokens = list(eos_tokens)

    def apply(self, logits: Array) -> None:
        if self._missing > 0:
            logits[[token for token in self._eos_tokens if token < len(logits)]] = -np.inf

    def accept(self, token: int) -> None:
        self._missing -= 1


class NoRepeatedNgram:
    """Forbids a token that would complete a run of `size` tokens which the sequence has already."""

    def __init__(self, size: int, earlier_tokens: Sequence[int]) -> None:
        self._context_length = size - 1
        self._context: tuple[int, ...] = ()
        self._followers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for token in earlier_tokens:
            self.accept(token)

    def apply(self, logits: Array) -> None:
        logits[self._followers.get(self._context, [])] = -np.inf

    def accept(self, token: int) -> None:
        if len(self._context) < self._context_length:
            self._context = (*self._context, token)
            return
        if token >= 0:  # A negative one is a part of an image.
            self._followers[self._context].append(token)
        self._context = (*self._context, token)[1:]
