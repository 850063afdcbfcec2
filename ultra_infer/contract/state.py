"""State that a model carries from step to step, such as a decoder's keys and values."""

import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from ultra_infer.base.errors import ModelError
from ultra_infer.contract.buffer import Buffer, HostBuffer
from ultra_infer.ir.tensor import Array, TensorInfo

if TYPE_CHECKING:
    from ultra_infer.contract.backend import Backend

_METADATA_KEY = "ultra_infer.state"


@dataclass(frozen=True)
class StateTensor:
    """`output` is `input` with the step's new positions appended along `axis`. Axis 0 is the batch."""

    input: str
    output: str
    axis: int


@dataclass(frozen=True)
class StateSpec:
    """Which outputs feed which inputs, and which other inputs the state fills in."""

    tensors: tuple[StateTensor, ...]
    tokens: str
    """The caller's input whose axis 1 counts a step's new positions."""
    positions: str | None = None
    """[batch, new]: the index of each new position in its sequence."""
    mask: str | None = None
    """[batch, past + new]: 1 at each position that counts."""
    lengths: str | None = None
    """[batch]: how many positions each row had before this step."""

    @property
    def owned(self) -> set[str]:
        """The inputs that the caller of `step` leaves out."""
        filled = (self.positions, self.mask, self.lengths)
        return {tensor.input for tensor in self.tensors} | {name for name in filled if name}

    def to_metadata(self) -> dict[str, str]:
        return {_METADATA_KEY: json.dumps(asdict(self))}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self | None:
        if _METADATA_KEY not in metadata:
            return None
        try:
            fields = json.loads(metadata[_METADATA_KEY])
            return cls(**fields | {"tensors": tuple(StateTensor(**tensor) for tensor in fields["tensors"])})
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(f"the model's metadata {_METADATA_KEY!r} is damaged: {error}") from error


class State(Protocol):
    """One slot per sequence. The runtime checks every argument before a backend's state sees it.

    One that reads a prompt far faster in one step than in several may set `first_step` to the most tokens for that.
    """

    def step(self, inputs: Mapping[str, Array], slots: Sequence[int], fetch: Sequence[str]) -> list[Array]:
        """Advances `slots`, all or none. Each input and each fetched output has one row per slot."""

    def length(self, slot: int) -> int: ...

    def truncate(self, slot: int, length: int) -> None:
        """Forgets all but the first `length` positions."""

    def close(self) -> None: ...


class BufferedState:
    """The state that any backend gets: slots run one by one, between two sets of buffers that swap."""

    def __init__(self, backend: "Backend", spec: StateSpec, slots: int) -> None:
        self._backend, self._spec = backend, spec
        self._infos = {info.name: info for info in backend.get_input_infos()}
        self._output_infos = {info.name: info for info in backend.get_output_infos()}
        self._lengths = [0] * slots
        with ExitStack() as stack:
            empty = [self._empty(tensor) for tensor in spec.tensors]
            self._past, self._next = (
                [[stack.enter_context(backend.allocate(info)) for info in empty] for _ in range(slots)]
                for _ in range(2)
            )
            self._stack = stack.pop_all()

    def _empty(self, tensor: StateTensor) -> TensorInfo:
        info = self._infos[tensor.input]
        shape = [1 if axis == 0 else 0 if axis == tensor.axis else dim for axis, dim in enumerate(info.shape or ())]
        if not 0 < tensor.axis < len(shape) or -1 in shape:
            raise ModelError(f"only the batch and axis {tensor.axis} of a state may be dynamic, got {info}")
        return TensorInfo(info.name, shape, info.dtype)

    def step(self, inputs: Mapping[str, Array], slots: Sequence[int], fetch: Sequence[str]) -> list[Array]:
        new = inputs[self._spec.tokens].shape[1]
        rows = [
            self._run({name: value[row : row + 1] for name, value in inputs.items()}, slot, new, fetch)
            for row, slot in enumerate(slots)
        ]
        results = rows[0] if len(rows) == 1 else [np.concatenate(parts) for parts in zip(*rows, strict=True)]
        for slot in slots:
            self._past[slot], self._next[slot] = self._next[slot], self._past[slot]
            self._lengths[slot] += new
        return results

    def _run(self, inputs: dict[str, Array], slot: int, new: int, fetch: Sequence[str]) -> list[Array]:
        spec, past = self._spec, self._lengths[slot]
        for name, value in (
            (spec.positions, np.arange(past, past + new)[None]),
            (spec.mask, np.ones((1, past + new))),
            (spec.lengths, np.array([past])),
        ):
            if name:
                inputs[name] = value.astype(self._infos[name].dtype)
        bound: dict[str, Buffer] = {name: HostBuffer(value, borrowed=True) for name, value in inputs.items()}
        bound.update(zip((tensor.input for tensor in spec.tensors), self._past[slot], strict=True))
        outputs: dict[str, Buffer] = {name: HostBuffer.zeros(self._output_infos[name]) for name in fetch}
        outputs.update(zip((tensor.output for tensor in spec.tensors), self._next[slot], strict=True))
        self._backend.infer_into(bound, outputs)
        return [outputs[name].read() for name in fetch]

    def length(self, slot: int) -> int:
        return self._lengths[slot]

    def truncate(self, slot: int, length: int) -> None:
        if length == self._lengths[slot]:
            return
        for tensor, past, kept in zip(self._spec.tensors, self._past[slot], self._next[slot], strict=True):
            kept.write(past.read().take(np.arange(length), tensor.axis))
        self._past[slot], self._next[slot] = self._next[slot], self._past[slot]
        self._lengths[slot] = length

    def close(self) -> None:
        self._stack.close()
