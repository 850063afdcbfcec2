"""`CheckSchedule`, which knows whether a runtime still owes its first check, and draws the later ones."""

import random
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from ultra_infer.ir.tensor import Array, dtype_kind

Route: TypeAlias = Literal["calls", "steps"]
"""The two ways to an answer. An engine may run a state's steps by other code than plain calls, so each is checked."""

ROUTES: tuple[Route, ...] = ("calls", "steps")

_MAX_WEAK_CHECKS = 3
_MAX_WEAK_ANSWERS = 1000
"""After this many, the runtime stops waiting for a better answer, since calls run one at a time while it waits."""
_MAX_FAILED_CHECKS = 3


class CheckSchedule:
    """A route is pending until an answer that shows something has been checked.

    A weak answer, such as that of a warm-up, does not end the wait. Only the first few of those are checked.
    """

    def __init__(self, share: float = 0.0, *, is_on: bool = True) -> None:
        self.share = share
        """The share of answers that are checked beside the first."""
        self._settled: set[str] = set()
        self._abandoned: set[str] = set() if is_on else set(ROUTES)
        self._weak_checks: Counter[str] = Counter()
        self._weak_answers: Counter[str] = Counter()
        self._failed_checks = 0
        self._random = random.Random()

    def is_pending(self, route: Route) -> bool:
        """Return whether the next answer on this route may have to wait for a check."""
        return route not in self._settled and route not in self._abandoned

    def draw(self) -> bool:
        """Return whether to check an answer, whatever is pending."""
        return self._random.random() < self.share

    def is_due(self, route: Route, is_weak: bool) -> bool:
        """Count an answer, and return whether it must be checked as one of the first."""
        if not self.is_pending(route):
            return False
        if not is_weak or self._weak_checks[route] < _MAX_WEAK_CHECKS:
            return True
        self._weak_answers[route] += 1
        if self._weak_answers[route] >= _MAX_WEAK_ANSWERS:
            self._abandoned.add(route)
        return False

    def record_check(self, route: Route, is_weak: bool) -> None:
        """Note that an answer has been compared with a judge's."""
        self._failed_checks = 0
        if is_weak:
            self._weak_checks[route] = min(self._weak_checks[route] + 1, _MAX_WEAK_CHECKS)
        else:
            self._settled.add(route)

    def record_failed_check(self) -> None:
        """Note that no judge could be heard. After a few such attempts in a row, this runtime makes no more."""
        self._failed_checks += 1
        if self._failed_checks >= _MAX_FAILED_CHECKS:
            self._abandoned.update(ROUTES)
            self.share = 0.0

    def settle_for_good(self) -> None:
        """Note that no check will ever be possible."""
        self._settled.update(ROUTES)
        self.share = 0.0

    def progress(self) -> dict[str, Any]:
        """Return what a later load may take over, as JSON."""
        return {"settled": sorted(self._settled), "weak_checks": dict(self._weak_checks)}

    def resume(self, progress: Mapping[str, Any]) -> None:
        """Take over what `progress` gave."""
        self._settled = set(progress["settled"])
        self._weak_checks = Counter(progress["weak_checks"])


def shows_little(inputs: Mapping[str, Array], answer: Mapping[str, Array]) -> bool:
    """Return whether a call is a warm-up on zeros, is spoilt, or has an empty output, as when nothing is detected."""
    numbers = [array for array in inputs.values() if dtype_kind(array.dtype) in ("float", "integer")]
    is_warm_up = bool(numbers) and not any(np.any(array) for array in numbers)
    return is_warm_up or is_spoilt(inputs, answer) or not all(np.size(array) for array in answer.values())


def is_spoilt(inputs: Mapping[str, Array], *answers: Mapping[str, Array]) -> bool:
    """Return whether the inputs hold NaN, or an infinity that reaches an answer. One in a mask usually does not."""
    if any(np.isnan(array).any() for array in _floats(inputs)):
        return True
    return not _is_finite(inputs) and not all(_is_finite(answer) for answer in answers)


def _is_finite(tensors: Mapping[str, Array]) -> bool:
    return all(np.isfinite(array).all() for array in _floats(tensors))


def _floats(tensors: Mapping[str, Array]) -> list[Array]:
    return [array for array in tensors.values() if dtype_kind(array.dtype) == "float"]
