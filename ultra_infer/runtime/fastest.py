"""Choosing a backend by timing, and remembering the choice."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias

from ultra_infer.base.errors import InferenceError, InputError, UltraInferError
from ultra_infer.base.machine import cpu_name, usable_cores
from ultra_infer.base.progress import progress
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.agreement import TOLERANCES, relative_error
from ultra_infer.runtime.selection import REFUSALS, Candidate, all_refused
from ultra_infer.runtime.timing import time_calls, wait_until_idle

logger = logging.getLogger(__name__)

Contestant: TypeAlias = Callable[[Candidate], AbstractContextManager[tuple[Callable[[], Sequence[Array]], str]]]
"""Loads on one backend, and yields the call to time and the precision that it runs in."""

_SECONDS = 1.0
_MARGIN = 0.97
"""A lower-ranked backend must take less than this share of the time, so that noise does not decide."""


class Contest:
    """`trial` describes the work that is timed. It is part of the verdict's key."""

    def __init__(self, ranked: Sequence[Candidate], option: RuntimeOption, trial: object) -> None:
        self._ranked, self._cache = ranked, option.cache()
        self._label = str(option.model) if not isinstance(option.model, bytes) else "a model buffer"
        engines = [(one.name, one.version, one.support.hardware) for one in ranked]
        self._key = [option.cache_key(), trial, engines, cpu_name(), usable_cores()]

    def remembered(self) -> Candidate | None:
        verdict = self._cache.read("verdicts", self._key)
        if not verdict:
            self._cache.refuse_if_prepared("the choice of the fastest backend")
        return next((one for one in self._ranked if verdict and one.name == verdict["backend"]), None)

    def run(self, contestant: Contestant) -> Candidate:
        """Only one engine is loaded at a time: another's idle threads spin, and would slow it down."""
        expected: Sequence[Array] | None = None
        times: dict[str, float] = {}
        refusals: list[UltraInferError] = []
        with progress("Timing backends", len(self._ranked)) as advance:
            for one in self._ranked:
                try:
                    with contestant(one) as (call, precision):
                        wait_until_idle()
                        outputs = call()
                        expected = outputs if expected is None else expected
                        error = relative_error(outputs, expected)
                        if error <= TOLERANCES.get(precision, TOLERANCES["fp16"]):
                            times[one.name] = time_calls(call, _SECONDS).low
                            logger.info("%s takes %.3f ms", one.name, times[one.name] * 1e3)
                        else:
                            logger.warning(
                                "%s is left out: it differs from %s by %.2g",
                                one.name,
                                next(iter(times)),
                                error,
                            )
                except (*REFUSALS, InferenceError, InputError) as refusal:
                    logger.info("%s is left out: %s", one.name, refusal)
                    refusals.append(refusal)
                advance(1)
        if not times:
            raise next((r for r in refusals if not isinstance(r, REFUSALS)), all_refused(refusals))
        winner = next(one for one in self._ranked if times.get(one.name, 1e9) * _MARGIN <= min(times.values()))
        self._cache.write("verdicts", self._key, {"backend": winner.name, "seconds": times}, self._label)
        return winner
