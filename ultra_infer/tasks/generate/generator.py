"""The task of a language model, or of one that also sees."""

import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from pydantic import Field

from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.base.settings import SettingError
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.generation.chat import ChatTemplate
from ultra_infer.generation.config import GenerationConfig, GenerationFields, with_defaults
from ultra_infer.generation.constraint import Grammars
from ultra_infer.generation.decoder import Decoder
from ultra_infer.generation.images import LONGEST_SIDE, VISION, ImageEncoder
from ultra_infer.generation.prompts import Prompt, Prompter
from ultra_infer.generation.results import Generation
from ultra_infer.generation.sequence import CHUNK, TokenSequence
from ultra_infer.generation.session import Session, Shared
from ultra_infer.generation.stream import OnStats, OnToken, Stream
from ultra_infer.ir.tensor import Array
from ultra_infer.media.image import ChannelOrder, ImageLike
from ultra_infer.media.tokenizer import Tokenizer
from ultra_infer.models.conversion import default_context
from ultra_infer.nn import DECODER
from ultra_infer.runtime.graph_set import GraphSet, parts_of
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.task import ItemError, Task

_KEPT_SESSIONS = 4


class GenerateOptions(GenerationFields):
    image_size: int | None = Field(None, ge=1, le=LONGEST_SIDE)
    """The longer side that a picture is scaled to before it is cut into tiles."""
    image_splitting: bool | None = None
    channel_order: ChannelOrder = "bgr"


class TextGenerator(Task[Any, Generation]):
    """`predict` and `stream` apply the chat template, and reuse the cache of a recent call with the same start."""

    task = "generate"
    takes = "prompt"

    def __init__(
        self,
        graphs: GraphSet,
        role: str,
        option: RuntimeOption,
        folder: ModelFolder,
        options: GenerateOptions,
        batch_size: int,
        dumps: Sequence[str],
    ) -> None:
        """`role` and `option` are those of the decoder's graph, and `folder` has the tokenizer and the configs."""
        config, generation = (folder.json(n) if n in folder else {} for n in ("config.json", "generation_config.json"))
        text = config.get("text_config") or config
        decoder = Decoder(graphs, role, option, batch_size)
        own = {role, *decoder.inputs, *(info.name for info in decoder.graph.outputs)}
        if inside := [name for name in dumps if name.removeprefix(f"{role}/") in own]:
            raise SettingError(
                ("dumps",), f"{inside[0]!r} stays inside the decoder's engine. `ultra-infer trace` saves it."
            )
        tokenizer, images = Tokenizer(folder), None
        if parts_of(VISION, graphs.roles):
            images = ImageEncoder(graphs, folder, options.image_size, options.image_splitting, options.channel_order)
        template = ChatTemplate(folder, takes_images=images is not None)
        ends = _end_markers(generation.get("eos_token_id", text.get("eos_token_id")), template, tokenizer)
        context = text.get("max_position_embeddings") or text.get("n_positions") or default_context(config)
        prompter = Prompter(tokenizer, template, images, decoder.vocabulary, context)
        grammars = Grammars(tokenizer, decoder.vocabulary, ends)
        shared = Shared(decoder, prompter, grammars, with_defaults(options, generation), ends)
        super().__init__(graphs, shared.decoder.batch_size)
        self._shared, self._lock = shared, threading.Lock()
        self._idle: list[Session] = []
        self.kept_sessions = _KEPT_SESSIONS

    def load(self) -> None:
        """Compiles the decoder now, rather than at first use. A second call does nothing."""
        self._shared.decoder.runtime()

    def is_loaded(self) -> bool:
        return self._shared.decoder.is_loaded

    def session(self) -> Session:
        return Session(self._shared)

    def predict(
        self,
        prompt: Any,
        /,
        config: GenerationConfig | None = None,
        *,
        on_token: OnToken = None,
        on_stats: OnStats = None,
    ) -> Generation:
        """`prompt` is a text, a list of texts and images, or chat messages."""
        stream = self.stream(prompt, config)
        return stream.finish(on_token, None if self._shared.resolve(config).warming else on_stats)

    def stream(self, prompt: Any, /, config: GenerationConfig | None = None) -> Stream:
        prepared = self._shared.prompter.of_chat(prompt)
        with self._lock:
            session = max(self._idle, key=lambda one: one._sequence.shared_with(prepared.tokens), default=None)
            self._idle = [one for one in self._idle if one is not session]
        session = session or self.session()
        try:
            inner = session._begin(prepared, config, replace=True)
        except BaseException:
            self._keep(session)
            raise

        def pieces() -> Generator[str, None, Generation]:
            try:
                yield from inner
            finally:
                self._keep(session)
            assert inner.result is not None
            return inner.result

        return Stream(pieces(), session._stop)

    def batch_predict(
        self, items: Any, config: GenerationConfig | Sequence[GenerationConfig] | None = None, *, errors: str = "raise"
    ) -> list[Any]:
        """Each as if it were run alone, with up to `batch_size` in one step. `config` may be a list, one for each."""
        prompts = list(self._checked(items, errors))
        if any(isinstance(item, Mapping) for item in prompts):
            raise InputError("batch_predict takes a list of prompts, and this is one conversation. Use predict.")
        configs: list[Any] = list(config) if isinstance(config, list | tuple) else [config] * len(prompts)
        if len(configs) != len(prompts):
            raise ConfigError(f"there are {len(configs)} configs for {len(prompts)} prompts")
        return self._collect(self._together(zip(prompts, map(self._shared.resolve, configs), strict=True)), errors)

    def _together(self, jobs: Iterable[tuple[Any, GenerationConfig]]) -> Generator[Generation | Exception]:
        streams, ended = set[Stream](), threading.Event()

        def run(job: tuple[Any, GenerationConfig]) -> Generation | Exception:
            try:
                streams.add(stream := self.stream(*job))
                if ended.is_set():
                    stream.stop()
                result = stream.finish()
            except ItemError as error:
                return error
            streams.remove(stream)
            return result

        self.load()
        with ThreadPoolExecutor(self.batch_size, "ultra-infer-generate") as pool:
            try:
                yield from pool.map(run, jobs)
            finally:
                ended.set()
                for stream in streams.copy():
                    stream.stop()

    def check_image(self, image: ImageLike) -> None:
        """Raise an InputError if the image could not be part of a prompt."""
        self._shared.prompter.of_chat([image])

    def tokenize(self, text: str) -> list[int]:
        """The text as it is, as `prefill` would read it at a session's start."""
        return self._shared.prompter.of_inputs([text], at_start=True).tokens

    def logits(self, token_ids: Any) -> Array:
        """[tokens, vocabulary]: each row scores the token after its own."""
        return self._logits(Prompt(self._shared.prompter.token_ids(token_ids)))

    def example(self) -> Any:
        return "Describe the water cycle, from the sea to the clouds and back, in a few plain sentences."

    def raw_outputs(self, prompt: Any, /) -> list[Array]:
        return [self._logits(self._shared.prompter.of_chat(prompt))]

    def graph_inputs(self, prompt: Any, /) -> dict[str, Mapping[str, Any]]:
        decoder, images, prepared = (
            self._shared.decoder,
            self._shared.prompter.images,
            self._shared.prompter.of_chat(prompt),
        )
        (sequence := TokenSequence(decoder, images)).extend(prepared)
        given: dict[str, Mapping[str, Any]] = {
            DECODER: sequence.inputs(prepared.tokens, 0, 0) | decoder.empty_state(len(prepared.tokens))
        }
        if images and prepared.tiles:
            given[VISION] = images.inputs(next(iter(prepared.tiles.values())))
        return given

    def warm_up(self) -> None:
        self.predict(self.example(), GenerationConfig(max_new_tokens=2, warming=True))
        if images := self._shared.prompter.images:
            images.load()

    @property
    def backend_name(self) -> str:
        return self._shared.decoder.runtime().backend_name

    @property
    def context(self) -> int:
        """The most tokens that a session can hold."""
        return self._shared.prompter.context

    @property
    def device(self) -> str:
        return self._shared.decoder.device

    @property
    def precision(self) -> str:
        return self._shared.decoder.runtime().precision

    def close(self) -> None:
        self._idle.clear()
        self._shared.decoder.close()
        super().close()

    def __repr__(self) -> str:
        return super().__repr__() if self.is_loaded() else "<generate task, not loaded>"

    def _keep(self, session: Session) -> None:
        with self._lock:
            self._idle.append(session)
            dropped = self._idle.pop(0) if len(self._idle) > self.kept_sessions else None
        if dropped:
            dropped.close()

    def logits_after(self, prompt: Any, answer: Sequence[int]) -> Array:
        """Those that score an answer's first token, and the one after each of its tokens."""
        prepared = self._shared.prompter.of_chat(prompt)
        return self._logits(Prompt([*prepared.tokens, *answer], prepared.tiles), len(prepared.tokens) - 1)

    def _logits(self, prompt: Prompt, first: int = 0) -> Array:
        tokens, context = prompt.tokens, self._shared.prompter.context
        if not 0 < len(tokens) <= context:
            raise InputError(f"logits needs from 1 to {context} tokens, the context's length; got {len(tokens)}")
        (sequence := TokenSequence(self._shared.decoder, self._shared.prompter.images)).extend(prompt)
        try:
            sequence.catch_up(first)
            chunks = (tokens[start : start + CHUNK] for start in range(first, len(tokens), CHUNK))
            return np.concatenate([sequence.step(chunk, ["logits"])[0][0] for chunk in chunks], dtype=np.float32)
        finally:
            sequence.close()


def _end_markers(stated: Any, template: ChatTemplate, tokenizer: Tokenizer) -> set[int]:
    own = tokenizer.id_of(template.tokens.get("eos_token") or "")
    return {token for token in (*(stated if isinstance(stated, list) else [stated]), own) if isinstance(token, int)}
