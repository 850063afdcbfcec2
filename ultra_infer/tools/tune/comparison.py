"""Judging candidates one after another: their error against the reference, and their speed against the best so far."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import ConfigError, UltraInferError
from ultra_infer.base.progress import progress
from ultra_infer.base.user_code import failing_the_item
from ultra_infer.deploy.deployment import Deployment
from ultra_infer.deploy.writing import write_yaml
from ultra_infer.tasks.items import Item
from ultra_infer.tasks.task import ItemError
from ultra_infer.tasks.tuning import Metric, Tally
from ultra_infer.tools.tune.candidates import Configuration
from ultra_infer.tools.tune.process import CandidateProcess, LoadedCandidate
from ultra_infer.tools.tune.rendering import render

MIN_SPEEDUP = 1.03
"""How much faster a candidate must be, so that noise does not decide."""
CANDIDATE_FAILURES = (UltraInferError, BrokenProcessPool, MemoryError)
"""The errors that rule out one candidate, and let the search go on."""
OUT_OF_TIME = "out of time"

_CLEAR_SPEEDUP = 1.15
_ITEMS_FOR_A_LOSER = 16
"""A candidate that is too slow to win gets its error from only this many inputs."""
_MIN_ROUNDS = 3
_MAX_ROUNDS = 7
_ROUND_SECONDS = 0.6
_REFERENCE_SHARE = 1 / 6
"""The most of the time budget that the reference's answers may take. Each candidate must give them too."""


@dataclass(frozen=True)
class Verdict:
    """One row of the table that `tune` prints."""

    candidate: str
    verdict: str
    speedup: float | None = None
    """Over the reference: the product of the ratios of the candidates that were timed side by side."""
    milliseconds: float | None = None
    """For one item."""
    quartiles: tuple[float, float] | None = None
    peak_memory_bytes: int | None = None
    error: float | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass
class Allowance:
    """The time that a part of the search may take for now."""

    deadline: float
    candidates: int = 0
    """How many it has judged."""
    was_too_short: bool = False


class Comparison:
    """Starts with the reference, whose answers are right by definition. Two candidates are loaded at a time."""

    def __init__(self, deployment: Deployment, metric: Metric, throughput: bool, scratch: Path, seconds: float) -> None:
        self.metric = metric
        self.verdicts: list[Verdict] = []
        self.winner: int | None = None
        """Its index in `verdicts`. It is None until a candidate that the flags allow has passed."""
        self.items: list[Any] = []
        """The inputs that candidates are judged on."""
        self.speedup = 1.0
        """That of the best candidate so far."""
        self.best_tallies: list[Tally] = []
        """Its error on each of `items`."""

        self._deployment = deployment
        self._tuning = deployment.task.cls.tuning
        self._throughput = throughput
        self._scratch = scratch
        self._budget_seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._allowance: Allowance | None = None
        self._seconds_per_candidate = 0.0
        self._best_process: CandidateProcess | None = None
        self._tried: list[Configuration] = []
        self._reference_answers: list[Any] = []
        self._hints: list[Any] = []

    def start_process(self, candidate: Configuration) -> CandidateProcess:
        """Load a candidate in a process of its own."""
        values = render(self._deployment, candidate)
        if self._tuning.judging_options:
            values["options"] = {**values.get("options", {}), **self._tuning.judging_options}
        file = self._scratch / "candidate.yaml"
        write_yaml(file, values)
        return CandidateProcess(file)

    def run_reference(self, reference: Configuration, items: Sequence[Item], is_allowed: bool) -> None:
        """Get the reference's answers to as many items as the time allows, and time it.

        `is_allowed` says whether the flags would let it be the result.
        """
        self.best = reference
        process = self.start_process(reference)
        self._best_process = process

        start = time.monotonic()
        self._collect_answers(process, items[: self._tuning.max_items])
        seconds_per_item = (time.monotonic() - start) / len(self.items)
        self._items_in_a_round = min(max(int(_ROUND_SECONDS / seconds_per_item), 1), len(self.items))
        self.best_tallies = [self._compare(answer, answer) for answer in self._reference_answers]
        self.units = sum(units for _, units in self.best_tallies)
        profiled = slice(max(self._items_in_a_round, 2))
        self.profile = process.call(LoadedCandidate.profile, self.items[profiled], self._hints[profiled])

        count = self._items_to_time(reference)
        times = [self._time(process, count) for _ in range(_MIN_ROUNDS)]
        verdict = Verdict(str(reference), "the reference", speedup=1.0, error=0.0)
        self.verdicts.append(_with_measurements(verdict, process, times))
        self._tried.append(reference)
        self.winner = 0 if is_allowed else None

    @property
    def has_time(self) -> bool:
        """Whether to begin another candidate. Until there is a winner, the search goes on regardless."""
        return self.winner is None or time.monotonic() + self._seconds_per_candidate / 2 < self._deadline

    @contextmanager
    def allowing(self, share: float) -> Iterator[Allowance]:
        """Give the block this share of the time that is left, and at least one candidate."""
        now = time.monotonic()
        self._allowance = Allowance(now + share * max(self._deadline - now, 0))
        try:
            yield self._allowance
        finally:
            self._allowance = None

    def must_wait(self) -> bool:
        """Return whether the next candidate is put off, because its part of the search has had its time."""
        allowance = self._allowance
        if allowance and allowance.candidates and self.winner is not None and time.monotonic() > allowance.deadline:
            allowance.was_too_short = True
        return allowance is not None and allowance.was_too_short

    def skip(self, candidate: object, reason: object) -> None:
        """Record why a candidate was not measured."""
        one_line = " ".join(str(reason).split())
        self.verdicts.append(Verdict(str(candidate), one_line or type(reason).__name__))

    def try_candidate(self, candidate: Configuration) -> bool:
        """Judge a candidate, and return whether it is the new best."""
        if candidate in self._tried or self.must_wait():
            return False
        self._tried.append(candidate)
        if not self.has_time:
            self.skip(candidate, OUT_OF_TIME)
            return False
        if candidate.is_lossy and not self.units:
            self.skip(candidate, f"there are no {self.metric.unit} to judge it by")
            return False

        if self._allowance:
            self._allowance.candidates += 1
        start = time.monotonic()
        with progress(f"Trying {candidate}"), ExitStack() as stack:
            try:
                process = self.start_process(candidate)
                stack.callback(process.close)
                verdict, has_won = self._judge(candidate, process)
            except CANDIDATE_FAILURES as error:
                self.skip(candidate, "its process crashed" if isinstance(error, BrokenProcessPool) else error)
                return False
            if has_won:
                stack.pop_all()
                self._make_best(candidate, process, verdict)
        self.verdicts.append(verdict)
        self._seconds_per_candidate = time.monotonic() - start
        return has_won

    def close(self) -> None:
        if self._best_process:
            self._best_process.close()

    def _collect_answers(self, reference: CandidateProcess, items: Sequence[Item]) -> None:
        deadline = time.monotonic() + self._budget_seconds * _REFERENCE_SHARE
        with progress("Running the reference", len(items)) as advance:
            for item in items:
                try:
                    answer = reference.call(LoadedCandidate.answer, item.value, None)
                except ItemError as error:
                    message = str(error) if item.name in str(error) else f"{item.name}: {error}"
                    raise type(error)(message) from None
                self.items.append(item.value)
                self._reference_answers.append(answer)
                self._hints.append(self._tuning.hint(answer))
                advance(1)
                if time.monotonic() > deadline:
                    return

    def _make_best(self, candidate: Configuration, process: CandidateProcess, verdict: Verdict) -> None:
        self.close()
        if self.winner:  # The reference, at index 0, keeps its label.
            self.verdicts[self.winner] = replace(self.verdicts[self.winner], verdict="overtaken")
        self.best = candidate
        self._best_process = process
        self.speedup = verdict.speedup or 1
        self.winner = len(self.verdicts)

    def _judge(self, candidate: Configuration, process: CandidateProcess) -> tuple[Verdict, bool]:
        """Return a candidate's row, and whether it beats the best so far."""
        tallies: list[Tally] = []
        self._add_tallies(process, tallies, _ITEMS_FOR_A_LOSER)
        count = self._items_to_time(candidate)
        times, ratios = self._time_beside_best(process, count, could_win=self._can_still_pass(tallies))
        low_ratio, ratio, _ = statistics.quantiles(ratios, n=4, method="inclusive")
        is_fast_enough = (ratio > MIN_SPEEDUP and low_ratio > 1) or self.winner is None
        if is_fast_enough:
            self._add_tallies(process, tallies, len(self.items))

        error = self.metric.error(tallies)
        passes = self._can_still_pass(tallies)
        has_won = passes and is_fast_enough
        if has_won:
            self.best_tallies = tallies

        if has_won:
            outcome = "chosen"
        elif not passes:
            outcome = f"its error is above {self.metric.limit:g}"
        elif ratio < 1 / MIN_SPEEDUP:
            outcome = "slower"
        else:
            outcome = "not clearly faster"
        verdict = Verdict(str(candidate), outcome, speedup=self.speedup * ratio, error=error)
        return _with_measurements(verdict, process, times), has_won

    def _add_tallies(self, process: CandidateProcess, tallies: list[Tally], count: int) -> None:
        """Judge further inputs until `count` have a tally. After the first few, stop once the gate is out of reach."""
        for index in range(len(tallies), min(count, len(self.items))):
            if index >= _ITEMS_FOR_A_LOSER and not self._can_still_pass(tallies):
                return
            answer = process.call(LoadedCandidate.answer, self.items[index], self._hints[index])
            tallies.append(self._compare(answer, self._reference_answers[index]))

    def _can_still_pass(self, tallies: Sequence[Tally]) -> bool:
        """Return whether the error is within the limit, if the inputs that have no tally yet add none."""
        flawless = [(0.0, units) for _, units in self.best_tallies[len(tallies) :]]
        return self.metric.error([*tallies, *flawless]) <= self.metric.limit

    def _compare(self, got: Any, expected: Any) -> Tally:
        with failing_the_item("comparing two answers"):
            tally = self.metric.compare(got, expected)
        if not (isinstance(tally, tuple | list) and len(tally) == 2):
            raise ConfigError(f"a metric's `compare` must return (errors, units), got {tally!r:.60}")
        return tally

    def _time_beside_best(
        self, process: CandidateProcess, count: int, could_win: bool
    ) -> tuple[list[float], list[float]]:
        """Time a candidate and the best so far in turns. Return its times, and how much faster it was in each round."""
        best = self._best_process
        assert best is not None
        if self._throughput:
            self._time(process, count)  # An engine compiles for each new batch size.

        times: list[float] = []
        ratios: list[float] = []
        for round_number in range(_MAX_ROUNDS):
            order = (process, best) if round_number % 2 else (best, process)
            seconds = {timed: self._time(timed, count) for timed in order}
            times.append(seconds[process])
            ratios.append(seconds[best] / seconds[process])

            is_settled = not could_win or min(ratios) > _CLEAR_SPEEDUP or max(ratios) < 1
            if len(ratios) >= _MIN_ROUNDS and is_settled:
                break
        return times, ratios

    def _items_to_time(self, candidate: Configuration) -> int:
        """Return how many items make a round. For throughput, those are whole batches of both candidates."""
        if not self._throughput:
            return self._items_in_a_round
        if self._tuning.batch_size == "inner":
            return max(self._items_in_a_round, 2)  # With two, the next item is read while one runs.
        largest = max(rival.batch_size or self.profile.batch_size for rival in (candidate, self.best))
        return largest * max(self._items_in_a_round // largest, self._tuning.min_batches)

    def _time(self, process: CandidateProcess, count: int) -> float:
        items = list(itertools.islice(itertools.cycle(self.items), count))
        hints = list(itertools.islice(itertools.cycle(self._hints), count))
        return process.call(LoadedCandidate.seconds_per_item, items, hints, self._throughput)


def _with_measurements(verdict: Verdict, process: CandidateProcess, times: Sequence[float]) -> Verdict:
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return replace(
        verdict,
        milliseconds=median * 1e3,
        quartiles=(low * 1e3, high * 1e3),
        peak_memory_bytes=process.call(LoadedCandidate.peak_memory_bytes),
        warnings=process.call(LoadedCandidate.accuracy_warnings),
    )
