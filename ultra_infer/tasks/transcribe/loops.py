"""Noticing that a speech model has got stuck, and says the same words over and over."""

import zlib
from collections.abc import Sequence

_MAX_COMPRESSION_RATIO = 2.4
"""Ordinary text compresses less than this."""
_MAX_BYTES_PER_SECOND = 30
"""Nobody speaks this fast for long, so a repetitive text that is longer does not come from the recording."""
_REPEATS_OF_A_LOOP = 3


def compression_ratio(text: str) -> float:
    """Return how many times as long a text is as its compressed form."""
    data = text.encode()
    return len(data) / len(zlib.compress(data))


def is_loop(text: str, has_ended: bool, seconds_of_speech: float) -> bool:
    """Return whether a window's text is a loop. A speaker may repeat things too, but at a human pace."""
    is_too_long = not has_ended or len(text.encode()) > _MAX_BYTES_PER_SECOND * seconds_of_speech
    return is_too_long and compression_ratio(text) > _MAX_COMPRESSION_RATIO


def without_repeats(tokens: Sequence[int]) -> list[int]:
    """Return the tokens with each run that comes three or more times in a row left there once."""
    kept: list[int] = []
    position = 0
    while position < len(tokens):
        period, repeats = _run_at(tokens, position)
        kept += tokens[position : position + period]
        position += period * repeats
        if repeats > 1 and list(tokens[position:]) == kept[-period:][: len(tokens) - position]:
            break  # The rest is the start of one more repeat.
    return kept


def _run_at(tokens: Sequence[int], start: int) -> tuple[int, int]:
    """Return the length of the shortest run that loops from `start` on, and how often it comes. Else return 1 and 1."""
    for period in range(1, (len(tokens) - start) // _REPEATS_OF_A_LOOP + 1):
        run = tokens[start : start + period]
        repeats = 1
        while tokens[start + repeats * period : start + (repeats + 1) * period] == run:
            repeats += 1
        if repeats >= _REPEATS_OF_A_LOOP:
            return period, repeats
    return 1, 1
