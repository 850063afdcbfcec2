"""The scheduler, which owns a decoder's state and decides what runs in each of its steps.

It works in turns. A turn reads a bounded part of the prompts that are waiting, and then gives every job that has its
prompt behind it one more token, in a shared step. So a long prompt slows the others down, but does not stall them.

Nothing runs while no client waits. A client that waits for its job drives the turns of all jobs, unless another does.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from ultra_infer.generation.decoder_signature import CACHE_SWITCH, PREFILL_CHUNK, DecoderSignature
from ultra_infer.generation.draft_model import DraftModel
from ultra_infer.generation.generation_job import GenerationJob
from ultra_infer.generation.jobs import Job
from ultra_infer.generation.prefix_cache import CacheLimits, PrefixCache, PrefixEntry, common_prefix_length
from ultra_infer.generation.step_costs import StepCosts
from ultra_infer.generation.steps import DecoderSteps
from ultra_infer.runtime.runtime import Runtime

logger = logging.getLogger(__name__)

_FEWEST_SLOTS = 64
_CPU_PREFILL_BETWEEN_DECODES = 64
"""The tokens that a CPU reads in a turn while other jobs are decoding. Those wait that long for their next token."""
_PREFIX_WORTH_WAITING_FOR = 64
_SLOWDOWN_AFTER_CACHED_TOKENS = 3
"""On a backend that prefers one long first step, a prompt is about this much slower if the cache is not empty."""


class Scheduler:
    """Runs the jobs of one decoder, the oldest first. Up to `batch_size` run at once, as far as their caches fit."""

    def __init__(
        self,
        runtime: Runtime,
        signature: DecoderSignature,
        batch_size: int,
        limits: CacheLimits,
        costs: StepCosts,
        draft_model: DraftModel | None,
    ) -> None:
        self._draft_model = draft_model
        slots = max(_FEWEST_SLOTS, 2 * batch_size)
        self._state = runtime.new_state(signature.state_spec, slots)
        self._cache = PrefixCache(self._state, slots, limits)
        self._steps = DecoderSteps(self._state, signature, costs)
        self._batch_size = batch_size
        # The input CACHE_SWITCH holds for a whole step, so it cannot differ from row to row.
        self._can_share_steps = CACHE_SWITCH not in signature.tensor_names
        is_on_cpu = runtime.device == "cpu"
        self._prefill_between_decodes = _CPU_PREFILL_BETWEEN_DECODES if is_on_cpu else PREFILL_CHUNK

        self._arrivals: deque[Job] = deque()
        self._jobs: list[Job] = []
        self._running: list[Job] = []
        """The jobs of the present turn."""
        self._serves_shortest_first = False
        self._turn_ended = threading.Condition()
        self._driver: int | None = None
        """The client's thread that has asked for the present turn."""
        self._turn_lock = threading.Lock()
        """This guards the lists of jobs, the cache and the state. A turn may outlast a driver that is interrupted."""
        self._shared_thread = ThreadPoolExecutor(1, "ultra-infer-scheduler")

    def submit(self, job: Job) -> None:
        """Add a job. It runs while any client is in `wait_for`."""
        self._arrivals.append(job)

    def wait_for(self, job: Job) -> None:
        """Return once the job has ended or has a token to collect. Its chores are done here, on the calling thread."""
        while True:
            self._run_turns_until(lambda: job.needs_client)
            if job.chore is None or job.has_ended:
                return
            job.chore()
            job.chore = None

    def tidy(self) -> None:
        """Free the caches that nobody wants any more. If a turn is running, this is left to the next one."""
        if not self._turn_lock.acquire(blocking=False):
            return
        try:
            if self._state.is_open:
                self._retire_jobs()
        finally:
            self._turn_lock.release()

    def _run_turns_until(self, is_ready: Callable[[], bool]) -> None:
        this_thread = threading.get_ident()
        while not is_ready():
            try:
                with self._turn_ended:
                    self._turn_ended.wait_for(lambda: is_ready() or self._driver is None)
                    if is_ready():
                        return
                    self._driver = this_thread
                self._drive_turn()
            finally:
                with self._turn_ended:
                    if self._driver == this_thread:
                        self._driver = None
                        self._turn_ended.notify_all()

    def _drive_turn(self) -> None:
        """Run a lone job's turn on its client's thread, which saves a handover, and any other on a thread of ours.

        The C library keeps freed memory apart for each thread. So if the clients' threads took turns to regroup the
        caches, the process would end up with room for all of those for each client.
        """
        turn = None
        if len(self._jobs) + len(self._arrivals) > 1:
            with suppress(RuntimeError):  # Once the main thread has ended, a pool takes no work, and clients may go on.
                turn = self._shared_thread.submit(self._run_turn)
        if turn is None:
            self._run_turn()
        else:
            turn.result()

    def _run_turn(self) -> None:
        with self._turn_lock:
            self._retire_jobs()
            self._running = self._choose_running()
            for job in self._running:
                if isinstance(job, GenerationJob):
                    job.start_clock()
            try:
                self._prefill()
                self._decode()
            finally:
                self._running = []

    def _retire_jobs(self) -> None:
        """Take in the new jobs, and let go of those that have ended."""
        while self._arrivals:
            self._jobs.append(self._arrivals.popleft())
        self._jobs = [job for job in self._jobs if not job.has_ended]
        self._cache.drop_unwanted()
        if self._draft_model:
            self._draft_model.drop_unwanted()

    def _choose_running(self) -> list[Job]:
        """Return the oldest jobs that can run together. The others wait, and keep their caches while there is room."""
        running: list[Job] = []
        for job in self._jobs:
            if not job.is_runnable:
                continue
            if running and not self._cache.fits(_positions_for([*running, job])):
                break
            running.append(job)
            if len(running) == self._batch_size:
                break
        return running

    def _prefill(self) -> None:
        """Read this turn's share of the prompts."""
        readers = [job for job in self._running if not self._is_ready_to_decode(job)]
        if not readers:
            return
        are_others_decoding = len(readers) < len(self._running)
        budget = self._prefill_between_decodes if are_others_decoding else PREFILL_CHUNK

        # Every second turn favours short prompts. So those need not wait for a long one, and that is never starved.
        self._serves_shortest_first = not self._serves_shortest_first
        if self._serves_shortest_first and len(readers) > 1:
            readers.sort(key=lambda job: job.prefill_end - self._cached_length(job))

        for job in readers:
            if budget <= 0:
                break
            if self._should_wait_for_prefix(job):
                continue
            length_before = self._cached_length(job)
            self._attempt(job, partial(self._read_prompt, job, budget))
            budget -= max(self._cached_length(job) - length_before, 0)

    def _read_prompt(self, job: Job, budget: int) -> None:
        """Give a job its cache if it has none, and read up to `budget` more tokens into that."""
        entry = self._started_entry(job) or self._attach(job)
        job.ask_for_images(len(entry.tokens))
        if job.chore is not None:
            return

        self._cache.truncate(entry, job.reusable_end)
        if len(entry.tokens) < job.prefill_end:
            if not entry.tokens and len(self._running) == 1:
                budget = max(budget, self._state.first_step)
            self._make_room()
            self._steps.prefill(job, entry, budget)
        if len(entry.tokens) == job.prefill_end:
            job.finish_prefill()

    def _attach(self, job: Job) -> PrefixEntry:
        """Return the job's entry, with as much of its start as is cached and worth using."""
        running = [other.owner for other in self._running]
        entry = self._cache.attach(job.owner, job.tokens[: job.reusable_end], running)

        cached = len(entry.tokens)
        needs_several_steps = job.prefill_end - cached > PREFILL_CHUNK
        first_step = min(job.prefill_end, self._state.first_step) if len(self._running) == 1 else 0
        if needs_several_steps and cached * _SLOWDOWN_AFTER_CACHED_TOKENS < first_step:
            self._cache.truncate(entry, 0)
        if job.reused_tokens is None:
            job.reused_tokens = len(entry.tokens)
        return entry

    def _should_wait_for_prefix(self, job: Job) -> bool:
        """Return whether an older job is about to read a long start that this one could then copy."""
        if not job.owner.is_shared or not self._state.can_copy or self._started_entry(job):
            return False
        for older in self._running[: self._running.index(job)]:
            if not older.owner.is_shared or not older.is_runnable or self._is_ready_to_decode(older):
                continue
            common_length = min(common_prefix_length(older.tokens, job.tokens), older.prefill_end, job.reusable_end)
            if common_length >= self._cached_length(job) + _PREFIX_WORTH_WAITING_FOR:
                return True
        return False

    def _decode(self) -> None:
        """Give a token to each job that has its prompt behind it."""
        jobs = [job for job in self._running if isinstance(job, GenerationJob) and self._is_ready_to_decode(job)]
        jobs = [job for job in jobs if job.is_runnable]
        # A job with chores misses turns, and the engine may have to move caches whenever the rows of its step change.
        sharing = [job for job in jobs if self._can_share_steps and not job.picker.calls_user_code]
        if len(sharing) > 1 and self._try_to_decode_together(sharing):
            jobs = [job for job in jobs if job not in sharing]
        for job in jobs:
            self._attempt(job, partial(self._decode_alone, job))

    def _try_to_decode_together(self, jobs: Sequence[GenerationJob]) -> bool:
        """Run a shared step. If it fails, each job has to run alone, so that only the one at fault gets the error."""
        try:
            self._steps.decode(jobs, self._entries_for_decoding(jobs))
        except Exception as error:
            logger.info("A step of %d sequences failed, so they run one by one: %s", len(jobs), error)
            return False
        return True

    def _decode_alone(self, job: GenerationJob) -> None:
        (entry,) = self._entries_for_decoding([job])
        # A step with a draft cannot be shared, so it would hold up any other job.
        draft = job.draft() if len(self._running) == 1 else []
        if draft:
            self._make_room(extra_positions=len(draft))
            self._steps.check_draft(job, entry, draft)
        else:
            self._steps.decode([job], [entry])

    def _entries_for_decoding(self, jobs: Sequence[GenerationJob]) -> list[PrefixEntry]:
        """Return the jobs' entries, without what a rejected draft or a broken step has left in them."""
        self._make_room()
        entries = []
        for job in jobs:
            entry = self._started_entry(job)
            assert entry is not None
            self._cache.truncate(entry, job.prefill_end)
            entries.append(entry)
        return entries

    def _attempt(self, job: Job, work: Callable[[], None]) -> None:
        """Do some work for a job. If it fails, which may be for lack of memory, free the idle caches and try again."""
        try:
            try:
                work()
            except Exception:
                if not self._cache.evict_all_but([other.owner for other in self._running]):
                    raise
                work()
        except Exception as error:
            job.fail(error)

    def _make_room(self, extra_positions: int = 0) -> None:
        started = [job for job in self._running if self._started_entry(job)]
        self._cache.make_room([job.owner for job in started], _positions_for(started) + extra_positions)

    def _started_entry(self, job: Job) -> PrefixEntry | None:
        """Return the entry that `_attach` gave the job, or None if the job has not started or has lost it."""
        return None if job.reused_tokens is None else self._cache.entry_of(job.owner)

    def _cached_length(self, job: Job) -> int:
        entry = self._started_entry(job)
        if entry is not None:
            return len(entry.tokens)
        return self._cache.reusable_length(job.owner, job.tokens[: job.reusable_end])

    def _is_ready_to_decode(self, job: Job) -> bool:
        entry = self._started_entry(job)
        return isinstance(job, GenerationJob) and entry is not None and len(entry.tokens) >= job.prefill_end


def _positions_for(jobs: Sequence[Job]) -> int:
    """Return the positions that these jobs take in a shared step, where each row is as long as the longest."""
    return len(jobs) * max(len(job.tokens) for job in jobs)
