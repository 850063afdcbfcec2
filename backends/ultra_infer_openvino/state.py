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


class _Slot:
    def __init__(self, request: Any) -> None:
        self.request, self.length = request, 0
        self.positions = np.empty(0, np.int64)
        """Of the keys in the variables, as far as is known."""
        self.sure = True
        """False after a step that was cut short, which may have appended more."""

    def settle(self) -> None:
        """Hides the keys from `length` on, and takes hidden keys out once they are many."""
        if len(self.positions) == self.length and self.sure:
            return
        self.positions[self.positions >= self.length] = _HIDDEN
        if not self.sure or not self.length or len(self.positions) - self.length > _MOST_HIDDEN:
            kept = np.flatnonzero(self.positions != _HIDDEN)
            variables = self.request.query_state() if self.length else []
            values = [engine.module().Tensor(variable.state.data.take(kept, 2)) for variable in variables]
            self.request.reset_state()
            for variable, value in zip(variables, values, strict=True):
                variable.state = value
            self.positions, self.sure = np.arange(self.length), True


class VariableState:
    def __init__(self, compiled: Any, decoder: Stateful, slots: int, guards: Sequence[Guard]) -> None:
        spec, graph = decoder.spec, decoder.graph
        pasts, presents = {t.input for t in spec.tensors}, {t.output for t in spec.tensors}
        self._decoder, self._guards = decoder, [guard for guard in guards if guard.name not in spec.owned]
        self._ports = ports_of(compiled, [*(info.name for info in graph.inputs if info.name not in pasts), BEAMS])
        self._results = [info.name for info in graph.outputs if info.name not in presents]
        self._slots = [_Slot(compiled.create_infer_request()) for _ in range(slots)]
        self._tensor, self._infer = engine.module().Tensor, engine.module()._pyopenvino.InferRequest.infer

    def step(
        self, inputs: Mapping[str, NDArray[Any]], slots: Sequence[int], fetch: Sequence[str]
    ) -> list[NDArray[Any]]:
        inputs = {**inputs, **{guard.name: guard(inputs[guard.name]) for guard in self._guards}}
        new = inputs[self._decoder.spec.tokens].shape[1]
        rows = [
            self._run(self._slots[slot], {name: value[row : row + 1] for name, value in inputs.items()}, new, fetch)
            for row, slot in enumerate(slots)
        ]
        results = rows[0] if len(rows) == 1 else [np.concatenate(parts) for parts in zip(*rows, strict=True)]
        for slot in slots:
            self._slots[slot].length += new
        return results

    def length(self, slot: int) -> int:
        return self._slots[slot].length

    def truncate(self, slot: int, length: int) -> None:
        self._slots[slot].length = length

    def close(self) -> None:
        self._slots = []

    def _run(self, slot: _Slot, feed: dict[str, NDArray[Any]], new: int, fetch: Sequence[str]) -> list[NDArray[Any]]:
        slot.settle()
        positions = np.concatenate([slot.positions, np.arange(slot.length, slot.length + new)])
        feed[self._decoder.key_positions], feed[BEAMS] = positions[None], np.zeros(1, np.int32)
        feed[str(self._decoder.spec.lengths)] = np.array([slot.length], np.int64)
        slot.sure = False
        self._infer(slot.request, {port: self._tensor(feed[name]) for name, port in self._ports.items()}, True, True)
        slot.positions, slot.sure = positions, True
        return [slot.request.get_output_tensor(self._results.index(name)).data.copy() for name in fetch]
