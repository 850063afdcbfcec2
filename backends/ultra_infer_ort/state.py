"""Keys and values that the engine writes in place, in one buffer for both past and present."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_ort import engine

_FIRST_CAPACITY = 256


class _Block:
    """For each tensor, [rows, heads, capacity, size]. A step runs on rows that follow each other."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], rows: int, needed: int) -> None:
        self.rows, self.capacity = rows, max(_FIRST_CAPACITY, 1 << (needed - 1).bit_length())
        self.arrays = [np.zeros((rows, shape[1], self.capacity, shape[3]), np.float32) for shape in shapes]
        self.bindings: dict[tuple[int, int], Any] = {}


@dataclass(frozen=True)
class _Place:
    block: _Block
    row: int


class InPlaceState:
    """For a session of `fuse_attention`'s graph. What lies past a slot's length is never read."""

    def __init__(
        self,
        session: Any,
        spec: ui.StateSpec,
        slots: int,
        inputs: Sequence[ui.TensorInfo],
        outputs: Sequence[ui.TensorInfo],
    ) -> None:
        fed, shapes = {tensor.output for tensor in spec.tensors}, {info.name: info.shape or () for info in inputs}
        self._session, self._spec, self._shapes = session, spec, [shapes[tensor.input] for tensor in spec.tensors]
        self._results = [info.name for info in outputs if info.name not in fed]
        self._batches = all(shape[:1] == (-1,) for shape in shapes.values())
        self._lengths, self._places = [0] * slots, dict[int, _Place]()

    def step(
        self, inputs: Mapping[str, NDArray[Any]], slots: Sequence[int], fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        new = inputs[self._spec.tokens].shape[1]
        if len(slots) == 1 or (new == 1 and self._batches):
            results = self._run(inputs, slots, new, fetch)
        else:  # The fused attention takes several tokens after a past only from one sequence.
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
            self._places.pop(slot, None)

    def close(self) -> None:
        self._session, self._places = None, {}

    def _run(
        self, inputs: Mapping[str, NDArray[Any]], slots: Sequence[int], new: int, fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        block = self._side_by_side(slots, max(self._lengths[slot] for slot in slots) + new)
        rows = [self._places[slot].row for slot in slots]
        binding = self._binding(block, min(rows), len(rows))
        feed = {**inputs, str(self._spec.lengths): np.array([self._lengths[slot] for slot in slots], np.int64)}
        if len(rows) > 1:
            feed = {name: value[np.argsort(rows)] for name, value in feed.items()}
        for name, value in feed.items():
            binding.bind_cpu_input(name, value)
        for name in self._results:  # Else it would take the last step's result for the place of this one's.
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        values = binding.get_outputs_as_ortvaluevector()
        results = [values[self._results.index(name)].numpy() for name in fetch]
        return [result.copy() if len(rows) == 1 else result[np.subtract(rows, min(rows))] for result in results]

    def _side_by_side(self, slots: Sequence[int], needed: int) -> _Block:
        """Copies as little as it can: most of a step's sequences were in the step before."""
        count, places = len(slots), self._places
        blocks = [places[slot].block for slot in slots if slot in places]
        roomy = [block for block in blocks if block.rows >= count and block.capacity >= needed]
        if roomy and count == 1:
            return roomy[0]
        block = max(roomy, key=blocks.count) if roomy else _Block(self._shapes, 1 << (count - 1).bit_length(), needed)
        inside = {place.row: slot for slot, place in places.items() if place.block is block and place.row < count}
        arriving = (slot for slot in slots if slot not in inside.values())
        for row in range(count):
            if (tenant := inside.get(row)) not in slots:
                if tenant is not None:
                    self._move(tenant, _Place(_Block(self._shapes, 1, self._lengths[tenant] + 1), 0))
                self._move(next(arriving), _Place(block, row))
        return block

    def _move(self, slot: int, new: _Place) -> None:
        if old := self._places.get(slot):
            kept = self._lengths[slot]
            for source, target in zip(old.block.arrays, new.block.arrays, strict=True):
                target[new.row, :, :kept] = source[old.row, :, :kept]
        self._places[slot] = new

    def _binding(self, block: _Block, first: int, count: int) -> Any:
        if (first, count) not in block.bindings:
            binding = self._session.io_binding()
            for name in self._results:
                binding.bind_output(name)
            for tensor, array in zip(self._spec.tensors, block.arrays, strict=True):
                value = engine.module().OrtValue.ortvalue_from_numpy(array[first : first + count])
                binding.bind_ortvalue_input(tensor.input, value)
                binding.bind_ortvalue_output(tensor.output, value)
            block.bindings[first, count] = binding
        return block.bindings[first, count]
