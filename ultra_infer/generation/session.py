"""One sequence's position and cache over shared weights, and generating from it."""

import threading
import time
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import Any, Self, cast

import psutil

from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.constraint import Constraint, Grammars
from ultra_infer.generation.decoder import Decoder
from ultra_infer.generation.picking import Picker
from ultra_infer.generation.prompts import Prompt, Prompter
from ultra_infer.generation.results import FinishReason, Generation, Stats
from ultra_infer.generation.sampling import Sampler
from ultra_infer.generation.sequence import TokenSequence
from ultra_infer.generation.stopping import StopStrings
from ultra_infer.generation.stream import OnStats, OnToken, Stream


@dataclass(frozen=True)
class Shared:
    """What the sessions of one model have in common."""

    decoder: Decoder
    prompter: Prompter
    grammars: Grammars
    defaults: GenerationConfig
    ends: Collection[int]

    def resolve(self, config: GenerationConfig | None) -> GenerationConfig:
        if config is not None and not isinstance(config, GenerationConfig):
            raise ConfigError(f"config must be a GenerationConfig, got {type(config).__name__}")
        return config.over(self.defaults) if config else self.defaults


class Session:
    """Any call that adds to it or resets it first cancels a generation that is still under way."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._sequence = TokenSequence(shared.decoder, shared.prompter.images)
        self._stop, self._lock = threading.Event(), threading.RLock()

    @property
    def position(self) -> int:
        """How many tokens it holds: all that it was given and has generated, end markers included."""
        return len(self._sequence.tokens)

    def prefill(self, inputs: Any) -> int:
        """Adds text as it is, lists of token ids and images, in order. Returns the new position."""
        prompt = self._shared.prompter.of_inputs(inputs, at_start=not self.position)
        self._room(self.position + len(prompt.tokens), None, least=0)
        stop = self._take_over()
        with self._lock:
            before = self.position
            try:
                self._sequence.extend(prompt)
                self._sequence.catch_up(self.position, stop)
            except BaseException:
                self._sequence.truncate(before)
                raise
        return self.position

    def generate(
        self, inputs: Any, config: GenerationConfig | None = None, *, on_token: OnToken = None, on_stats: OnStats = None
    ) -> Generation:
        """Adds the inputs as `prefill` does, and goes on from them."""
        silent = self._shared.resolve(config).warming
        return self.stream(inputs, config).finish(on_token, None if silent else on_stats)

    def stream(self, inputs: Any, config: GenerationConfig | None = None) -> Stream:
        return self._begin(self._shared.prompter.of_inputs(inputs, at_start=not self.position), config, replace=False)

    def stop(self) -> None:
        """From any thread: ends the generation or the prefill that is under way, at its next step."""
        self._stop.set()

    def reset(self) -> None:
        self._take_over()
        with self._lock:
            self._sequence.truncate(0)

    def close(self) -> None:
        """Frees the cache. The session is then as new."""
        self._take_over()
        with self._lock:
            self._sequence.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _begin(self, prompt: Prompt, config: GenerationConfig | None, replace: bool) -> Stream:
        """With `replace`, the prompt takes the place of what the session holds, and their shared start is kept."""
        config, shared = self._shared.resolve(config), self._shared
        budget = self._room(len(prompt.tokens) + (0 if replace else self.position), config, least=1)
        constraint = None if config.json_schema is None else shared.grammars.for_schema(config.json_schema)
        Sampler(config).settings(shared.decoder.vocabulary)  # It checks the bias.
        on_backend = config.sample_on == "backend" or (not config.sample_on and shared.decoder.device != "cpu")
        if config.speculate and config.sample_on == "backend":
            raise ConfigError("speculate checks its drafts on the host, so it cannot go with sample_on='backend'")
        shared.decoder.runtime()
        if prompt.tiles and shared.prompter.images:
            shared.prompter.images.load()  # Loading is no part of the time to the first token.
        steps = shared.decoder.steps_in_graph() if on_backend and not config.speculate else ()
        stop = self._take_over()
        with self._lock:
            before = self._sequence.shared_with(prompt.tokens[:-1]) if replace else self.position
            self._sequence.truncate(before)
            self._sequence.extend(Prompt(prompt.tokens[before if replace else 0 :], prompt.tiles))
        sampler = Sampler(config)
        sampler.accept(self._sequence.tokens)
        picker = Picker(self._sequence, sampler, shared.decoder.vocabulary, constraint, steps)
        pieces = self._generate(prompt, config, picker, constraint, budget, stop)
        return Stream(self._without_trace(pieces, before) if config.warming else pieces, stop)

    def _generate(
        self,
        prompt: Prompt,
        config: GenerationConfig,
        picker: Picker,
        constraint: Constraint | None,
        budget: int,
        stop: threading.Event,
    ) -> Generator[str, None, Generation]:
        shared, sequence = self._shared, self._sequence
        decode = shared.prompter.tokenizer.incremental_decoder(
            [t for t in prompt.tokens[-4:] if t >= 0 and prompt.continues]
        )
        stops, reason = StopStrings(config.stop or ()), None
        said, tokens, times = [prompt.last_text] * bool(config.echo and prompt.last_text), list[int](), list[float]()
        yield from said
        lacking = 0
        while reason is None:
            start, piece = time.perf_counter(), ""
            with self._lock:
                if not times and not stop.is_set():
                    lacking = min(self.position - sequence.reusable(self.position - 1), len(prompt.tokens))
                    # The last token always gets a step of its own, so a cached prompt rounds as a new one does.
                    sequence.catch_up(self.position - 1, stop)
                if stop.is_set():
                    reason = "cancelled"
                    break
                sequence.tokens.append(token := picker.next(budget - len(tokens) - 1))
            if token in shared.ends and (constraint or not config.ignore_eos):
                reason = "stop"
            else:
                tokens.append(token)
                piece = stops(decode.add(token))
                complete = constraint is not None and constraint.accept(token)
                reason = "stop" if stops.found or complete else "length" if len(tokens) == budget else None
            times.append(time.perf_counter() - start)
            if piece:
                said.append(piece)
                yield piece
        sequence.cache.pause()
        if rest := stops.rest():
            said.append(rest)
            yield rest
        stats = self._stats(len(prompt.tokens), lacking, len(tokens), times, picker.sampling_seconds)
        return Generation("".join(said), tokens, cast(FinishReason, reason), stats)

    def _without_trace(
        self, pieces: Generator[str, None, Generation], position: int
    ) -> Generator[str, None, Generation]:
        """Runs at once, so that there is nothing to leave half done."""
        try:
            result = Stream(pieces, self._stop).finish()
        finally:
            self._sequence.truncate(position)

        def nothing() -> Generator[str, None, Generation]:
            yield from ()
            return result

        return nothing()

    def _stats(self, prompt: int, computed: int, generated: int, times: list[float], sampling: float) -> Stats:
        decoder, first = self._shared.decoder, sum(times[:1])
        rates = (computed / first if first else 0.0, len(times[1:]) / (sum(times[1:]) or 1.0))
        memory = psutil.Process().memory_info().rss
        return Stats(
            prompt,
            prompt - computed,
            generated,
            decoder.load_seconds,
            first,
            *rates,
            sampling,
            memory,
            decoder.gpu_memory(),
        )

    def _room(self, length: int, config: GenerationConfig | None, least: int) -> int:
        """How many tokens may be generated after `length`."""
        context = self._shared.prompter.context
        limit, what = min((context, "the context has"), ((config and config.seq_len) or context + 1, "seq_len allows"))
        if length + least > limit:
            problem = "which leaves no room for an answer" if length == limit else "which is too few"
            raise InputError(f"the prompt comes to {length} tokens, and {what} {limit}, {problem}")
        return min(limit - length, (config and config.max_new_tokens) or limit)

    def _take_over(self) -> threading.Event:
        self._stop.set()
        self._stop = threading.Event()
        return self._stop
