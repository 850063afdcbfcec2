"""Loading a decoder on its backend, with the scheduler that runs it."""

import dataclasses
import logging
import threading
import time

from ultra_infer.base.errors import InferenceError
from ultra_infer.base.machine import available_memory
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.generation.decoder_signature import LOGITS, DecoderSignature
from ultra_infer.generation.device_sampler import DeviceSampler, load_device_sampler
from ultra_infer.generation.draft_model import DraftModel
from ultra_infer.generation.prefix_cache import CacheLimits
from ultra_infer.generation.results import GpuMemory
from ultra_infer.generation.scheduler import Scheduler
from ultra_infer.generation.step_costs import StepCosts
from ultra_infer.graph import is_quantised
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.runtime.selection import candidates, check_model
from ultra_infer.runtime.verifying.verdict import Verification

logger = logging.getLogger(__name__)

_FIRST_TRIAL_TOKEN = 300
_SHORT_PROMPT = 16
_TIMED_PROMPT = 128
_TIMED_ANSWER = 16
"""Backends are timed on a prompt and an answer that take about as long as each other on a CPU."""
_POSITIONS_OF_ANY_MODEL = 32

_KEPT_CACHES_ON_A_CPU = 32
_DEFAULT_SHARE_OF_MEMORY = 1 / 3
"""What the KV caches may take of the memory that is free after loading. An engine copies them to grow them."""
_MEGABYTE = 2**20


class DecoderRuntime:
    """A decoder's graph, and the runtime that all its sequences share, which is loaded at first use."""

    def __init__(
        self,
        graphs: GraphSet,
        role: str,
        option: RuntimeOption,
        batch_size: int,
        kv_cache_mb: float | None,
        draft: "DecoderRuntime | None" = None,
    ) -> None:
        """Open and check the graph, but load no engine. `batch_size` sequences can share a step.

        `draft` is a smaller decoder that guesses this one's tokens. It is loaded and closed with this one.
        """
        self.draft = draft
        self.step_costs = StepCosts()
        self._graphs = graphs
        self.role = role
        self.batch_size = batch_size

        self._option = option.snapshot()
        # Both raise now, rather than at first use, if the model or the choice of backend cannot work.
        check_model(self._option)
        candidates(self._option)
        self.device = self._option.device
        self.graph = self._option.graph()
        if self._option.precision == "fp32" and is_quantised(self.graph):
            logger.warning("%s has quantised weights, which fp32 cannot restore. Load the checkpoint.", self.graph)
        self.signature = DecoderSignature(self.graph)
        self.context = self.signature.context
        """The most positions that the decoder takes. If its graph does not say, its task may."""

        # A device's memory is scarce, and we cannot ask how much of it is free.
        self.cache_limits = CacheLimits(_KEPT_CACHES_ON_A_CPU if self._option.device_kind == "cpu" else batch_size)
        self._kv_cache_mb = kv_cache_mb

        self.load_seconds = 0.0
        self._runtime: Runtime | None = None
        self._scheduler: Scheduler | None = None
        self._draft_model: DraftModel | None = None
        self._sampler: DeviceSampler | None = None
        self._has_tried_sampler = False
        self._gpu_memory: GpuMemory | None = None
        self._closed = False
        self._lock = threading.RLock()

    @property
    def is_loaded(self) -> bool:
        """Whether an engine holds the decoder now."""
        return self._runtime is not None

    @property
    def verification(self) -> Verification | None:
        """The verdict on the runtime, or None if it is not loaded. This does not wait for a load."""
        runtime = self._runtime
        return None if runtime is None else runtime.verification

    def runtime(self) -> Runtime:
        """Return the runtime, which the first call loads."""
        with self._lock:
            if self._closed:
                raise InferenceError("this model is closed")
            if self._runtime is None:
                start = time.perf_counter()
                if self.draft:
                    self.draft.runtime()
                self._runtime = self._graphs.take(self.role, self._run_prompt_and_answer)
                self.load_seconds = time.perf_counter() - start
                used = self._runtime.device_memory()
                if used is not None:
                    before_load = self._runtime.loaded_backend.memory_before
                    self._gpu_memory = GpuMemory(before_load, after_load=used, peak=used)
            return self._runtime

    def scheduler(self) -> Scheduler:
        """Return the scheduler, which the first call makes. That also settles `cache_limits.positions`."""
        with self._lock:
            runtime = self.runtime()
            if self._scheduler is None:
                limits = self.cache_limits
                decoders = [self, self.draft] if self.draft else [self]
                bytes_per_position = sum(decoder.signature.bytes_per_position() for decoder in decoders)
                limits.positions = self._cache_bytes() // bytes_per_position
                self._scheduler = Scheduler(
                    runtime, self.signature, self.batch_size, limits, self.step_costs, self.draft_model()
                )
            return self._scheduler

    def draft_model(self) -> DraftModel | None:
        """Return the draft model, which the first call loads, or None if there is none."""
        with self._lock:
            if self.draft and self._draft_model is None:
                self._draft_model = DraftModel(
                    self.draft.runtime(), self.draft.signature, self.cache_limits, self.signature.vocabulary_size
                )
            return self._draft_model

    def free_unwanted_caches(self) -> None:
        """Free the KV caches that closed sequences have left. This loads nothing."""
        scheduler = self._scheduler
        if scheduler is not None:
            scheduler.tidy()

    def device_sampler(self) -> DeviceSampler | None:
        """Return the sampler on the decoder's backend, which the first call loads. None if it cannot run there."""
        with self._lock:
            runtime = self.runtime()
            if not self._has_tried_sampler:
                self._sampler = load_device_sampler(runtime, self._option, self.batch_size)
                self._has_tried_sampler = True
            return self._sampler

    def measure_gpu_memory(self) -> GpuMemory | None:
        """Return the device's memory figures, with the peak brought up to date, or None if the backend has none.

        Call this at the end of a generation, when the KV cache is at its largest.
        """
        if self._gpu_memory:
            used = self.runtime().device_memory()
            if used is not None:
                self._gpu_memory = dataclasses.replace(self._gpu_memory, peak=max(self._gpu_memory.peak, used))
        return self._gpu_memory

    def close(self) -> None:
        """Free the runtime, its KV caches and its sampler, for good."""
        with self._lock:
            loaded = (self._sampler, self._runtime, self.draft)
            self._draft_model = None
            self._closed = True
            self._sampler = None
            self._runtime = None
            self._scheduler = None
        for part in loaded:
            if part is not None:
                part.close()

    def _cache_bytes(self) -> int:
        if self._kv_cache_mb is None:
            return int(available_memory() * _DEFAULT_SHARE_OF_MEMORY)
        return int(self._kv_cache_mb * _MEGABYTE)

    def _run_prompt_and_answer(self, runtime: Runtime) -> list[Array]:
        """Do the work on which the backend is verified and the fastest is chosen, and return the last logits.

        That is a short prompt and one step after it. A runtime that is being timed also gets the rest of a longer
        prompt, and an answer.
        """
        positions = self.context or _POSITIONS_OF_ANY_MODEL
        short_prompt = min(_SHORT_PROMPT, max(positions // 2, 1))
        answer = min(_TIMED_ANSWER, short_prompt)
        rest_of_prompt = min(_TIMED_PROMPT, positions - answer) - short_prompt
        step_sizes = [short_prompt, 1, rest_of_prompt, *[1] * (answer - 1)]

        slot = 0
        with runtime.new_state(self.signature.state_spec) as state:
            state.set_constants(slot, self.signature.made_up_constants())
            for size in filter(None, step_sizes):
                past = state.length(slot)
                tokens = [(_FIRST_TRIAL_TOKEN + past + index) % self.signature.vocabulary_size for index in range(size)]
                outputs = state.step(self.signature.step_inputs(tokens, past, first_logit=size - 1), [slot], [LOGITS])
                if runtime.verification and size == 1:
                    break  # A runtime that is being timed gets no verdict.
            return outputs
