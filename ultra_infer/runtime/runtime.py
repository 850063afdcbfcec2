"""One model on one backend."""

import contextlib
import copy
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from ultra_infer.base.errors import AccuracyWarning, ConfigError, ModelError, UltraInferError
from ultra_infer.compat_runtime.runtime_calls import RuntimeCalls
from ultra_infer.contract.buffer import Buffer, HostBuffer
from ultra_infer.contract.option import FASTEST, RuntimeOption
from ultra_infer.contract.state import StateSpec
from ultra_infer.ir.tensor import Array, TensorInfo
from ultra_infer.runtime import selection
from ultra_infer.runtime.binding import bind_inputs, bind_outputs
from ultra_infer.runtime.checked_state import CheckedState
from ultra_infer.runtime.fastest import Contest
from ultra_infer.runtime.inputs import InputChecker, sample_inputs
from ultra_infer.runtime.loading import Loaded, load_first, load_on
from ultra_infer.runtime.selection import Candidate

logger = logging.getLogger(__name__)

Trial: TypeAlias = "Mapping[str, Any] | Callable[[Runtime], Sequence[Array]]"
"""What `backend="fastest"` times: inputs, or a function that uses a runtime and returns arrays to compare."""


class Runtime(RuntimeCalls):
    """Loads at once. `infer` may be called from many threads."""

    def __init__(self, option: RuntimeOption, *, trial: "Trial | None" = None) -> None:
        if not isinstance(option, RuntimeOption):
            raise ConfigError(f"Runtime takes RuntimeOption(model=...), got {type(option).__name__}")
        self._load(option, trial)
        self._warn()

    def _load(self, option: RuntimeOption, trial: "Trial | None") -> None:
        super().__init__()
        self._option = option = option.snapshot()
        if option.model is None:
            raise ConfigError("the option has no model. Give RuntimeOption(model=...) a path or ONNX bytes.")
        selection.check_model(option)
        ranked = selection.candidates(option)
        self._metadata = option.graph().metadata if option.model_format == ".onnx" else {}
        self._undecided: Contest | None = None
        self._deciding = threading.Lock()
        if option.backend == FASTEST:
            ranked = self._put_fastest_first(ranked, trial)
        self._adopt(load_first(ranked, option))

    @property
    def inputs(self) -> list[TensorInfo]:
        return list(self._loaded.inputs)

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._loaded.outputs)

    @property
    def backend_name(self) -> str:
        """What really runs the model."""
        return self._loaded.name

    @property
    def device(self) -> str:
        return self._option.device

    @property
    def precision(self) -> str:
        """The precision that was asked for, or else the file's own."""
        return self._loaded.precision

    @property
    def metadata(self) -> dict[str, str]:
        """The ONNX model's own key-value pairs."""
        return dict(self._metadata)

    def infer(self, inputs: Mapping[str, Any]) -> list[Array]:
        """The outputs, in the model's order. They are the caller's, and the inputs are never written to."""
        checked = self._check(inputs)
        if self._undecided:
            self._decide(checked)
        with self._loaded.gate as backend:
            return backend.infer(checked)

    def allocate(self, info: TensorInfo) -> Buffer:
        """Memory on this runtime's device, for `infer_into`. Device memory is freed with the runtime."""
        self._decide(None)
        with self._loaded.gate as backend:
            buffer = backend.allocate(info)
        return buffer if isinstance(buffer, HostBuffer) else self._loaded.gate.own(buffer)

    def infer_into(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        """Runs without copies, on arrays, buffers or device arrays, and fills the outputs that are given.

        An array must have the output's exact shape. A buffer from `allocate` takes any.
        """
        self._decide(None)
        with self._loaded.gate as backend:
            bound = bind_inputs(inputs, self._check, backend)
            backend.infer_into(bound, bind_outputs(outputs, self._loaded.outputs, bound, backend))

    def new_state(self, spec: StateSpec | None = None, slots: int = 1) -> CheckedState:
        """A cache for `slots` sequences. Without `spec`, the model's metadata says what feeds what."""
        spec = spec or StateSpec.from_metadata(self._metadata)
        if spec is None:
            raise ModelError("the model's metadata describes no state. Pass a StateSpec.")
        self._decide(None)
        return CheckedState(self._loaded, spec, slots)

    def device_memory(self) -> int | None:
        """The bytes in use on the device, by all processes. None for a CPU, or where the backend cannot tell."""
        with self._loaded.gate as backend:
            return backend.device_memory(self._option)

    def clone(self) -> Self:
        """Another runtime of this model on the same backend, with its own bindings and its own life."""
        return self._on(self.backend_name)

    def close(self) -> None:
        """Waits for calls that are under way, then frees the engine. A second call does nothing."""
        self._decide(None)
        self._loaded.gate.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Runtime on {self.backend_name} {self._loaded.version}, {self.device}, {self.precision}>"

    def _adopt(self, loaded: Loaded) -> None:
        self._loaded, self._check = loaded, InputChecker(loaded.inputs, self._option.shapes)
        self._option.drop_parsed_graph()  # The engine has its own copy of weights that were inside the file.
        logger.info("loaded on %s (%s, %s)", loaded.name, self._option.device, loaded.precision)

    def _warn(self) -> None:
        for message in self._loaded.warnings:
            warnings.warn(message, AccuracyWarning, stacklevel=3)

    def _on(self, backend: str) -> Self:
        """Does not warn: a clone's warnings are known, and those of a backend that loses a race do not matter."""
        option, runtime = copy.copy(self._option), object.__new__(type(self))
        option.backend = backend
        runtime._load(option, None)
        return runtime

    def _put_fastest_first(self, ranked: list[Candidate], trial: "Trial | None") -> list[Candidate]:
        option = self._option
        able = [
            one
            for one in ranked
            if option.precision in (None, *one.support.precisions)
            and option.model_format in (".onnx", *one.backend.formats)
        ]
        if len(able) < 2 or option.model_format != ".onnx":
            return ranked
        contest = Contest(able, option, _describe(trial))
        winner = contest.remembered()
        if winner is None and trial is not None:
            winner = self._race(contest, trial)
        elif winner is None and (sample := sample_inputs(option.graph().inputs, option.shapes)) is not None:
            with contextlib.suppress(UltraInferError):  # Made-up values may not suit the model.
                winner = self._race(contest, sample)
        if winner is None:
            self._undecided = contest
        return sorted(ranked, key=lambda one: one is not winner)

    def _race(self, contest: Contest, trial: "Trial") -> Candidate:
        @contextlib.contextmanager
        def contestant(one: Candidate) -> Iterator[tuple[Callable[[], Sequence[Array]], str]]:
            with self._on(one.name) as runtime:
                yield (lambda: trial(runtime) if callable(trial) else runtime.infer(trial)), runtime.precision

        return contest.run(contestant)

    def _decide(self, inputs: Mapping[str, Array] | None) -> None:
        """Makes a choice that had to wait for the first input. With None, stays on the present backend."""
        if self._undecided is None:
            return
        with self._deciding:
            if self._undecided and inputs is not None:
                with self._loaded.gate as backend:
                    backend.infer(inputs)  # An input that fails leaves the choice to the next one.
                winner = selection.candidate(self._loaded.name, self._option)
                self._loaded.gate.close()
                try:
                    winner = self._race(self._undecided, inputs)
                finally:
                    self._adopt(load_on(winner, self._option))
                    self._undecided = None
                self._warn()
            self._undecided = None


def _describe(trial: "Trial | None") -> object:
    if callable(trial):
        return getattr(trial, "__qualname__", type(trial).__qualname__)
    return trial and {name: np.shape(value) for name, value in trial.items()}
