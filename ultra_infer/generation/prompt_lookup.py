"""Guessing the next tokens from repeats in the text so far, with no second model."""

from collections.abc import Sequence

from ultra_infer.generation.guesses import Guess

PRIOR_CHANCES = (0.7, 0.1, 0.2, 0.4, 0.55, 0.7, 0.8, 0.85, 0.93)
"""The chance of a guess by its kind, which is how many tokens before it match those at its source, or `_RESUMED`."""

_RESUMED = 0
"""The kind of a guess that takes up a long quotation again, just after the answer has departed from it."""
_LONGEST_MATCH = len(PRIOR_CHANCES) - 1
_NGRAM_SIZES = (3, 2)
_LONGEST_DEPARTURE = 6
_QUOTATION_WINDOW = 24
"""For this many tokens after a long match, its quotation may be taken up again."""


class PromptLookup:
    """Guesses that one text will go on as it did the last time that its last tokens occurred."""

    def __init__(self) -> None:
        self._continuations: dict[tuple[int, ...], int] = {}
        """For each n-gram, the index of the token that followed its latest occurrence."""
        self._indexed_length = 0
        self._quotation: tuple[int, int] | None = None
        """Where the last long match had got to at its source, and in the text."""

    def guess(self, tokens: Sequence[int], count: int) -> list[Guess]:
        """Return at most `count` guesses. `tokens` must start with those of the last call."""
        self._index(tokens)
        source, matched = self._best_source(tokens)
        if matched == _LONGEST_MATCH:
            self._quotation = (source, len(tokens))

        resumes_quotation = self._resumes_quotation(source, len(tokens))
        guesses = []
        for offset, token in enumerate(tokens[source : source + count]):
            if token < 0:  # It is a part of an image.
                break
            kind = min(matched + offset, _LONGEST_MATCH)
            if resumes_quotation and kind < _LONGEST_MATCH:
                kind = _RESUMED if offset == 0 else _LONGEST_MATCH
            guesses.append(Guess(token, kind))
        return guesses

    def _best_source(self, tokens: Sequence[int]) -> tuple[int, int]:
        """Return the index of the token to guess, and how many before it match. With none, that is the text's end."""
        sources = [self._continuations.get(tuple(tokens[-size:])) for size in _NGRAM_SIZES]
        if self._quotation is not None:
            source, end = self._quotation
            # The quotation may go on where it was left, or have gone on through a whole draft.
            tokens_since = len(tokens) - end
            search_end = source + tokens_since + _LONGEST_DEPARTURE
            search_start = max(source + 1, search_end - _QUOTATION_WINDOW)
            sources += range(search_start, search_end)

        best = (len(tokens), 0)
        for candidate in sources:
            if candidate is not None and candidate < len(tokens):
                matched = _matching_length(tokens, candidate)
                if matched > best[1]:
                    best = (candidate, matched)
        return best

    def _resumes_quotation(self, source: int, end: int) -> bool:
        if self._quotation is None:
            return False
        quoted_source, quoted_end = self._quotation
        drift = (source - quoted_source) - (end - quoted_end)
        return abs(drift) <= _LONGEST_DEPARTURE // 2 and end - quoted_end <= _QUOTATION_WINDOW

    def _index(self, tokens: Sequence[int]) -> None:
        """Record the n-grams that have gained a following token since the last call."""
        for size in _NGRAM_SIZES:
            for end in range(max(self._indexed_length, size), len(tokens)):
                self._continuations[tuple(tokens[end - size : end])] = end
        self._indexed_length = len(tokens)


def _matching_length(tokens: Sequence[int], source: int) -> int:
    """Return how many tokens before the index `source` are the same as the text's last ones."""
    length = 0
    while length < min(source, _LONGEST_MATCH) and tokens[source - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
