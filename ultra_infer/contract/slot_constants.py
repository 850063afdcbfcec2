"""`SlotConstants`, with which a state in host memory holds the inputs that are set once for each sequence."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ultra_infer.ir.tensor import Array

_Run: TypeAlias = Callable[[Mapping[str, Array], Sequence[int]], list[Array]]

_MAX_STACKED_BYTES = 2**29
"""Rows that share a step need a second copy of their constants, side by side. This is the most that it may take."""


class SlotConstants:
    """The constants of each slot, and those of the slots that last ran together as one batch."""

    def __init__(self) -> None:
        self._by_slot: dict[int, Mapping[str, Array]] = {}
        self._stacked_slots: tuple[int, ...] = ()
        self._stacked: Mapping[str, Array] = {}

    def set(self, slot: int, values: Mapping[str, Array]) -> None:
        """Keep a copy of a slot's constants. An empty mapping frees them."""
        self._replace(slot, {name: np.array(value, order="C") for name, value in values.items()})

    def copy(self, source: int, target: int) -> None:
        """Give a slot the constants of another."""
        self._replace(target, self._by_slot.get(source, {}))

    def clear(self) -> None:
        """Free the constants of all slots."""
        for slot in list(self._by_slot):
            self._replace(slot, {})

    def run_in_groups(
        self, run: _Run, inputs: Mapping[str, Array], slots: Sequence[int], together: bool
    ) -> list[Array]:
        """Do a step by calling `run` with some slots and their rows of the inputs, and return all outputs in order.

        With `together`, the most slots that have constants of one shape share a run. Any other slot runs alone.
        """
        groups = self._groups(slots) if together and len(slots) > 1 else [[slot] for slot in slots]
        if len(groups) == 1:
            return run(inputs, slots)
        outputs_by_group = []
        for group in groups:
            rows = [slots.index(slot) for slot in group]
            outputs_by_group.append(run({name: value[rows] for name, value in inputs.items()}, group))
        order_of_runs = [slot for group in groups for slot in group]
        to_slot_order = [order_of_runs.index(slot) for slot in slots]
        return [np.concatenate(parts)[to_slot_order] for parts in zip(*outputs_by_group, strict=True)]

    def _groups(self, slots: Sequence[int]) -> list[list[int]]:
        """Return the slots of each run. Only one has several, so a state need not move its caches between the runs."""
        if not self._by_slot:
            return [list(slots)]
        by_shapes: dict[Hashable, list[int]] = defaultdict(list)
        for slot in sorted(slots):
            by_shapes[frozenset((name, array.shape) for name, array in self._by_slot[slot].items())].append(slot)
        alike = max(by_shapes.values(), key=len)
        row_bytes = sum(array.nbytes for array in self._by_slot[alike[0]].values())
        shared = alike[: max(_MAX_STACKED_BYTES // max(row_bytes, 1), 1)]
        return [shared, *([slot] for slot in slots if slot not in shared)]

    def rows(self, slots: Sequence[int]) -> Mapping[str, Array]:
        """Return the constants with a row for each slot of one group. The caller must not change them."""
        first = self._by_slot.get(slots[0], {})
        if len(slots) == 1 or not first:
            return first
        if tuple(slots) != self._stacked_slots:
            self._forget_stacked()
            self._stacked = {name: np.concatenate([self._by_slot[slot][name] for slot in slots]) for name in first}
            self._stacked_slots = tuple(slots)
        return self._stacked

    def _replace(self, slot: int, values: Mapping[str, Array]) -> None:
        if slot in self._stacked_slots:
            self._forget_stacked()
        if values:
            self._by_slot[slot] = values
        else:
            self._by_slot.pop(slot, None)

    def _forget_stacked(self) -> None:
        self._stacked_slots = ()
        self._stacked = {}
