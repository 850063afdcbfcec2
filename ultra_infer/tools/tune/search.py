"""What to try, one setting at a time, with the likeliest gains first. Each move starts from the best so far."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ultra_infer.base.machine import usable_cores
from ultra_infer.base.progress import progress
from ultra_infer.contract.option import FASTEST, FLOAT_PRECISIONS, RuntimeOption
from ultra_infer.deploy.plan import Plan
from ultra_infer.generation.images import VISION
from ultra_infer.graph import float_precision, is_quantised
from ultra_infer.media.image import can_be_reduced
from ultra_infer.nn import DECODER
from ultra_infer.runtime.selection import Candidate, candidates
from ultra_infer.tools.tune.candidates import Choice, Engine
from ultra_infer.tools.tune.comparison import FAILURES, MARGIN, Contest
from ultra_infer.tools.tune.process import Loaded

PICTURE_TASKS = ("classify", "detect", "segment")
LEAST_TO_CALIBRATE = 8
_SPARED = (0, 0.1, 0.25, 0.5)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Narrowing:
    """What the user's flags fix."""

    backend: str | None = None
    precision: str | None = None
    threads: int | None = None


class Space:
    """A deployment's graphs, and how each could run here."""

    def __init__(self, plan: Plan, fixed: Narrowing) -> None:
        self.plan, self.fixed = plan, replace(fixed, backend=None) if fixed.backend == FASTEST else fixed
        self.options = {role: option.snapshot() for role, option in plan.graphs.items()}
        self.decoder = next((role for role in plan.graphs if role != VISION), None) if plan.task == "generate" else None

    def backends(self, role: str, named: str | None = None) -> list[Candidate]:
        """A file's own backend is one rival among the others, unless it is one that runs only when named."""
        option = self.options[role]
        named = named or (option.backend if candidates(option)[0].support.rank is None else None)
        return candidates(replace(option, backend=named))

    def reference(self, items: Sequence[Any]) -> Choice:
        engines = {}
        for role, option in self.options.items():
            first = self.backends(role, self.fixed.backend)[0]
            first = first if first.support.rank is None else self.backends(role)[0]
            precision = "fp32" if self.stored(role) == "fp32" and "fp32" in first.support.precisions else None
            engines[role] = Engine(first.name, precision, self.fixed.threads or option.threads)
        reduces = self.plan.task in PICTURE_TASKS and any(map(can_be_reduced, items))
        return Choice(engines, options={"reduce_jpeg": False} if reduces else {})

    def allows(self, choice: Choice) -> bool:
        return all(
            self.fixed.backend in (None, engine.backend) and self.fixed.precision in (None, engine.precision)
            for engine in choice.engines.values()
        )

    def stored(self, role: str) -> str | None:
        """A checkpoint's decoder can be built in any precision."""
        option: RuntimeOption = replace(self.options[role])
        if role == DECODER and self.plan.built:
            return "fp32"
        if option.model_format != ".onnx":
            return None
        return "int8" if is_quantised(option.graph()) else float_precision(option.graph())

    def can_calibrate(self, role: str) -> bool:
        return role != self.decoder and self.stored(role) == "fp32" and self.fixed.precision in (None, "int8")


class Moves:
    def __init__(self, space: Space, contest: Contest, calibrating: Sequence[Any], scratch: Path) -> None:
        self._space, self._contest, self._calibrating, self._scratch = space, contest, calibrating, scratch
        self._reference, self._fixed, self._task = contest.best, space.fixed, space.plan.task
        shares = {role: contest.survey.shares.get(role, float(role == space.decoder)) for role in space.options}
        self._roles = sorted(shares, key=lambda role: -shares[role])
        self._worth_it = [role for role in self._roles if shares[role] > MARGIN - 1 or len(shares) == 1]

    def run(self, throughput: bool) -> None:
        contest, fixed = self._contest, self._fixed
        if not self._space.allows(contest.best) and not any(map(contest.challenge, self._as_fixed())):
            return
        for role in self._roles:
            if role not in self._worth_it:
                contest.skip(f"{role}: others", "this graph takes too little of the time")
        for role in self._worth_it:
            for backend, precision in self._engines(role):
                contest.challenge(contest.best.with_engine(role, backend=backend, precision=precision))
        if "reduce_jpeg" in contest.best.options:
            self._option("reduce_jpeg")
        if self._task == "ocr" or (throughput and self._task in (*PICTURE_TASKS, "embed", "generate")):
            self._batch_sizes()
        for role in self._worth_it:
            if not fixed.precision and self._space.can_calibrate(role):
                self._int8(role)
        if self._task == "generate" and not throughput and "speculate" not in self._space.plan.settings.options:
            self._option("speculate")
        self._static_shapes(throughput)
        for role in () if fixed.threads else self._worth_it:
            self._threads(role)

    def _as_fixed(self) -> Iterator[Choice]:
        """The search starts from a candidate that has what the flags ask for in every graph."""
        wanted = self._fixed.precision
        ranks = range(max(len(self._space.backends(role, self._fixed.backend)) for role in self._roles))
        calibrates = [role for role in self._roles if wanted == "int8" and self._space.can_calibrate(role)]
        for spared, rank in itertools.product(_SPARED if calibrates else [0], ranks):
            choice = self._reference
            for role in self._roles:
                backends = self._space.backends(role, self._fixed.backend)
                choice = choice.with_engine(role, backend=backends[min(rank, len(backends) - 1)].name)
                if role in calibrates:
                    if (path := self._calibrate(role, spared)) is None:
                        return
                    choice = choice.with_engine(role, calibrated=path, spared=spared)
                choice = choice.with_engine(role, precision=wanted or choice.engines[role].precision)
            yield choice

    def _engines(self, role: str) -> Iterator[tuple[str, str | None]]:
        now, stored = self._contest.best.engines[role].precision, self._space.stored(role)
        backends = self._space.backends(role, self._fixed.backend)
        others = ("int8", "int4") if role == self._space.decoder and stored == "fp32" else FLOAT_PRECISIONS[:0:-1]
        for precision in [now] if self._fixed.precision else dict.fromkeys([*others, now]):
            for one in backends:
                if precision in (None, *one.support.precisions):
                    yield one.name, precision

    def _int8(self, role: str) -> None:
        """While the error is what stops it, ever more of the first layers stay in floats. Those may run in bf16."""
        contest = self._contest
        backends = self._space.backends(role, self._fixed.backend)
        backends.sort(key=lambda one: one.name != contest.best.engines[role].backend)
        engines = [
            {"backend": one.name, "precision": precision}
            for one in backends
            for precision in ("int8", "bf16")
            if {"int8", precision} <= set(one.support.precisions)
        ]
        for spared in _SPARED if engines else ():
            if (path := self._calibrate(role, spared)) is None:
                return
            for engine in engines:
                before = contest.speedup
                contest.challenge(contest.best.with_engine(role, calibrated=path, spared=spared, **engine))
                if ((row := contest.rows[-1]).error or 0) > contest.gate.limit:
                    break
            if (row.error or 0) <= contest.gate.limit or (row.speedup or 0) < before * MARGIN:
                return

    def _calibrate(self, role: str, spared: float) -> Path | None:
        contest, path = self._contest, self._scratch / f"{self._roles.index(role)}-{spared}.onnx"
        name, model = f"{role}: " * (len(self._roles) > 1) + "int8", Path(str(self._space.options[role].model))
        if not self._calibrating:
            contest.skip(name, f"calibrating needs at least {LEAST_TO_CALIBRATE} inputs")
        elif not contest.has_time:
            contest.skip(name, "out of time")
        elif not path.exists():
            try:
                with progress(f"Calibrating {name}"), closing(contest.open(self._reference)) as trial:
                    trial.ask(Loaded.calibrate, role, model, self._calibrating, spared, path)
            except FAILURES as error:
                contest.skip(name, error)
                return None
        return path if path.exists() else None

    def _option(self, name: str) -> None:
        self._contest.challenge(replace(self._contest.best, options={**self._contest.best.options, name: True}))

    def _batch_sizes(self) -> None:
        """Down from the present size for as long as that gains, or else up."""
        contest, now = self._contest, self._contest.survey.batch_size
        for sizes in ([size for size in _BATCH_SIZES[::-1] if size < now], [n for n in _BATCH_SIZES if n > now]):
            misses = 0
            for size in sizes:
                misses = 0 if contest.challenge(replace(contest.best, batch_size=size)) else misses + 1
                if misses == 2:
                    break
            if contest.best.batch_size:
                return

    def _static_shapes(self, throughput: bool) -> None:
        """Only where they turn away no input that the deployment takes now, or the user's arrays all have one shape."""
        contest, survey = self._contest, self._contest.survey
        for role in self._worth_it:
            option, shapes = replace(self._space.options[role]), survey.shapes.get(role, {})
            if option.shapes or option.model_format != ".onnx" or all(info.is_static for info in option.graph().inputs):
                continue
            if self._task in PICTURE_TASKS and survey.same_size and shapes and len(self._roles) == 1:
                rows = (contest.best.batch_size or survey.batch_size) if throughput else 1
                shapes = {name: (rows, *shape[1:]) for name, shape in shapes.items()}
            elif self._task not in ("tensor", "chain") or not self._one_shape():
                continue
            contest.challenge(contest.best.with_engine(role, shapes=shapes))

    def _one_shape(self) -> bool:
        shapes = [
            {name: array.shape for name, array in item.items()} for item in (*self._contest.items, *self._calibrating)
        ]
        return all(one == shapes[0] for one in shapes)

    def _threads(self, role: str) -> None:
        """Halves them for as long as that gains."""
        count = self._contest.best.engines[role].threads or usable_cores()
        while self._space.options[role].device_kind == "cpu" and (count := count // 2):
            if not self._contest.challenge(self._contest.best.with_engine(role, threads=count)):
                return
