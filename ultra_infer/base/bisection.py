"""A search for the shortest run of items that shows a fault."""

from collections.abc import Callable
from typing import TypeVar

Failure = TypeVar("Failure")


def shortest_failure(longest: int, attempt: Callable[[int], Failure | None]) -> Failure | None:
    """Return what `attempt` gives for the shortest length, from 1 to `longest`, at which it does not give None.

    The length doubles until an attempt fails, and is then bisected. So a short failure takes only short attempts.
    """
    passing = 0
    failing = min(1, longest)
    while (failure := attempt(failing)) is None:
        if failing == longest:
            return None
        passing = failing
        failing = min(2 * failing, longest)

    while failing - passing > 1:
        middle = (passing + failing) // 2
        shorter_failure = attempt(middle)
        if shorter_failure is None:
            passing = middle
        else:
            failing = middle
            failure = shorter_failure
    return failure
