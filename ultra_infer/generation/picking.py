"""The next tokens of a sequence: one for each step, or several where a draft proves right."""

import time
from collections.abc import Sequence

from ultra_infer.generation.constraint import Constraint
from ultra_infer.generation.sampler_graph import fetched_for, token_of
from ultra_infer.generation.sampling import Sampler
from ultra_infer.generation.sequence import TokenSequence
from ultra_infer.ir.tensor import Array

_USUAL_DRAFT = 7
_LONGEST_PAUSE = 32


class Drafter:
    """Guesses that the text goes on as it did the last time that it had these last three tokens."""

    def __init__(self, most: int) -> None:
        self._most, self._pause, self._waiting = most, 1, 0
        self._after: dict[tuple[int, ...], int] = {}
        self._indexed = 3

    def draft(self, tokens: Sequence[int], room: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._after[tuple(tokens[end - 3 : end])] = end
        self._indexed, self._waiting = max(len(tokens), 3), self._waiting - 1
        start = self._after.get(tuple(tokens[-3:])) if self._waiting < 0 else None
        draft = [] if start is None else list(tokens[start : start + min(self._most, room)])
        return draft if min(draft, default=0) >= 0 else []

    def missed(self, right: int) -> None:
        """A longer step costs more, so drafts that miss at once are tried ever less often."""
        self._pause = min(self._pause * 2, _LONGEST_PAUSE) if right == 0 else 1
        self._waiting = self._pause - 1


class Picker:
    """Each token is picked from its own logits, so a draft changes nothing but the speed."""

    def __init__(
        self,
        sequence: TokenSequence,
        sampler: Sampler,
        vocabulary: int,
        constraint: Constraint | None,
        steps: Sequence[str],
    ) -> None:
        self._sequence, self._sampler, self._vocabulary = sequence, sampler, vocabulary
        self._constraint, self._steps = constraint, steps
        most = _USUAL_DRAFT if sampler.config.speculate is True else int(sampler.config.speculate or 0)
        self._drafter = Drafter(most) if most and not steps else None
        self._draft: list[int] = []
        self._logits: list[Array] = []
        self._right = 0
        self.sampling_seconds = 0.0

    def next(self, room: int) -> int:
        """The token after the sequence's last. At most `room` more will be asked for after it."""
        sequence, start = self._sequence, time.perf_counter()
        settings = self._sampler.settings(self._vocabulary, self._constraint.allowed() if self._constraint else None)
        self.sampling_seconds += time.perf_counter() - start
        results: list[Array] = []
        if not self._logits:
            sequence.catch_up(len(sequence.tokens) - 1)
            if self._steps:
                results = sequence.step(sequence.tokens[-1:], fetched_for(self._sampler, self._steps), settings)
            else:
                # Among others, a step with a draft would have to run alone.
                drafter = None if sequence.cache.has_company() else self._drafter
                self._draft, self._right = drafter.draft(sequence.tokens, room) if drafter else [], 0
                self._logits = list(sequence.step([sequence.tokens[-1], *self._draft], ["logits"])[0][0])
        start = time.perf_counter()
        if results:
            token = token_of(results, self._sampler, settings, self._steps)
        else:
            token = self._sampler.pick(self._logits.pop(0), settings)
        self._sampler.accept([token])
        if self._draft and self._draft.pop(0) == token:
            self._right += 1
        elif self._logits and self._drafter:
            self._drafter.missed(self._right)
            self._draft, self._logits = [], []
        self.sampling_seconds += time.perf_counter() - start
        return token
