"""The search: one setting at a time, with the likeliest gains first. Each step starts from the best so far."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ultra_infer.base.machine import usable_cores
from ultra_infer.base.progress import progress
from ultra_infer.tasks.tuning import Switch
from ultra_infer.tools.tune.candidates import Configuration
from ultra_infer.tools.tune.comparison import CANDIDATE_FAILURES, MIN_SPEEDUP, OUT_OF_TIME, Comparison, Verdict
from ultra_infer.tools.tune.process import LoadedCandidate
from ultra_infer.tools.tune.space import SearchSpace

MIN_ITEMS_TO_CALIBRATE = 8

_FLOAT_SHARES = (0, 0.1, 0.25, 0.5)
"""How many of an int8 graph's first layers stay in floats, from the fastest to the most exact."""
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_MISSES_IN_A_ROW = 2
_TIME_FOR_A_STEP = 0.8
"""The share of the time that is left which the graphs may spend on one step. The later steps need some too."""
_NARROW_FLOATS = ("bf16", "fp16")
_WEIGHT_PRECISIONS = ("int8", "int4")


class Search:
    """Proposes candidates to a comparison that has run its reference."""

    def __init__(
        self, space: SearchSpace, comparison: Comparison, calibration_items: Sequence[Any], scratch: Path
    ) -> None:
        self._space = space
        self._fixed = space.fixed
        self._comparison = comparison
        self._reference = comparison.best
        self._calibration_items = calibration_items
        self._scratch = scratch
        self._earlier_verdicts: dict[tuple[object, ...], Verdict] = {}

        # A decoder steps through its State, where the profile cannot see it. It has the time that is left over.
        measured = comparison.profile.time_shares
        decoders = [role for role in space.options if space.is_decoder(role) and role not in measured]
        left_over = max(1 - sum(measured.values()), 0)
        shares = {role: measured.get(role, 0.0) for role in space.options}
        shares |= {role: left_over / len(decoders) for role in decoders}
        self.time_shares = shares
        """Each graph's share of the reference's time, by role."""
        self._roles = sorted(shares, key=shares.__getitem__, reverse=True)
        self._slow_roles = [role for role in self._roles if shares[role] > MIN_SPEEDUP - 1 or len(shares) == 1]

    def run(self, switches: Sequence[Switch], throughput: bool) -> None:
        """Try everything that is worth it, until the time runs out."""
        if not self._reach_fixed_settings():
            return
        for role in self._roles:
            if role not in self._slow_roles:
                self._comparison.skip(f"{role}: others", "this graph takes too little of the time")

        cut_short = self._share_the_time(self._try_backends_and_precisions)
        self._try_switches([switch for switch in switches if switch.lossy])
        batching = self._space.tuning.batch_size
        if batching == "inner" or (batching == "items" and throughput):
            self._try_batch_sizes()
        cut_short += self._share_the_time(self._try_int8)
        for go_on in cut_short:
            go_on()
        self._try_switches([switch for switch in switches if not switch.lossy])
        for role in self._slow_roles:
            self._try_static_shapes(role, throughput)
        for role in self._slow_roles:
            self._try_fewer_threads(role)

    def _share_the_time(self, step: Callable[[str], None]) -> list[Callable[[], None]]:
        """Take a step for each graph, in a part of the time that matches its share. Return what is left undone."""
        if len(self._slow_roles) == 1:
            step(self._slow_roles[0])
            return []
        cut_short: list[Callable[[], None]] = []
        for role in self._slow_roles:
            with self._comparison.allowing(self.time_shares[role] * _TIME_FOR_A_STEP) as allowance:
                step(role)
            if allowance.was_too_short:
                cut_short.append(partial(step, role))
        return cut_short

    def _try(self, role: str, **changes: Any) -> bool:
        """Try the best configuration so far with one graph changed. Return whether that is the new best."""
        return self._comparison.try_candidate(self._comparison.best.with_graph(role, **changes))

    def _try_once(self, role: str, **changes: Any) -> Verdict:
        """Do as `_try` does, and return the verdict. A step that was cut short gets its earlier verdicts again."""
        key = (role, *changes.items())
        if key not in self._earlier_verdicts:
            self._try(role, **changes)
            self._earlier_verdicts[key] = self._comparison.verdicts[-1]
        return self._earlier_verdicts[key]

    def _reach_fixed_settings(self) -> bool:
        """Find a first candidate that has what the flags ask for in every graph. Return False if none passes."""
        if self._space.allows(self._comparison.best):
            return True
        return any(self._comparison.try_candidate(candidate) for candidate in self._candidates_with_fixed_settings())

    def _candidates_with_fixed_settings(self) -> Iterator[Configuration]:
        precision = self._fixed.precision
        backends = {role: self._space.backends(role) for role in self._roles}
        ranks = range(max(map(len, backends.values())))
        to_calibrate = [role for role in self._roles if precision == "int8" and self._space.can_calibrate(role)]

        for float_share, rank in itertools.product(_FLOAT_SHARES if to_calibrate else [0], ranks):
            candidate = self._reference
            for role, role_backends in backends.items():
                backend = role_backends[min(rank, len(role_backends) - 1)]
                candidate = candidate.with_graph(role, backend=backend.name)
                if precision:
                    candidate = candidate.with_graph(role, precision=precision)
                if role in to_calibrate:
                    path = self._calibrate(role, float_share)
                    if path is None:
                        return
                    candidate = candidate.with_graph(role, calibrated=path, float_share=float_share)
            yield candidate

    def _try_backends_and_precisions(self, role: str) -> None:
        current = self._comparison.best.graphs[role].precision
        if self._fixed.precision:
            precisions = [current]
        elif self._space.is_decoder(role) and self._space.stored_precision(role) == "fp32":
            precisions = [*_WEIGHT_PRECISIONS, current]
        elif self._space.is_rebuildable(role):
            precisions = ["int8", *_NARROW_FLOATS, current]
        else:
            precisions = [*_NARROW_FLOATS, current]

        for precision, backend in itertools.product(dict.fromkeys(precisions), self._space.backends(role)):
            if precision is None or precision in backend.support.precisions:
                self._try(role, backend=backend.name, precision=precision)

    def _try_switches(self, switches: Sequence[Switch]) -> None:
        for switch in switches:
            self._comparison.try_candidate(self._comparison.best.with_switch_on(switch))

    def _try_batch_sizes(self) -> None:
        """Go down from the present size for as long as that gains. If it does not, go up."""
        current = self._comparison.profile.batch_size
        smaller = [size for size in reversed(_BATCH_SIZES) if size < current]
        larger = [size for size in _BATCH_SIZES if size > current]
        for sizes in (smaller, larger):
            misses = 0
            for size in sizes:
                has_won = self._comparison.try_candidate(replace(self._comparison.best, batch_size=size))
                misses = 0 if has_won else misses + 1
                if misses == _MISSES_IN_A_ROW:
                    break
            if self._comparison.best.batch_size:
                return

    def _try_int8(self, role: str) -> None:
        """While only its error stops int8, keep ever more of the first layers in floats. Those may run in bf16."""
        if self._fixed.precision or not self._space.can_calibrate(role):
            return
        variants = self._int8_variants(role)
        if not variants:
            return

        comparison = self._comparison
        for float_share in _FLOAT_SHARES:
            path = None if comparison.must_wait() else self._calibrate(role, float_share)
            if path is None:
                return
            for backend, precision in variants:
                speedup_to_beat = comparison.speedup * MIN_SPEEDUP
                if comparison.must_wait():
                    return
                verdict = self._try_once(
                    role, backend=backend, precision=precision, calibrated=path, float_share=float_share
                )
                is_too_inexact = (verdict.error or 0) > comparison.metric.limit
                if is_too_inexact:
                    break
            if not is_too_inexact or (verdict.speedup or 0) < speedup_to_beat:
                return

    def _int8_variants(self, role: str) -> list[tuple[str, str]]:
        """Return the backends and precisions that can run a calibrated graph, with the best backend so far first."""
        best_backend = self._comparison.best.graphs[role].backend
        backends = sorted(self._space.backends(role), key=lambda backend: backend.name != best_backend)
        return [
            (backend.name, precision)
            for backend in backends
            for precision in ("int8", "bf16")
            if {"int8", precision} <= set(backend.support.precisions)
        ]

    def _calibrate(self, role: str, float_share: float) -> Path | None:
        """Return an int8 graph for a role. If none can be made, record why and return None."""
        path = self._scratch / f"{self._roles.index(role)}-{float_share}.onnx"
        label = f"{role}: int8" if len(self._roles) > 1 else "int8"
        if not self._calibration_items:
            self._comparison.skip(label, f"calibrating needs at least {MIN_ITEMS_TO_CALIBRATE} inputs")
            return None
        if not self._comparison.has_time:
            self._comparison.skip(label, OUT_OF_TIME)
            return None
        if path.exists():
            return path

        model = Path(str(self._space.options[role].model))
        try:
            with progress(f"Calibrating {label}"), closing(self._comparison.start_process(self._reference)) as process:
                process.call(LoadedCandidate.calibrate, role, model, self._calibration_items, float_share, path)
        except CANDIDATE_FAILURES as error:
            self._comparison.skip(label, error)
            return None
        return path

    def _try_static_shapes(self, role: str, throughput: bool) -> None:
        """Fix the shapes where that turns away no input, or where all of the user's own arrays have one shape."""
        option = replace(self._space.options[role])  # The copy keeps the parsed weights out of the option.
        if option.shapes or option.model_format != ".onnx" or all(info.is_static for info in option.graph().inputs):
            return

        profile = self._comparison.profile
        shapes = profile.constant_shapes.get(role, {})
        if profile.has_fixed_input_size and shapes and len(self._roles) == 1:
            rows = (self._comparison.best.batch_size or profile.batch_size) if throughput else 1
            self._try(role, shapes={name: (rows, *shape[1:]) for name, shape in shapes.items()})
        elif self._space.tuning.items_are_graph_inputs and self._items_have_one_shape():
            self._try(role, shapes=shapes)

    def _items_have_one_shape(self) -> bool:
        items = [*self._comparison.items, *self._calibration_items]
        shapes = [{name: array.shape for name, array in item.items()} for item in items]
        return shapes.count(shapes[0]) == len(shapes)

    def _try_fewer_threads(self, role: str) -> None:
        """Halve the threads for as long as that gains."""
        if self._fixed.threads or self._space.options[role].device_kind != "cpu":
            return
        threads = (self._comparison.best.graphs[role].threads or usable_cores()) // 2
        while threads and self._try(role, threads=threads):
            threads //= 2
