"""This module holds a decoder's KV cache in the variables of OpenVINO's infer requests.

Slots (sequences) that run together share one request, with a row each. The engine can only append to a variable, so
keys that were truncated, and the padding of short rows, stay there and are hidden from attention by their position.
When a slot joins, or too much is hidden, the visible keys are copied into a new request. A slot that a step leaves out
waits in arrays of its own.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_openvino import engine
from ultra_infer_openvino.buffers import input_ports, run_request
from ultra_infer_openvino.chunk_reader import ChunkReader, Contents
from ultra_infer_openvino.integer_checks import IntegerCheck, apply_checks
from ultra_infer_openvino.lowering import BEAM_INDEX, FusableDecoder

_HIDDEN_POSITION = 2**30
"""The position of a key that no query may see. It is later than any query, so the causal mask hides it."""

_MAX_HIDDEN_KEYS = 256
"""Each hidden key costs time at every step, while copying the variables costs as much as several steps."""


class _SlotBatch:
    """An infer request, whose variables have a row for each of the slots that last ran together in it."""

    def __init__(self, request: Any, slots: Sequence[int], key_positions: NDArray[Any]) -> None:
        self.request = request
        self.slots = list(slots)
        """The slot in each row."""
        self.key_positions = key_positions
        """The position of each key in the variables, as of the last step that finished. Its shape is [rows, keys]."""
        self.interrupted_rows: list[int] | None = None
        """The rows of a step that did not finish. It may have appended keys, and dropped the other rows."""

    def hide_from(self, slot: int, length: int) -> None:
        """Hide the slot's keys at position `length` and later."""
        positions = self.key_positions[self.slots.index(slot)]
        positions[positions >= length] = _HIDDEN_POSITION

    def contents_of(self, slots: Sequence[int]) -> dict[int, Contents]:
        """Return a copy of these slots' visible keys and values."""
        contents: dict[int, Contents] = {slot: {} for slot in slots}
        for variable in self.request.query_state():
            all_rows = variable.state.data
            for slot in slots:
                contents[slot][variable.name] = self._visible_part(slot, all_rows)
        return contents

    def _visible_part(self, slot: int, variable: NDArray[Any]) -> NDArray[Any]:
        """Return the slot's visible keys or values, as [heads, length, head size], from a variable's contents."""
        row = self.slots.index(slot)
        row_in_variable = row
        if self.interrupted_rows and len(variable) < len(self.slots):  # The step did drop the other rows.
            row_in_variable = self.interrupted_rows.index(row)
        visible_keys = np.flatnonzero(self.key_positions[row] != _HIDDEN_POSITION)
        return np.asarray(variable[row_in_variable].take(visible_keys, axis=1))


class VariableState:
    """The `State` for a compiled model that `make_stateful` has rewritten."""

    first_step = 2048
    """The most tokens to read into an empty slot in one step.

    Only then does the engine use its matrix kernels for attention, and the prompt needs no `ChunkReader`.
    """

    def __init__(
        self,
        compiled_model: Any,
        chunk_reader: ChunkReader,
        decoder: FusableDecoder,
        slots: int,
        integer_checks: Sequence[IntegerCheck],
    ) -> None:
        past_names = {tensor.input for tensor in decoder.spec.tensors}
        present_names = {tensor.output for tensor in decoder.spec.tensors}
        inputs = decoder.graph.inputs
        input_names = [info.name for info in inputs if info.name not in past_names]
        self._compiled_model = compiled_model
        self._chunk_reader: ChunkReader | None = chunk_reader
        self._decoder = decoder
        self._integer_checks = [check for check in integer_checks if check.input_name not in decoder.spec.owned]
        self._input_ports = input_ports(compiled_model, [*input_names, BEAM_INDEX])
        self._result_names = [info.name for info in decoder.graph.outputs if info.name not in present_names]
        self._has_dynamic_batch = all(info.shape and info.shape[0] == -1 for info in inputs)
        self._lengths = [0] * slots
        self._batch_of_slot: dict[int, _SlotBatch] = {}
        self._waiting: dict[int, Contents] = {}
        """The keys and values of the slots that are in no batch. They may be longer than their slots."""
        self._constants = ui.SlotConstants()
        self._new_tensor = engine.module().Tensor

    def step(
        self, inputs: Mapping[str, NDArray[Any]], slots: Sequence[int], fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        """Append the inputs' tokens to the slots, and return the outputs named in `fetch`, with a row for each slot."""
        inputs = apply_checks(self._integer_checks, inputs)
        token_count = inputs[self._decoder.spec.tokens].shape[1]
        reader = self._chunk_reader
        if reader and len(slots) == 1 and reader.pays_for(self._lengths[slots[0]], token_count):
            results = self._read_chunk(reader, {**inputs, **self._constants.rows(slots)}, slots[0], fetch)
        else:
            run = partial(self._run, token_count=token_count, fetch=fetch)
            results = self._constants.run_in_groups(run, inputs, slots, together=self._has_dynamic_batch)
        for slot in slots:
            self._lengths[slot] += token_count
        return results

    def length(self, slot: int) -> int:
        """Return the number of positions that the slot holds."""
        return self._lengths[slot]

    def truncate(self, slot: int, length: int) -> None:
        """Forget all but the slot's first `length` positions."""
        self._lengths[slot] = length
        if length == 0:
            self._batch_of_slot.pop(slot, None)
            self._waiting.pop(slot, None)

    def copy(self, source: int, target: int, length: int) -> None:
        """Give an empty slot the first `length` positions of another. A waiting slot's arrays never change."""
        if source in self._waiting:
            self._waiting[target] = self._waiting[source]
        else:
            self._waiting[target] = self._read(self._batch_of_slot[source], [source])[source]
        self._batch_of_slot.pop(target, None)
        self._lengths[target] = length
        self._constants.copy(source, target)

    def set_constants(self, slot: int, values: Mapping[str, NDArray[Any]]) -> None:
        """Keep the inputs that all steps of a slot share."""
        self._constants.set(slot, values)

    def close(self) -> None:
        """Free the requests, and with them the cache."""
        self._compiled_model = None
        self._chunk_reader = None
        self._batch_of_slot = {}
        self._waiting = {}
        self._constants.clear()

    def _read_chunk(
        self, reader: ChunkReader, inputs: Mapping[str, NDArray[Any]], slot: int, fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        if slot in self._batch_of_slot:
            self._move_out(self._batch_of_slot[slot], [slot])
        results, self._waiting[slot] = reader.read(inputs, self._waiting[slot], self._lengths[slot], fetch)
        return results

    def _run(
        self, inputs: Mapping[str, NDArray[Any]], slots: Sequence[int], token_count: int, fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        """Run the slots as one batch. The engine gets them in row order, and the results return in `slots` order."""
        batch = self._batch_for(slots)
        rows = sorted(batch.slots.index(slot) for slot in slots)
        slots_by_row = [batch.slots[row] for row in rows]
        lengths = np.array([self._lengths[slot] for slot in slots_by_row], np.int64)
        new_positions = lengths[:, None] + np.arange(token_count)
        key_positions = np.concatenate([batch.key_positions[rows], new_positions], axis=1)

        to_row_order = [slots.index(slot) for slot in slots_by_row]
        feed = {name: value[to_row_order] for name, value in inputs.items()}
        feed[self._decoder.key_positions] = key_positions
        feed[BEAM_INDEX] = np.array(rows, np.int32)
        feed[str(self._decoder.spec.lengths)] = lengths
        given = {name: self._new_tensor(array) for name, array in feed.items()}
        constants = self._constants.rows(slots_by_row)
        given |= {name: self._new_tensor(array, shared_memory=True) for name, array in constants.items()}
        tensors = {port: given[name] for name, port in self._input_ports.items()}

        batch.interrupted_rows = rows  # This stays set if the call raises.
        run_request(batch.request, tensors, share_outputs=True)
        batch.slots, batch.key_positions, batch.interrupted_rows = slots_by_row, key_positions, None

        to_slot_order = [slots_by_row.index(slot) for slot in slots]
        results = [batch.request.get_output_tensor(self._result_names.index(name)) for name in fetch]
        return [result.data[to_slot_order] for result in results]  # Indexing with a list also makes a copy.

    def _batch_for(self, slots: Sequence[int]) -> _SlotBatch:
        """Return a batch that holds these slots, and no other slot that is in use."""
        batch = self._batch_of_slot.get(slots[0])
        if batch is not None and self._can_continue(batch, slots):
            # A step drops every row that it does not run.
            self._move_out(batch, [slot for slot in self._slots_in(batch) if slot not in slots])
            for slot in slots:
                batch.hide_from(slot, self._lengths[slot])
            return batch

        for old_batch in {self._batch_of_slot[slot] for slot in slots if slot in self._batch_of_slot}:
            self._move_out(old_batch, self._slots_in(old_batch))
        batch = self._new_batch(slots)
        for slot in slots:
            self._batch_of_slot[slot] = batch
            self._waiting.pop(slot, None)
        return batch

    def _slots_in(self, batch: _SlotBatch) -> list[int]:
        return [slot for slot, its_batch in self._batch_of_slot.items() if its_batch is batch]

    def _can_continue(self, batch: _SlotBatch, slots: Sequence[int]) -> bool:
        """Return whether the slots can run in this batch, with no copy of their own keys."""
        if not set(slots).issubset(self._slots_in(batch)) or batch.interrupted_rows:
            return False
        stored_keys: int = batch.key_positions.shape[1]
        longest = max(self._lengths[slot] for slot in slots)
        return stored_keys - longest <= _MAX_HIDDEN_KEYS

    def _read(self, batch: _SlotBatch, slots: Sequence[int]) -> dict[int, Contents]:
        for slot in slots:
            batch.hide_from(slot, self._lengths[slot])
        return batch.contents_of(slots) if slots else {}

    def _move_out(self, batch: _SlotBatch, slots: Sequence[int]) -> None:
        """Let these slots of a batch wait outside it."""
        self._waiting.update(self._read(batch, [slot for slot in slots if self._lengths[slot] > 0]))
        for slot in slots:
            del self._batch_of_slot[slot]

    def _new_batch(self, slots: Sequence[int]) -> _SlotBatch:
        """Return a batch of slots that are waiting or empty. Short rows end in hidden padding."""
        lengths = np.array([self._lengths[slot] for slot in slots])
        positions = np.arange(lengths.max())
        key_positions = np.where(positions < lengths[:, None], positions, _HIDDEN_POSITION)
        batch = _SlotBatch(self._compiled_model.create_infer_request(), slots, key_positions)
        contents_of_row = {row: self._waiting[slot] for row, slot in enumerate(slots) if self._lengths[slot] > 0}
        if not contents_of_row:
            return batch

        for variable in batch.request.query_state():
            heads, _, head_size = next(iter(contents_of_row.values()))[variable.name].shape
            joined = np.zeros((len(slots), heads, len(positions), head_size), np.float32)
            for row, contents in contents_of_row.items():
                joined[row, :, : lengths[row]] = contents[variable.name][:, : lengths[row]]
            variable.state = self._new_tensor(joined)
        return batch
