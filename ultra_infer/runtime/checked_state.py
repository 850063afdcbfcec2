"""A backend's state behind the runtime's checks and its gate."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ultra_infer.base.errors import ConfigError, InferenceError, InputError, ModelError, suggest
from ultra_infer.contract.state import State, StateSpec
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.inputs import InputChecker
from ultra_infer.runtime.loading import Loaded


class CheckedState:
    def __init__(self, loaded: Loaded, spec: StateSpec, slots: int) -> None:
        if not isinstance(slots, int | np.integer) or slots < 1:
            raise ConfigError(f"a state needs at least one slot, got {slots!r}")
        fed = {tensor.output for tensor in spec.tensors}
        outputs = [info.name for info in loaded.outputs]
        absent = ({spec.tokens} | spec.owned) - {info.name for info in loaded.inputs} | fed - set(outputs)
        if absent:
            raise ModelError(f"the state names {sorted(absent)}, which the model does not have")
        self._gate, self._slots, self._tokens = loaded.gate, int(slots), spec.tokens
        self._fetchable = [name for name in outputs if name not in fed]
        self._check = InputChecker([info for info in loaded.inputs if info.name not in spec.owned], {})
        self._lock = threading.Lock()
        with self._gate as backend:
            self._state: State | None = self._gate.own(backend.new_state(spec, slots))
        self.first_step: int = getattr(self._state, "first_step", 0)

    def step(self, inputs: Mapping[str, Any], slots: Sequence[int], fetch: Sequence[str]) -> list[Array]:
        checked = self._check(inputs)
        if not len(slots) or len(set(slots)) != len(slots):
            raise InputError(f"a step takes one or more different slots, got {list(slots)}")
        for slot in slots:
            self._check_slot(slot)
        for name, value in checked.items():
            if value.shape[:1] != (len(slots),):
                raise InputError(f"{name!r} must have a row for each of {len(slots)} slots, got {list(value.shape)}")
        if not checked[self._tokens].shape[1]:
            raise InputError(f"a step needs at least one new position in {self._tokens!r}")
        for name in fetch:
            if name not in self._fetchable:
                raise InputError(f"{name!r} cannot be fetched. {suggest(name, self._fetchable)}")
        with self._gate, self._lock:
            return self._open().step(checked, slots, fetch)

    def length(self, slot: int) -> int:
        self._check_slot(slot)
        return self._open().length(slot)

    def truncate(self, slot: int, length: int) -> None:
        if not 0 <= length <= self.length(slot):
            raise InputError(f"slot {slot} has {self.length(slot)} positions, and cannot be cut to {length}")
        with self._gate, self._lock:
            self._open().truncate(slot, length)

    def close(self) -> None:
        if self.is_open:
            with self._gate, self._lock:
                self._open().close()
        self._state = None

    @property
    def is_open(self) -> bool:
        return self._state is not None and self._gate.is_open

    def _open(self) -> State:
        if self._state is None or not self._gate.is_open:
            raise InferenceError("this state, or its runtime, is closed")
        return self._state

    def _check_slot(self, slot: int) -> None:
        if not 0 <= slot < self._slots:
            raise InputError(f"there is no slot {slot}: this state has {self._slots}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
