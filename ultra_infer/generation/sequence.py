"""A sequence of tokens, as a client of the scheduler. A session has one for good, and `predict` one for each call."""

import threading
import weakref

import numpy as np

from ultra_infer.base.errors import ContextLengthError
from ultra_infer.generation.answer_reader import read_answer
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.generation_job import GenerationJob
from ultra_infer.generation.images import Tile
from ultra_infer.generation.jobs import Job
from ultra_infer.generation.prefix_cache import CacheOwner
from ultra_infer.generation.prompts import Prompt
from ultra_infer.generation.results import Generation
from ultra_infer.generation.shared_model import SharedLanguageModel
from ultra_infer.generation.stream import Deltas, Stream
from ultra_infer.ir.tensor import Array


class TokenSequence:
    """Holds tokens, and runs one prefill or generation on them at a time.

    A call that changes the sequence first cancels the one that is under way. A request is checked before that, so one
    that is refused changes nothing.
    """

    def __init__(self, model: SharedLanguageModel, shares_prefixes: bool = False) -> None:
        """With `shares_prefixes`, its start may come from the KV cache of another such sequence, and the reverse."""
        self._model = model
        self._shares_prefixes = shares_prefixes and model.encoder is None  # A decoder's cache depends on its source.
        self._tokens: list[int] = []
        self._tiles: dict[int, Tile] = {}
        """The tile that each negative token belongs to."""
        self._job: Job | None = None
        self._lock = threading.RLock()
        self._claim_a_cache()

    @property
    def length(self) -> int:
        """How many tokens the sequence holds."""
        return len(self._tokens)

    def prefill(self, prompt: Prompt) -> None:
        """Add a prompt to the sequence and to its KV cache. After an error, the sequence is as it was."""
        self._read(prompt, logits_from=None)

    def score(self, prompt: Prompt, first: int) -> Array:
        """Add a prompt as `prefill` does, and return the logits of its tokens from the index `first` on."""
        job = self._read(prompt, logits_from=self.length + first)
        return np.concatenate(job.logits, dtype=np.float32)

    def generate(self, prompt: Prompt, config: GenerationConfig | None) -> Stream:
        """Add a prompt to the sequence, and return the stream of its answer, which runs as it is read."""
        config = self._model.complete_config(config)
        self._room_after(prompt, needed=1, seq_len=config.seq_len)  # What is too long is refused before any loading.
        picker = self._model.token_picker(prompt, config, [*self._tokens, *prompt.tokens])
        self._load(prompt)
        room = self._room_after(prompt, needed=1, seq_len=config.seq_len)
        max_tokens = min(room, config.max_new_tokens or room)

        with self._lock:
            length_before = self._extend(prompt)
            max_reuse = self.length if self._shares_prefixes else length_before
            job = GenerationJob(self._whole(), self._owner, self._model.prompter.images, max_reuse, picker, max_tokens)
            self._start(job, prompt)

        stream = Stream(read_answer(self._model, job, prompt, config, self._add_generated), job.cancel)
        if not config.warming:
            return stream

        # A warm-up runs now, and not as it is read, so that a caller cannot leave it half done.
        try:
            return Stream(_no_pieces(stream.finish()), job.cancel)
        finally:
            self._undo(job, length_before)

    def stop(self) -> None:
        """End the prefill or generation that is under way, at its next step. Any thread may call this."""
        if self._job is not None:
            self._job.cancel()

    def reset(self) -> None:
        """Empty the sequence. Its KV cache is cut at the next call."""
        with self._lock:
            self.stop()
            self._truncate(0)

    def close(self) -> None:
        """Empty the sequence, and give up its KV cache. The sequence can still be used."""
        with self._lock:
            self.reset()
            self._job = None
            self._leave_cache()
            self._claim_a_cache()
        self._model.decoder.free_unwanted_caches()

    def _claim_a_cache(self) -> None:
        self._owner = CacheOwner(self._shares_prefixes)
        # A sequence that is never closed gives up its cache when it is garbage collected.
        self._leave_cache = weakref.finalize(self, self._owner.leave)

    def _read(self, prompt: Prompt, logits_from: int | None) -> Job:
        self._room_after(prompt, needed=0)
        self._load(prompt)
        self._room_after(prompt, needed=0)  # Only now is the limit of the KV cache's memory known.
        with self._lock:
            length_before = self._extend(prompt)
            job = Job(self._whole(), self._owner, self._model.prompter.images, max_reuse=length_before)
            job.logits_from = logits_from
            self._start(job, prompt)
        try:
            scheduler = self._model.decoder.scheduler()
            scheduler.submit(job)
            scheduler.wait_for(job)
            if job.error is not None:
                raise job.error
        except BaseException:
            job.cancel()
            self._undo(job, length_before)
            raise
        return job

    def _start(self, job: Job, prompt: Prompt) -> None:
        """Make this the job that is under way. If the prompt has a source, encoding that is the job's first chore."""
        self._job = job
        encoder = self._model.encoder
        if encoder is None:
            return
        owner = job.owner

        def encode_source() -> None:
            owner.constants = encoder.encode(encoder.inputs(prompt.source))

        job.chore = encode_source

    def _load(self, prompt: Prompt) -> None:
        """Load what the prompt needs now, so that it does not count towards the time to the first token."""
        self._model.decoder.scheduler()
        if self._model.encoder:
            self._model.encoder.load_on_made_up_text()
        if prompt.tiles and self._model.prompter.images:
            self._model.prompter.images.load()

    def _room_after(self, prompt: Prompt, needed: int, seq_len: int | None = None) -> int:
        """Return how many more tokens fit after the prompt, or raise if that is less than `needed`.

        The limit of the KV cache's memory counts only once the decoder is loaded.
        """
        length = self.length + len(prompt.tokens)
        limit = self._model.prompter.context_length
        limit_in_words = f"the context has {limit}"
        if seq_len and seq_len <= limit:
            limit = seq_len
            limit_in_words = f"seq_len allows {limit}"
        cache_positions = self._model.decoder.cache_limits.positions
        if cache_positions is not None and cache_positions < limit:
            limit = cache_positions
            limit_in_words = f"the KV cache's memory (the option kv_cache_mb) holds {limit}"
        if length + needed > limit:
            problem = "which leaves no room for an answer" if length == limit else "which is too few"
            raise ContextLengthError(f"the prompt comes to {length} tokens, and {limit_in_words}, {problem}")
        return limit - length

    def _extend(self, prompt: Prompt) -> int:
        """Cancel the call that is under way, add the prompt's tokens, and return the length before them."""
        self.stop()
        length_before = self.length
        self._tiles = prompt.tiles | self._tiles  # A tile that is here already may have been encoded, so it stays.
        self._tokens += prompt.tokens
        return length_before

    def _whole(self) -> Prompt:
        return Prompt(self._tokens, self._tiles)

    def _add_generated(self, job: Job, token: int) -> bool:
        """Add a token that the caller is about to get, unless the job is cancelled. Return whether it was added."""
        with self._lock:
            if job.is_cancelled:
                return False
            self._tokens.append(token)
            return True

    def _undo(self, job: Job, length_before: int) -> None:
        """Take back what a job has added, unless a later call has built on that."""
        with self._lock:
            if self._job is job:
                self._truncate(length_before)

    def _truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens, and the tiles that only the others needed."""
        del self._tokens[length:]
        if self._tiles:
            self._tiles = {token: self._tiles[token] for token in self._tokens if token < 0}


def _no_pieces(result: Generation) -> Deltas:
    """Yield nothing, and return the result."""
    yield from ()
    return result
