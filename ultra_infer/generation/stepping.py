"""Continuous batching: sequences share a state, and the steps that their threads ask for at once run as one."""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.checked_state import CheckedState

_PATIENCE = 0.01
"""Seconds that a step waits for a sequence of the step before, which may be picking its token or may have ended."""


@dataclass(eq=False)
class _Step:
    slot: int
    past: int
    inputs: Mapping[str, Array]
    fetch: Sequence[str]
    joins: bool
    thread: int = field(default_factory=threading.get_ident)
    results: list[Array] | None = None


class Stepper:
    """Steps run in the order that they came. There is no thread of its own: the first in line runs for the others."""

    def __init__(self, state: CheckedState, slots: int) -> None:
        self.state = state
        self._free, self._abandoned = deque(range(slots)), deque[int]()
        self._line: list[_Step] = []
        self._running: list[_Step] = []
        self._regulars: dict[int, int] = {}
        """The slots of the last step that could be joined, and their threads."""
        lock = threading.Lock()
        self._arrival, self._turn = threading.Condition(lock), threading.Condition(lock)

    def take(self) -> int | None:
        """For one thread at a time."""
        while self._abandoned:
            self.release(self._abandoned.pop())
        return self._free.popleft() if self._free else None

    def release(self, slot: int) -> None:
        if self.state.is_open:
            self.state.truncate(slot, 0)
        self._free.appendleft(slot)

    def abandon(self, slot: int) -> None:
        """It takes no lock, so the garbage collector may call it."""
        self._abandoned.append(slot)

    def leave(self, slot: int) -> None:
        """No step is to wait for this slot."""
        with self._arrival:
            self._regulars.pop(slot, None)
            self._arrival.notify()

    def is_crowded(self) -> bool:
        return len(self._regulars) > 1 or bool(self._line)

    def step(self, slot: int, inputs: Mapping[str, Array], fetch: Sequence[str], joins: bool) -> list[Array]:
        """All steps with `joins` must have inputs of the same shapes, and fetch the same."""
        mine = _Step(slot, self.state.length(slot), inputs, fetch, joins)
        try:
            while mine.results is None:
                if group := self._wait_for_turn(mine):
                    self._run(mine, group)
            return mine.results
        except BaseException:
            with self._turn:
                if self._line[:1] == [mine]:
                    self._running = []
                self._turn.wait_for(lambda: mine not in self._running)  # Its slot must not change behind its back.
                self._line = [step for step in self._line if step is not mine]
                self._turn.notify_all()
            raise

    def _wait_for_turn(self, mine: _Step) -> list[_Step]:
        """The steps to run, or none if another thread has run this one."""
        with self._turn:
            if mine not in self._line:
                self._line.append(mine)
                self._arrival.notify()
            self._turn.wait_for(lambda: mine not in self._line or self._line[0] is mine)
            if mine not in self._line:
                return []
            self._running = [mine]
            if mine.joins:
                self._arrival.wait_for(self._all_are_here, _PATIENCE)
                self._running = [step for step in self._line if step.joins]
                self._regulars = {step.slot: step.thread for step in self._running}
            return self._running

    def _all_are_here(self) -> bool:
        return {step.thread for step in self._line} >= set(self._regulars.values())

    def _run(self, mine: _Step, group: list[_Step]) -> None:
        for step in group:
            if self.state.length(step.slot) > step.past:  # The thread that ran it was interrupted.
                self.state.truncate(step.slot, step.past)
        if len(group) == 1:
            mine.results = self.state.step(mine.inputs, [mine.slot], mine.fetch)
        else:
            inputs = {name: np.concatenate([step.inputs[name] for step in group]) for name in mine.inputs}
            try:
                results = self.state.step(inputs, [step.slot for step in group], mine.fetch)
            except Exception:  # Each runs again alone, so that only the guilty one fails.
                for step in group:
                    step.joins = False
            else:
                for row, step in enumerate(group):
                    step.results = [result[row : row + 1] for result in results]
        with self._turn:
            self._line, self._running = [step for step in self._line if step.results is None], []
            self._turn.notify_all()
