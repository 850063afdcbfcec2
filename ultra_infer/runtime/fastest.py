"""The benchmark behind `backend="fastest"`, which times each backend on a model and caches the winner."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeAlias

from ultra_infer.base.errors import InferenceError, InputError, UltraInferError
from ultra_infer.base.machine import cpu_name, usable_cores
from ultra_infer.base.progress import progress
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.agreement import TOLERANCES, error_at
from ultra_infer.runtime.selection import REFUSALS, Candidate, all_refused
from ultra_infer.runtime.timing import time_calls, wait_until_idle

logger = logging.getLogger(__name__)

_CACHE_SECTION = "verdicts"
_SECONDS_PER_BACKEND = 1.0
_MARGIN = 0.97
"""A lower-ranked backend must take less than this share of the time, so that noise does not decide."""


@dataclass(frozen=True)
class TimedCall:
    """The work to time, on a model that one backend has loaded."""

    run: Callable[[], Sequence[Array]]
    """Does the work once, and returns arrays that every backend should agree on."""
    precision: str
    """The precision that it runs in, which sets the tolerance of that agreement."""


LoadForTiming: TypeAlias = Callable[[Candidate], AbstractContextManager[TimedCall]]
"""A context manager that loads the model on a backend, and releases it at the end of the block."""


@dataclass(frozen=True)
class _Baseline:
    """The outputs of the best-ranked backend that ran, which the others must match."""

    backend_name: str
    outputs: Sequence[Array]


class BackendBenchmark:
    """Finds the fastest of several backends for one option.

    `ranked` has the backends, the best-ranked first. `workload` describes the work that is timed. The verdict is
    cached under it, together with the model, the options, the engines' versions and the hardware.
    """

    def __init__(self, ranked: Sequence[Candidate], option: RuntimeOption, workload: object) -> None:
        self._ranked = ranked
        self._cache = option.cache()
        self._cache_label = "a model buffer" if isinstance(option.model, bytes) else str(option.model)
        engines = [(candidate.name, candidate.version, candidate.support.hardware) for candidate in ranked]
        self._cache_key = [option.cache_key(), workload, engines, cpu_name(), usable_cores()]

    def cached_winner(self) -> Candidate | None:
        """Return the winner of an earlier run, or None. With `rebuild` off, a missing verdict is an error."""
        verdict = self._cache.read(_CACHE_SECTION, self._cache_key)
        if not verdict:
            self._cache.refuse_if_prepared("the choice of the fastest backend")
            return None
        for candidate in self._ranked:
            if candidate.name == verdict["backend"]:
                return candidate
        return None

    def run(self, load: LoadForTiming) -> Candidate:
        """Time the backends, cache the verdict, and return the winner."""
        seconds = self._time_backends(load)
        winner = self._winner(seconds)
        verdict = {"backend": winner.name, "seconds": seconds}
        self._cache.write(_CACHE_SECTION, self._cache_key, verdict, self._cache_label)
        return winner

    def _time_backends(self, load: LoadForTiming) -> dict[str, float]:
        """Return the seconds for one call on each backend that runs and agrees with the baseline. Raise if none does.

        Only one engine is loaded at a time, because the idle threads of another would spin and slow it down.
        """
        seconds: dict[str, float] = {}
        errors: list[UltraInferError] = []
        baseline: _Baseline | None = None
        with progress("Timing backends", len(self._ranked)) as advance:
            for candidate in self._ranked:
                try:
                    with load(candidate) as call:
                        wait_until_idle()
                        outputs = call.run()  # This also warms the engine up.
                        if baseline is None:
                            baseline = _Baseline(candidate.name, outputs)
                        if _agrees(candidate.name, outputs, call.precision, baseline):
                            seconds[candidate.name] = time_calls(call.run, _SECONDS_PER_BACKEND).low
                            logger.info("%s takes %.3f ms", candidate.name, seconds[candidate.name] * 1e3)
                except (*REFUSALS, InferenceError, InputError) as error:
                    logger.info("%s is left out: %s", candidate.name, error)
                    errors.append(error)
                advance(1)
        if not seconds:
            raise _most_telling(errors)
        return seconds

    def _winner(self, seconds: Mapping[str, float]) -> Candidate:
        """Return the best-ranked backend that no other beats by more than the margin."""
        best_time = min(seconds.values())
        timed = [candidate for candidate in self._ranked if candidate.name in seconds]
        return next(candidate for candidate in timed if seconds[candidate.name] * _MARGIN <= best_time)


def _agrees(backend_name: str, outputs: Sequence[Array], precision: str, baseline: _Baseline) -> bool:
    """Return whether a backend's outputs match the baseline's, and log a warning if they do not."""
    error = error_at(precision, outputs, baseline.outputs)
    if error <= TOLERANCES.get(precision, TOLERANCES["fp16"]):
        return True
    logger.warning("%s is left out: it differs from %s by %.2g", backend_name, baseline.backend_name, error)
    return False


def _most_telling(errors: Sequence[UltraInferError]) -> UltraInferError:
    """Return the first error of a backend that did load the model, or else one that lists all the refusals."""
    for error in errors:
        if not isinstance(error, REFUSALS):
            return error
    return all_refused(errors)
