"""A decoder on its backend."""

import dataclasses
import logging
import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ultra_infer.base.errors import AccuracyWarning, InferenceError, ModelError, UnsupportedError
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.contract.state import StateSpec, StateTensor
from ultra_infer.generation.results import GpuMemory
from ultra_infer.generation.sampler_graph import sampler_model, with_sampler
from ultra_infer.generation.sampling import STEPS
from ultra_infer.generation.stepping import Stepper
from ultra_infer.graph import is_quantised
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array
from ultra_infer.nn import FIRST_LOGIT, IMAGE_ROWS
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.runtime.selection import candidates, check_model

logger = logging.getLogger(__name__)

CACHE_SWITCH = "use_cache_branch"
"""An input of the decoders that Optimum has merged from two graphs."""


class Decoder:
    """Loads on first use. It loads once more if sampling moves into its graph, and each cache is then filled again."""

    def __init__(self, graphs: GraphSet, role: str, option: RuntimeOption, batch_size: int) -> None:
        self._graphs, self._role, self.batch_size = graphs, role, batch_size
        self._steppers: list[Stepper] = []
        self._option = option = option.snapshot()
        check_model(option)
        candidates(option)
        self.graph = option.graph()
        if option.precision == "fp32" and is_quantised(self.graph):
            logger.warning("%s has quantised weights, which fp32 cannot restore. Load the checkpoint.", self.graph)
        self.spec = StateSpec.from_metadata(self.graph.metadata) or _exported_state(self.graph)
        self.inputs = {info.name: info for info in self.graph.inputs}
        logits = next((info for info in self.graph.outputs if info.name == "logits"), None)
        if logits is None or not logits.shape or logits.shape[-1] < 1:
            raise ModelError(f"{self.graph} needs an output 'logits' that states the size of the vocabulary")
        self.vocabulary, self.device = logits.shape[-1], option.device
        self.load_seconds = 0.0
        self._steps: Sequence[str] | None = None
        self._memory: GpuMemory | None = None
        self._runtime: Runtime | None = None
        self._closed, self._lock = False, threading.RLock()

    @property
    def is_loaded(self) -> bool:
        return self._runtime is not None

    def runtime(self) -> Runtime:
        with self._lock:
            if self._closed:
                raise InferenceError("this model is closed")
            if self._runtime is None:
                start = time.perf_counter()
                self._runtime = self._graphs.take(self._role, self._trial)
                self.load_seconds = time.perf_counter() - start
                if (used := self._runtime.device_memory()) is not None:
                    self._memory = GpuMemory(self._runtime.loaded_backend.memory_before, used, used)
            return self._runtime

    def new_slot(self) -> tuple[Runtime, Stepper, int]:
        """In a state that `batch_size` sequences share."""
        with self._lock:
            runtime = self.runtime()
            for stepper in self._steppers:
                if (slot := stepper.take()) is not None:
                    return runtime, stepper, slot
            self._steppers.append(Stepper(runtime.new_state(self.spec, self.batch_size), self.batch_size))
            return self.new_slot()

    def steps_in_graph(self) -> Sequence[str]:
        """The longest start of the sampler chain that the backend can run. From now on, the graph has it."""
        with self._lock:
            if self._steps is None:
                plain = self.runtime()
                option = dataclasses.replace(self._option, backend=plain.backend_name)
                steps = self._supported(option)
                if steps != STEPS:
                    logger.warning(
                        "%s lacks an operator for %s, so that runs on the host",
                        option.backend,
                        ", ".join(STEPS[len(steps) :]),
                    )
                if steps:
                    self._steppers = []
                    self._runtime = Runtime(
                        dataclasses.replace(option, model=with_sampler(self.graph, steps, self.vocabulary))
                    )
                self._steps = steps
            return self._steps

    def feed(self, tokens: Sequence[int], past: int, first_logit: int, rows: Array | None = None) -> dict[str, Any]:
        """What a step takes, the sampler's inputs aside. A negative token stands for its row of `rows`."""
        inputs: dict[str, Any] = {self.spec.tokens: np.maximum(np.array([tokens], np.int64), -1)}
        if FIRST_LOGIT in self.inputs:
            inputs[FIRST_LOGIT] = np.array([first_logit], np.int64)
        if IMAGE_ROWS in self.inputs:
            width = (self.inputs[IMAGE_ROWS].shape or (0,))[-1]
            inputs[IMAGE_ROWS] = np.zeros((1, len(tokens), width), np.float32) if rows is None else rows[None]
        if CACHE_SWITCH in self.inputs:
            inputs[CACHE_SWITCH] = np.array([past > 0])
        return inputs

    def empty_state(self, new: int) -> dict[str, Array]:
        """What a state would fill in at a first step."""
        spec = self.spec
        filled = {spec.positions: np.arange(new)[None], spec.mask: np.ones((1, new)), spec.lengths: np.zeros(1)}
        for tensor in spec.tensors:
            shape = self.inputs[tensor.input].shape or ()
            filled[tensor.input] = np.zeros(
                [0 if axis == tensor.axis else abs(size) for axis, size in enumerate(shape)]
            )
        return {name: value.astype(self.inputs[name].dtype) for name, value in filled.items() if name}

    def gpu_memory(self) -> GpuMemory | None:
        """The peak is the most seen at the end of a generation, when the cache is at its largest."""
        if self._memory and (now := self.runtime().device_memory()) is not None:
            self._memory = dataclasses.replace(self._memory, peak=max(self._memory.peak, now))
        return self._memory

    def close(self) -> None:
        with self._lock:
            self._closed, runtime, self._runtime, self._steppers = True, self._runtime, None, []
        if runtime:
            runtime.close()

    def _supported(self, option: RuntimeOption) -> tuple[str, ...]:
        for count in range(len(STEPS), 0, -1):
            chain = Graph(sampler_model(STEPS[:count], self.vocabulary, self.graph.opset))
            precision = None if option.precision in ("int8", "int4") else option.precision
            try:
                with warnings.catch_warnings(action="error", category=AccuracyWarning):
                    Runtime(
                        dataclasses.replace(option, model=chain, shapes={}, precision=precision, rebuild=True)
                    ).close()
            except (UnsupportedError, AccuracyWarning) as error:
                logger.info("%s", error)
            else:
                return STEPS[:count]
        return ()

    def _trial(self, runtime: Runtime) -> list[Array]:
        """A short prompt and an answer of the same length, whose steps take most of the time."""
        tokens = [token % self.vocabulary for token in range(300, 316)]
        with runtime.new_state(self.spec) as state:
            for new in (tokens, *([token] for token in tokens)):
                logits = state.step(self.feed(new, state.length(0), len(new) - 1), [0], ["logits"])
            return logits


def _exported_state(graph: Graph) -> StateSpec:
    """As Optimum names things."""
    names = [info.name for info in graph.inputs]
    pasts = [name for name in names if name.startswith("past_key_values.")]
    if not pasts or "input_ids" not in names:
        raise UnsupportedError(
            f"{graph} is not a decoder with a cache. With Optimum, export it for the task text-generation-with-past."
        )
    tensors = tuple(StateTensor(name, name.replace("past_key_values", "present"), 2) for name in pasts)
    positions, mask = (name if name in names else None for name in ("position_ids", "attention_mask"))
    return StateSpec(tensors, "input_ids", positions, mask)
