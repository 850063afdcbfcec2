"""Keys and values that the engine writes in place, in one buffer for both past and present."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer_ort import engine

_FIRST_CAPACITY = 256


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
        self._session, self._spec = session, spec
        self._results = [info.name for info in outputs if info.name not in fed]
        self._lengths, self._bindings = [0] * slots, [None] * slots
        empty = [np.empty((1, shapes[t.input][1], 0, shapes[t.input][3]), np.float32) for t in spec.tensors]
        self._caches = [empty] * slots

    def step(
        self, inputs: Mapping[str, NDArray[Any]], slots: Sequence[int], fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        new, rows = inputs[self._spec.tokens].shape[1], []
        for row, slot in enumerate(slots):
            binding = self._with_room(slot, self._lengths[slot] + new)
            feed = {name: value[row : row + 1] for name, value in inputs.items()}
            feed[str(self._spec.lengths)] = np.array([self._lengths[slot]], np.int64)
            for name, value in feed.items():
                binding.bind_cpu_input(name, value)
            for name in self._results:  # Else it would take the last step's result for the place of this one's.
                binding.bind_output(name)
            self._session.run_with_iobinding(binding)
            values = binding.get_outputs_as_ortvaluevector()
            rows.append([values[self._results.index(name)].numpy().copy() for name in fetch])
        results = rows[0] if len(rows) == 1 else [np.concatenate(parts) for parts in zip(*rows, strict=True)]
        for slot in slots:
            self._lengths[slot] += new
        return results

    def length(self, slot: int) -> int:
        return self._lengths[slot]

    def truncate(self, slot: int, length: int) -> None:
        self._lengths[slot] = length

    def close(self) -> None:
        self._session, self._bindings, self._caches = None, [], []

    def _with_room(self, slot: int, needed: int) -> Any:
        old, kept = self._caches[slot], self._lengths[slot]
        if needed > old[0].shape[2]:
            capacity, binding = max(_FIRST_CAPACITY, 1 << (needed - 1).bit_length()), self._session.io_binding()
            grown = [np.zeros((*cache.shape[:2], capacity, cache.shape[3]), np.float32) for cache in old]
            for name in self._results:
                binding.bind_output(name)
            for tensor, before, cache in zip(self._spec.tensors, old, grown, strict=True):
                cache[:, :, :kept] = before[:, :, :kept]
                value = engine.module().OrtValue.ortvalue_from_numpy(cache)
                binding.bind_ortvalue_input(tensor.input, value)
                binding.bind_ortvalue_output(tensor.output, value)
            self._caches[slot], self._bindings[slot] = grown, binding
        return self._bindings[slot]
