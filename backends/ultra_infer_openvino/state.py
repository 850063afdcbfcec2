"""Keys and values that stay in a request's variables. They can only be appended to, so forgetting is hiding."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ultra_infer_openvino import engine
from ultra_infer_openvino.buffers import ports_of
from ultra_infer_openvino.integers import Guard
from ultra_infer_openvino.lowering import BEAMS, Stateful

_HIDDEN = 2**30
_MOST_HIDDEN = 256
"""Each hidden key costs time at every step. Rewriting the variables costs as much as several steps."""


class _Lane:
    """A request, with a row for each of the sequences that last ran together."""

    def __init__(self, request: Any, slots: Sequence[int], positions: NDArray[Any]) -> None:
        self.request, self.slots = request, list(slots)
        self.positions = positions
        """[rows, keys]: of the keys in the variables, as far as is known."""
        self.unfinished: list[int] | None = None
        """The rows of a step that was cut short, which may have appended keys and dropped the other rows."""

    def kept(self, slot: int, values: NDArray[Any]) -> NDArray[Any]:
        row = self.slots.index(slot)
        place = self.unfinished.index(row) if self.unfinished and len(values) < len(self.slots) else row
        return np.asarray(values[place].take(np.flatnonzero(self.positions[row] != _HIDDEN), 1))


class VariableState:
    first_step = 2048
    """After a past, the engine attends to a step's tokens one by one, which is several times as slow."""

    def __init__(self, compiled: Any, decoder: Stateful, slots: int, guards: Sequence[Guard]) -> None:
        spec, graph = decoder.spec, decoder.graph
        pasts, presents = {t.input for t in spec.tensors}, {t.output for t in spec.tensors}
        self._compiled, self._decoder = compiled, decoder
        self._guards = [guard for guard in guards if guard.name not in spec.owned]
        self._ports = ports_of(compiled, [*(info.name for info in graph.inputs if info.name not in pasts), BEAMS])
        self._results = [info.name for info in graph.outputs if info.name not in presents]
        self._batches = all((info.shape or ())[:1] == (-1,) for info in graph.inputs)
        self._lengths, self._lanes = [0] * slots, dict[int, _Lane]()
        self._tensor, self._infer = engine.module().Tensor, engine.module()._pyopenvino.InferRequest.infer

    def step(
        self, inputs: Mapping[str, NDArray[Any]], slots: Sequence[int], fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        inputs = {**inputs, **{guard.name: guard(inputs[guard.name]) for guard in self._guards}}
        new = inputs[self._decoder.spec.tokens].shape[1]
        if len(slots) == 1 or self._batches:
            results = self._run(inputs, slots, new, fetch)
        else:
            rows = [
                self._run({name: value[row : row + 1] for name, value in inputs.items()}, [slot], new, fetch)
                for row, slot in enumerate(slots)
            ]
            results = [np.concatenate(parts) for parts in zip(*rows, strict=True)]
        for slot in slots:
            self._lengths[slot] += new
        return results

    def length(self, slot: int) -> int:
        return self._lengths[slot]

    def truncate(self, slot: int, length: int) -> None:
        self._lengths[slot] = length
        if not length:
            self._lanes.pop(slot, None)

    def close(self) -> None:
        self._compiled, self._lanes = None, {}

    def _run(
        self, inputs: Mapping[str, NDArray[Any]], slots: Sequence[int], new: int, fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        lane = self._lane_of(slots)
        rows = sorted(lane.slots.index(slot) for slot in slots)
        order = [lane.slots[row] for row in rows]
        lengths = np.array([self._lengths[slot] for slot in order], np.int64)
        positions = np.concatenate([lane.positions[rows], lengths[:, None] + np.arange(new)], 1)
        feed = {name: value[[slots.index(slot) for slot in order]] for name, value in inputs.items()}
        feed[self._decoder.key_positions], feed[BEAMS] = positions, np.array(rows, np.int32)
        feed[str(self._decoder.spec.lengths)] = lengths
        lane.unfinished = rows
        self._infer(lane.request, {port: self._tensor(feed[name]) for name, port in self._ports.items()}, True, True)
        lane.slots, lane.positions, lane.unfinished = order, positions, None
        back = [order.index(slot) for slot in slots]
        return [lane.request.get_output_tensor(self._results.index(name)).data[back] for name in fetch]

    def _lane_of(self, slots: Sequence[int]) -> _Lane:
        """One that holds these, and no other slot."""
        for slot in slots:
            if lane := self._lanes.get(slot):
                row = lane.positions[lane.slots.index(slot)]
                row[row >= self._lengths[slot]] = _HIDDEN
        lengths, lane = np.array([self._lengths[slot] for slot in slots]), self._lanes.get(slots[0])
        alone = lane and {slot for slot, one in self._lanes.items() if one is lane} == set(slots)
        if lane and alone and not lane.unfinished and lane.positions.shape[1] - lengths.max() <= _MOST_HIDDEN:
            return lane
        counting = np.arange(lengths.max())
        lane = _Lane(
            self._compiled.create_infer_request(), slots, np.where(counting < lengths[:, None], counting, _HIDDEN)
        )
        if lengths.max():
            self._fill(lane)
        self._lanes.update(dict.fromkeys(slots, lane))
        return lane

    def _fill(self, lane: _Lane) -> None:
        sources = {row: (slot, self._lanes[slot]) for row, slot in enumerate(lane.slots) if self._lengths[slot]}
        variables = {old: {one.name: one for one in old.request.query_state()} for _, old in sources.values()}
        for variable in lane.request.query_state():
            values = {old: own[variable.name].state.data for old, own in variables.items()}
            _, heads, _, size = next(iter(values.values())).shape
            joined = np.zeros((len(lane.slots), heads, lane.positions.shape[1], size), np.float32)
            for row, (slot, old) in sources.items():
                joined[row, :, : self._lengths[slot]] = old.kept(slot, values[old])
            variable.state = self._tensor(joined)
