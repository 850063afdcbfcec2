"""What it costs a decoder to check a draft, as measured while it runs. That differs by engine, precision and device."""

from collections import deque
from statistics import median, median_low

_KEPT_SAMPLES = 5
_ASSUMED_COST_OF_A_TOKEN = 0.1
"""Until a length has been measured, each further token is taken to add this share of a plain step.

It is on the low side, so that longer drafts get tried.
"""
_STEPS_UNTIL_FORGOTTEN = 256
"""A length that seemed too dear is never tried again while its samples last, and those may have been noise."""


class StepCosts:
    """The times of a decoder's recent steps of one sequence. A cost is a multiple of a plain step, of one token."""

    def __init__(self) -> None:
        self._plain_seconds: deque[float] = deque(maxlen=_KEPT_SAMPLES)
        self._samples: dict[int, deque[float]] = {}
        """The recent costs of each length of draft."""
        self._last_measured: dict[int, int] = {}
        self._steps = 0

    def record(self, draft_length: int, seconds: float) -> None:
        """Learn how long a step took. A plain step has a draft of no tokens."""
        self._steps += 1
        if draft_length == 0:
            self._plain_seconds.append(seconds)
        elif self._plain_seconds:
            samples = self._samples.setdefault(draft_length, deque(maxlen=_KEPT_SAMPLES))
            samples.append(self.in_steps(seconds))
            self._last_measured[draft_length] = self._steps

        for length, step in list(self._last_measured.items()):
            if self._steps - step > _STEPS_UNTIL_FORGOTTEN:
                del self._samples[length], self._last_measured[length]

    def in_steps(self, seconds: float) -> float:
        """Return a time as a multiple of a plain step's. It is 0 until one has been measured."""
        return seconds / median(self._plain_seconds) if self._plain_seconds else 0.0

    def up_to(self, longest: int) -> list[float]:
        """Return the cost of a step with a draft of each length from 0 to `longest`."""
        costs = [1.0]
        growth = _ASSUMED_COST_OF_A_TOKEN
        for length in range(1, longest + 1):
            if len(self._samples.get(length, ())) < 2:
                costs.append(costs[-1] + growth)
                continue
            # Noise only ever adds time, and so does an engine's first step of a new size.
            costs.append(max(median_low(self._samples[length]), 1.0))
            growth = max((costs[-1] - 1) / length, 0.0)
        return costs
