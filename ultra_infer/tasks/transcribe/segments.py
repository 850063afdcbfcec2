"""Cutting a window's tokens into segments at the times among them."""

import itertools
from dataclasses import dataclass

_FRAMES_PER_TIMESTAMP = 2


@dataclass(frozen=True)
class TimedTokens:
    """A segment's tokens, with its start and end in frames from the window's start."""

    tokens: list[int]
    start: int
    end: int


def split_window(tokens: list[int], first_timestamp: int, frame_count: int) -> tuple[list[TimedTokens], int]:
    """Return the complete segments of a window of `frame_count` frames, and the frame at which the next one starts.

    Two times in a row end one segment and begin another. If that one is not ended, the window's end has cut it off.
    It is then left out, and the next window starts there.
    """

    def frame_of(token: int) -> int:
        return (token - first_timestamp) * _FRAMES_PER_TIMESTAMP

    is_time = [token >= first_timestamp for token in tokens]
    borders = [index for index in range(1, len(tokens)) if is_time[index - 1] and is_time[index]]
    has_ended_last_segment = is_time[-2:] == [False, True]
    if has_ended_last_segment and is_time[0]:
        borders.append(len(tokens))
    if not borders or not is_time[0]:
        start = frame_of(tokens[0]) if is_time[:1] == [True] else 0
        return [TimedTokens(tokens, start, frame_count)], frame_count

    segments = [
        TimedTokens(tokens[first:end], frame_of(tokens[first]), frame_of(tokens[end - 1]))
        for first, end in itertools.pairwise([0, *borders])
    ]
    return segments, frame_count if has_ended_last_segment else max(segments[-1].end, _FRAMES_PER_TIMESTAMP)
