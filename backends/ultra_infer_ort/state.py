"""This module holds a decoder's KV cache in arrays that ONNX Runtime writes in place.

The cache is made of blocks, and each slot (one sequence) lives in one row of one block. The engine can only run on
rows that are adjacent, so before a batched step its slots are moved into the first rows of one block.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_ort import engine
from ultra_infer_ort.decoder import FusedDecoder, capacity_for, next_power_of_two


class _CacheBlock:
    """Room for the keys and values of `rows` sequences, each of up to `capacity` positions."""

    def __init__(self, past_shapes: Sequence[tuple[int, ...]], rows: int, min_positions: int) -> None:
        self.rows = rows
        self.capacity = capacity_for(min_positions)
        self.arrays = [
            np.zeros((rows, heads, self.capacity, head_size), np.float32) for _, heads, _, head_size in past_shapes
        ]
        """One array for each state tensor, which is both its past and its present."""
        self.bindings: dict[tuple[int, int], Any] = {}
        """The engine's I/O bindings to ranges of rows, by the first row and the number of rows."""


@dataclass(frozen=True)
class _CacheRow:
    """The place where a slot's keys and values are."""

    block: _CacheBlock
    index: int


class InPlaceState:
    """The `State` for a session of a fused decoder on the CPU.

    The engine never reads past a slot's length, so truncating a slot only has to lower that number.
    """

    def __init__(self, session: Any, decoder: FusedDecoder, slots: int) -> None:
        self._session = session
        self._decoder = decoder
        self._spec = decoder.spec
        self._past_shapes = decoder.past_shapes
        self._result_names = decoder.result_names
        self._lengths = [0] * slots
        self._row_of_slot: dict[int, _CacheRow] = {}
        self._constants = ui.SlotConstants()

    def step(
        self, inputs: Mapping[str, NDArray[Any]], slots: Sequence[int], fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        """Append the inputs' tokens to the slots, and return the outputs named in `fetch`, with a row for each slot."""
        token_count = inputs[self._spec.tokens].shape[1]
        # The fused attention takes several tokens after a past only from one sequence at a time.
        together = token_count == 1 and self._decoder.has_dynamic_batch
        run = partial(self._run, token_count=token_count, fetch=fetch)
        results = self._constants.run_in_groups(run, inputs, slots, together)
        for slot in slots:
            self._lengths[slot] += token_count
        return results

    def length(self, slot: int) -> int:
        """Return the number of positions that the slot holds."""
        return self._lengths[slot]

    def truncate(self, slot: int, length: int) -> None:
        """Forget all but the slot's first `length` positions. An empty slot gives up its row."""
        self._lengths[slot] = length
        if length == 0:
            self._row_of_slot.pop(slot, None)

    def copy(self, source: int, target: int, length: int) -> None:
        """Give an empty slot a block of its own, with the first `length` positions of another slot."""
        row = self._private_row(length)
        _copy_positions(self._row_of_slot[source], row, length)
        self._row_of_slot[target] = row
        self._lengths[target] = length
        self._constants.copy(source, target)

    def set_constants(self, slot: int, values: Mapping[str, NDArray[Any]]) -> None:
        """Keep the inputs that all steps of a slot share."""
        self._constants.set(slot, values)

    def close(self) -> None:
        """Free the cache."""
        self._session = None
        self._row_of_slot = {}
        self._constants.clear()

    def _run(
        self, inputs: Mapping[str, NDArray[Any]], slots: Sequence[int], token_count: int, fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        """Run the slots as one batch. The engine gets them in row order, and the results return in `slots` order."""
        lengths = [self._lengths[slot] for slot in slots]
        block = self._make_adjacent(slots, min_positions=max(lengths) + token_count)
        rows = [self._row_of_slot[slot].index for slot in slots]
        first_row = min(rows)
        binding = self._binding_for(block, first_row, len(rows))

        if len(rows) > 1:
            row_order = np.argsort(rows)
            inputs = {name: value[row_order] for name, value in inputs.items()}
            lengths = [lengths[index] for index in row_order]
        constants = self._constants.rows(sorted(slots, key=lambda slot: self._row_of_slot[slot].index))
        for name, value in self._decoder.feed({**inputs, **constants}, lengths).items():
            binding.bind_cpu_input(name, value)
        # Unless they are bound anew, the engine tries to write this step's results over the last step's.
        for name in self._result_names:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)

        values = binding.get_outputs_as_ortvaluevector()
        results = [values[self._result_names.index(name)].numpy() for name in fetch]
        if len(rows) == 1:
            return [result.copy() for result in results]
        slot_order = np.subtract(rows, first_row)
        return [result[slot_order] for result in results]

    def _make_adjacent(self, slots: Sequence[int], min_positions: int) -> _CacheBlock:
        """Return a block with room for `min_positions` in which the slots lie side by side, in any order.

        As little as possible is copied: most of a step's slots ran together in the step before, and stay put.
        """
        current_blocks = [self._row_of_slot[slot].block for slot in slots if slot in self._row_of_slot]
        large_enough = [
            block for block in current_blocks if block.rows >= len(slots) and block.capacity >= min_positions
        ]
        if large_enough and len(slots) == 1:
            return large_enough[0]
        if large_enough:
            block = max(large_enough, key=current_blocks.count)  # The one that holds the most of these slots.
        else:
            block = _CacheBlock(self._past_shapes, next_power_of_two(len(slots)), min_positions)
        self._move_to_first_rows(slots, block)
        if block.rows > 1:
            self._empty_other_shared_blocks(block)
        return block

    def _empty_other_shared_blocks(self, block: _CacheBlock) -> None:
        """Move out the slots that have stayed behind, each of which would keep a block of many rows alive."""
        for slot, row in list(self._row_of_slot.items()):
            if row.block.rows > 1 and row.block is not block:
                self._move(slot, self._private_row(self._lengths[slot]))

    def _private_row(self, length: int) -> _CacheRow:
        """Return the only row of a new block, in which a sequence of this length can go on."""
        return _CacheRow(_CacheBlock(self._past_shapes, rows=1, min_positions=length + 1), 0)

    def _move_to_first_rows(self, slots: Sequence[int], block: _CacheBlock) -> None:
        """Fill the block's first rows with the slots. Any other slot found there moves to a block of its own."""
        slot_in_row = {
            row.index: slot for slot, row in self._row_of_slot.items() if row.block is block and row.index < len(slots)
        }
        slots_to_move = [slot for slot in slots if slot not in slot_in_row.values()]
        for index in range(len(slots)):
            occupant = slot_in_row.get(index)
            if occupant in slots:
                continue
            if occupant is not None:
                self._move(occupant, self._private_row(self._lengths[occupant]))
            self._move(slots_to_move.pop(0), _CacheRow(block, index))

    def _move(self, slot: int, target: _CacheRow) -> None:
        """Give the slot another row, and copy there whatever keys and values it has."""
        source = self._row_of_slot.get(slot)
        if source is not None:
            _copy_positions(source, target, self._lengths[slot])
        self._row_of_slot[slot] = target

    def _binding_for(self, block: _CacheBlock, first_row: int, row_count: int) -> Any:
        """Return an I/O binding in which these rows are both the past and the present. It is made only once."""
        key = (first_row, row_count)
        if key not in block.bindings:
            binding = self._session.io_binding()
            for name in self._result_names:  # They are bound first, so that they come first among the outputs.
                binding.bind_output(name)
            for tensor, array in zip(self._spec.tensors, block.arrays, strict=True):
                value = engine.module().OrtValue.ortvalue_from_numpy(array[first_row : first_row + row_count])
                binding.bind_ortvalue_input(tensor.input, value)
                binding.bind_ortvalue_output(tensor.output, value)
            block.bindings[key] = binding
        return block.bindings[key]


def _copy_positions(source: _CacheRow, target: _CacheRow, length: int) -> None:
    for source_array, target_array in zip(source.block.arrays, target.block.arrays, strict=True):
        target_array[target.index, :, :length] = source_array[source.index, :, :length]
