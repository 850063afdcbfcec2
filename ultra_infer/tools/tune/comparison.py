"""Judging candidates one after another, each beside the best so far."""

import itertools
import statistics
import time
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import UltraInferError
from ultra_infer.base.progress import progress
from ultra_infer.tasks.task import ItemError
from ultra_infer.tools.export import write_yaml
from ultra_infer.tools.tune.accuracy import Gate
from ultra_infer.tools.tune.candidates import Choice, Template
from ultra_infer.tools.tune.process import Loaded, Trial

MARGIN = 1.03
"""How much faster a candidate must be, so that noise does not decide."""
FAILURES = (UltraInferError, BrokenProcessPool, MemoryError)
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 7
_ROUND_SECONDS = 0.6
_JUDGING_SHARE = 1 / 6
"""Of the time budget, the most that the reference's answers may take. Each candidate must give them too."""
_MOST_PROMPTS = 32
"""A token's logits are kept, and they are large."""


@dataclass(frozen=True)
class Row:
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


class Contest:
    """Starts with the reference, whose answers are right by definition. Two candidates are loaded at a time."""

    def __init__(
        self, template: Template, task: str, gate: Gate, together: bool, scratch: Path, seconds: float
    ) -> None:
        self._template, self.gate, self._together, self._scratch = template, gate, together, scratch
        self._seconds, self._deadline, self._usual = seconds, time.monotonic() + seconds, 0.0
        self._task, self._generates = task, task == "generate"
        self._holder: Trial | None = None
        self._tried: list[Choice] = []
        self._expected: list[Any] = []
        self.rows: list[Row] = []
        self.winner: int | None = None
        """Which of `rows`. None until one that the user allows has passed."""

    def open(self, choice: Choice) -> Trial:
        values = self._template.values(choice)
        if self._task == "classify":  # One score alone would look like a model with one output.
            values["options"] = values.get("options", {}) | {"top_k": 2}
        write_yaml(file := self._scratch / "candidate.yaml", values)
        return Trial(file)

    def begin(self, reference: Choice, items: Sequence[tuple[str, Any]], allowed: bool) -> None:
        """`items` are the inputs with their names. It takes as many as the time allows."""
        self.best, self._holder, self.speedup = reference, (trial := self.open(reference)), 1.0
        start = time.monotonic()
        with progress("Running the reference", len(items)) as advance:
            for name, item in items[: _MOST_PROMPTS if self._generates else None]:
                try:
                    self._expected.append(trial.ask(Loaded.answer, item, None))
                except ItemError as error:
                    raise error if name in str(error) else type(error)(f"{name}: {error}") from None
                advance(1)
                if time.monotonic() - start > self._seconds * _JUDGING_SHARE:
                    break
        self.items = [item for _, item in items[: len(self._expected)]]
        self.units = sum(self.gate.compare(one, one)[1] for one in self._expected)
        self._timed = max(min(int(_ROUND_SECONDS * len(self.items) / (time.monotonic() - start)), len(self.items)), 1)
        self.survey = trial.ask(Loaded.survey, self.items[: max(self._timed, 2)])
        self._batch_size = reference.batch_size or self.survey.batch_size
        times = [self._time(trial, self._count(reference)) for _ in range(_LEAST_ROUNDS)]
        self.rows.append(_measured(Row(str(reference), "the reference", 1.0, error=0.0), trial, times))
        self._tried.append(reference)
        self.winner = 0 if allowed else None

    @property
    def has_time(self) -> bool:
        return self.winner is None or time.monotonic() + self._usual / 2 < self._deadline

    def skip(self, candidate: object, reason: object) -> None:
        self.rows.append(Row(str(candidate), " ".join(str(reason).split()) or type(reason).__name__))

    def challenge(self, choice: Choice) -> bool:
        """Whether it is the new best."""
        if choice in self._tried:
            return False
        self._tried.append(choice)
        if not self.has_time or (choice.rounds and not self.units):
            self.skip(choice, f"there are no {self.gate.unit} to judge it by" if self.has_time else "out of time")
            return False
        start = time.monotonic()
        with progress(f"Trying {choice}"), ExitStack() as stack:
            try:
                stack.callback((trial := self.open(choice)).close)
                row, won = self._judge(choice, trial)
            except FAILURES as error:
                self.skip(choice, "its process crashed" if isinstance(error, BrokenProcessPool) else error)
                return False
            if won:
                stack.pop_all()
                self.close()
                if self.winner:
                    self.rows[self.winner] = replace(self.rows[self.winner], verdict="overtaken")
                self.best, self._holder, self.speedup, self.winner = choice, trial, row.speedup or 1, len(self.rows)
        self.rows.append(row)
        self._usual = time.monotonic() - start
        return won

    def close(self) -> None:
        if self._holder:
            self._holder.close()

    def _judge(self, choice: Choice, trial: Trial) -> tuple[Row, bool]:
        assert self._holder is not None
        pairs = zip(self.items, self._expected, strict=True)
        answers = ((trial.ask(Loaded.answer, item, one[:1] if self._generates else None), one) for item, one in pairs)
        error = self.gate.error([self.gate.compare(*pair) for pair in answers])
        passes, count = error <= self.gate.limit, self._count(choice)
        times: dict[Trial, list[float]] = {trial: [], self._holder: []}
        if self._together:
            self._time(trial, count)  # An engine compiles for each new batch size.
        for turn in range(_MOST_ROUNDS):
            for one in list(times)[:: 1 if turn % 2 else -1]:
                times[one].append(self._time(one, count))
            ratios = [theirs / ours for ours, theirs in zip(*times.values(), strict=True)]
            if len(ratios) >= _LEAST_ROUNDS and (not passes or min(ratios) > 1.15 or max(ratios) < 1):
                break
        low, ratio, _ = statistics.quantiles(ratios, n=4, method="inclusive")
        won = passes and (self.winner is None or (ratio > MARGIN and low > 1))
        slower = "slower" if ratio < 1 / MARGIN else "not clearly faster"
        verdict = "chosen" if won else slower if passes else f"its error is above {self.gate.limit:g}"
        return _measured(Row(str(choice), verdict, self.speedup * ratio, error=error), trial, times[trial]), won

    def _count(self, choice: Choice) -> int:
        """Whole batches of both rivals, and two at least, so that decoding overlaps the engine."""
        if not self._together or self._task == "ocr":  # OCR's batches are of lines.
            return max(self._timed, 1 + self._together)
        largest = max(one.batch_size or self._batch_size for one in (choice, self.best))
        return largest * max(self._timed // largest, 1 if self._generates else 2)

    def _time(self, trial: Trial, count: int) -> float:
        chosen = list(itertools.islice(itertools.cycle(range(len(self.items))), count))
        lengths = [len(self._expected[index][0]) for index in chosen if self._generates]
        return trial.ask(Loaded.seconds, [self.items[index] for index in chosen], lengths, self._together)


def _measured(row: Row, trial: Trial, times: Sequence[float]) -> Row:
    low, median, high = (seconds * 1e3 for seconds in statistics.quantiles(times, n=4, method="inclusive"))
    memory, warnings = trial.ask(Loaded.report)
    return replace(row, milliseconds=median, quartiles=(low, high), peak_memory_bytes=memory, warnings=warnings)
