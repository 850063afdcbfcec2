"""Generating text with a language model, or with one that also takes images."""

import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from pydantic import Field

from ultra_infer.base.errors import ConfigError, InputError, UnsupportedError
from ultra_infer.base.settings import SettingError
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.generation.chat_template import ChatTemplate
from ultra_infer.generation.config import GenerationConfig, GenerationFields, stated_config
from ultra_infer.generation.constraint import GrammarCompiler
from ultra_infer.generation.decoder import DecoderRuntime
from ultra_infer.generation.decoder_signature import PREFILL_CHUNK
from ultra_infer.generation.images import LONGEST_SIDE, VISION, ImageEncoder
from ultra_infer.generation.prompts import Prompt, Prompter
from ultra_infer.generation.results import Generation
from ultra_infer.generation.sequence import TokenSequence
from ultra_infer.generation.session import Session
from ultra_infer.generation.shared_model import SharedLanguageModel
from ultra_infer.generation.source_encoder import TextSourceEncoder
from ultra_infer.generation.source_prompts import SourcePrompter, checkpoint_defaults, forced_tokens, start_token
from ultra_infer.generation.stream import Deltas, OnStats, OnToken, Stream
from ultra_infer.ir.tensor import Array
from ultra_infer.media.image import ChannelOrder, ImageLike
from ultra_infer.media.tokenizer import Tokenizer
from ultra_infer.models.conversion import default_context
from ultra_infer.nn import ENCODER
from ultra_infer.runtime.graph_set import GraphSet, parts_of
from ultra_infer.runtime.verifying.verdict import Verification, gravest
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.generate.drafting import check_draft
from ultra_infer.tasks.task import ItemError, Task


class GenerateOptions(GenerationFields):
    """A deployment's `options`: the defaults of each generation, the KV cache's memory, and how images are read."""

    draft: str | None = Field(None, min_length=1)
    """A smaller model with the same vocabulary, which drafts tokens: a hub id, a folder or a model file."""
    kv_cache_mb: float | None = Field(None, gt=0, le=1e9)
    """The megabytes that all KV caches may take together. By default, a third of what is free after loading."""
    image_size: int | None = Field(None, ge=1, le=LONGEST_SIDE)
    """The length to which an image's longer side is scaled, before the image is cut into tiles."""
    image_splitting: bool | None = None
    """Whether to cut an image into tiles. If not, the model sees only a small copy of the whole."""
    channel_order: ChannelOrder = "bgr"
    """The order of the channels in an image that is given as an array."""


class TextGenerator(Task[Any, Generation]):
    """A language model that answers prompts. A prompt is a text, a list of texts and images, or chat messages.

    `predict`, `stream` and `batch_predict` apply the chat template, and reuse the KV cache of a recent call that had
    the same start. A `session` applies no template, and leaves the sequence to the caller.
    """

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
        draft: DecoderRuntime | None = None,
    ) -> None:
        """Read and check the model's files. No engine is loaded yet.

        `role` and `option` are those of the decoder's graph, and `folder` has the tokenizer and the configs.
        """
        decoder = DecoderRuntime(graphs, role, option, batch_size, options.kv_cache_mb, draft)
        if draft:
            check_draft(decoder, draft)
            if options.speculate is None:
                options = options.model_copy(update={"speculate": True})
        _refuse_decoder_dumps(dumps, decoder)
        images = _open_image_encoder(graphs, folder, options)
        self._shared = _assemble_model(decoder, images, folder, options)
        if parts_of(ENCODER, graphs.roles) or decoder.signature.state_spec.constants:
            self._shared = _with_encoder(self._shared, graphs, folder)
        context = self._shared.prompter.context_length
        decoder.context = context
        if draft:
            graphs.expect_shapes(draft.role, draft.signature.shape_ranges(1, PREFILL_CHUNK, context))
        source = self._shared.encoder.max_tokens if self._shared.encoder else 1
        graphs.expect_shapes(role, decoder.signature.shape_ranges(batch_size, PREFILL_CHUNK, context, source))
        super().__init__(graphs, batch_size)

    @property
    def kept_sessions(self) -> int:
        """How many recent calls keep their KV cache, for later prompts with the same start."""
        return self._shared.decoder.cache_limits.kept_entries

    @kept_sessions.setter
    def kept_sessions(self, count: int) -> None:
        self._shared.decoder.cache_limits.kept_entries = count

    def load(self) -> None:
        """Compile the decoder now, rather than at first use. A second call does nothing."""
        self._shared.decoder.runtime()

    def is_loaded(self) -> bool:
        """Return whether the decoder has been compiled, and not yet closed."""
        return self._shared.decoder.is_loaded

    def session(self) -> Session:
        """Return a new, empty session on this model's weights."""
        if self._shared.encoder:
            raise UnsupportedError("an encoder-decoder reads each prompt whole, so it has no sessions. Use predict.")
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
        """Return the answer to a prompt. `on_token` gets each piece of its text, and `on_stats` its statistics."""
        stream = self.stream(prompt, config)
        if self._shared.complete_config(config).warming:
            on_stats = None
        return stream.finish(on_token, on_stats)

    def stream(self, prompt: Any, /, config: GenerationConfig | None = None) -> Stream:
        """Return an iterator over the pieces of the answer to a prompt."""
        config = self._shared.complete_config(config)
        return self._stream(self._shared.prompter.of_chat(prompt, config), config)

    def stream_continuation(self, inputs: Any, /, config: GenerationConfig | None = None) -> Stream:
        """Do as `stream` does for texts, token ids and images as they are, without the chat template."""
        config = self._shared.complete_config(config)
        return self._stream(self._shared.prompter.of_inputs(inputs, at_start=True), config)

    def batch_predict(  # type: ignore[override]  # A call's settings are in `config`.
        self, items: Any, config: GenerationConfig | Sequence[GenerationConfig] | None = None, *, errors: str = "raise"
    ) -> list[Any]:
        """Return the answer that each prompt would get alone. Up to `batch_size` of them share each step.

        `config` is one for all, or a list with one for each prompt. With `errors="return"`, a bad prompt's error stands
        in the place of its answer.
        """
        prompts = list(self._checked(items, errors))
        if any(isinstance(prompt, Mapping) for prompt in prompts):
            raise InputError("batch_predict takes a list of prompts, and this is one conversation. Use predict.")
        configs: list[Any] = list(config) if isinstance(config, list | tuple) else [config] * len(prompts)
        if len(configs) != len(prompts):
            raise ConfigError(f"there are {len(configs)} configs for {len(prompts)} prompts")
        return self._collect(self._generate_concurrently(prompts, configs), errors)

    def check_image(self, image: ImageLike) -> None:
        """Raise an InputError if the image could not be part of a prompt."""
        self._shared.prompter.of_chat([image])

    def tokenize(self, text: str) -> list[int]:
        """Return the text's token ids without the chat template, as `prefill` would read it at a session's start."""
        prompt = self._shared.prompter.of_inputs([text], at_start=True)
        return prompt.source or prompt.tokens

    def logits(self, token_ids: Any) -> Array:
        """Return logits of [tokens, vocabulary], in which each token's row scores the token that would follow it.

        An encoder-decoder gets the tokens both as its prompt and as its answer.
        """
        tokens = self._shared.prompter.checked_token_ids(token_ids)
        if self._shared.encoder and tokens:
            start = self._shared.prompter.of_inputs([tokens], at_start=True)
            return self._compute_logits(replace(start, tokens=[*start.tokens, *tokens]), first=len(start.tokens))
        return self._compute_logits(Prompt(tokens))

    def logits_after(self, prompt: Any, answer: Sequence[int]) -> Array:
        """Return the logits that score an answer to a prompt: a row for each of its tokens, and one for the next."""
        chat = self._shared.prompter.of_chat(prompt)
        with_answer = replace(chat, tokens=[*chat.tokens, *answer])
        return self._compute_logits(with_answer, first=len(chat.tokens) - 1)

    def example(self) -> Any:
        """Return a made-up prompt, for warming up and timing."""
        return "Describe the water cycle, from the sea to the clouds and back, in a few plain sentences."

    def raw_outputs(self, prompt: Any, /) -> list[Array]:
        """Return the logits at each token of the prompt, with the chat template applied."""
        return [self._compute_logits(self._shared.prompter.of_chat(prompt))]

    def graph_inputs(self, prompt: Any, /) -> dict[str, Mapping[str, Any]]:
        """Return, by role, the decoder's inputs for the whole prompt and the vision encoder's for its first tile."""
        decoder = self._shared.decoder
        images = self._shared.prompter.images
        chat = self._shared.prompter.of_chat(prompt)
        image_rows = images.embeddings(chat.tokens, chat.tiles) if images else None
        token_inputs = decoder.signature.step_inputs(chat.tokens, past=0, first_logit=0, image_rows=image_rows)
        state_inputs = decoder.signature.empty_state_inputs(len(chat.tokens))

        inputs: dict[str, Mapping[str, Any]] = {decoder.role: token_inputs | state_inputs}
        if decoder.draft:
            text = [token for token in chat.tokens if token >= 0]
            signature = decoder.draft.signature
            inputs[decoder.draft.role] = signature.step_inputs(text, 0, 0) | signature.empty_state_inputs(len(text))
        encoder = self._shared.encoder
        if encoder:
            inputs[ENCODER] = encoder.inputs(chat.source)
            inputs[decoder.role] = {**inputs[decoder.role], **encoder.encode(inputs[ENCODER])}
        if images and chat.tiles:
            first_tile = next(iter(chat.tiles.values()))
            inputs[VISION] = images.inputs(first_tile)
        return inputs

    def warm_up(self) -> None:
        """Load every graph and generate two tokens, so that the first real prompt does not wait for that."""
        self.predict(self.example(), GenerationConfig(max_new_tokens=2, warming=True))
        images = self._shared.prompter.images
        if images:
            images.load()

    @property
    def context(self) -> int:
        """The most tokens that a session can hold."""
        return self._shared.prompter.context_length

    @property
    def stated_config(self) -> GenerationConfig:
        """The settings that the deployment or the checkpoint states. The built-in defaults are left unset."""
        return self._shared.stated_config

    @property
    def backend_name(self) -> str:
        """The decoder's backend. Asking for it loads the decoder."""
        return self._shared.decoder.runtime().backend_name

    @property
    def device(self) -> str:
        """The decoder's device."""
        return self._shared.decoder.device

    @property
    def precision(self) -> str:
        """The decoder's precision. Asking for it loads the decoder."""
        return self._shared.decoder.runtime().precision

    @property
    def verification(self) -> Verification | None:
        """Of the verdicts on the decoder and the other graphs, the one that needs the most attention."""
        return gravest([self._shared.decoder.verification, super().verification])

    def close(self) -> None:
        """Free the graphs and all KV caches."""
        self._shared.decoder.close()
        super().close()

    def __repr__(self) -> str:
        return super().__repr__() if self.is_loaded() else "<generate task, not loaded>"

    def _stream(self, prompt: Prompt, config: GenerationConfig) -> Stream:
        sequence = TokenSequence(self._shared, shares_prefixes=not config.warming)
        stream = sequence.generate(prompt, config)
        return Stream(_closing_after(stream, sequence), stream.stop)

    def _generate_concurrently(
        self, prompts: Iterable[Any], configs: Iterable[GenerationConfig | None]
    ) -> Generator[Generation | Exception]:
        """Yield each prompt's answer or error, in order. Each runs in a thread, so that their steps are batched."""
        open_streams: set[Stream] = set()
        abandoned = threading.Event()

        def answer(prompt: Any, config: GenerationConfig) -> Generation | Exception:
            try:
                stream = self.stream(prompt, config)
                open_streams.add(stream)
                if abandoned.is_set():
                    stream.stop()
                result = stream.finish()
            except ItemError as error:
                return error
            open_streams.remove(stream)
            return result

        self.load()
        with ThreadPoolExecutor(self.batch_size, "ultra-infer-generate") as pool:
            try:
                yield from pool.map(answer, prompts, map(self._shared.complete_config, configs))
            finally:
                # The caller may leave early, and the pool would then wait for answers that nobody wants.
                abandoned.set()
                for stream in open_streams.copy():
                    stream.stop()

    def _compute_logits(self, prompt: Prompt, first: int = 0) -> Array:
        """Run a prompt in a new KV cache, and return the logits of its tokens from the index `first` on."""
        tokens = prompt.tokens
        if not 0 < len(tokens) <= self.context:
            raise InputError(f"logits needs from 1 to {self.context} tokens, the context's length; got {len(tokens)}")
        sequence = TokenSequence(self._shared)
        try:
            return sequence.score(prompt, first)
        finally:
            sequence.close()


def _closing_after(stream: Stream, sequence: TokenSequence) -> Deltas:
    """Pass on a stream's pieces and its result. The sequence's KV cache is then free for other prompts.

    A stream that is given up frees it when its sequence is garbage collected, as closing takes locks.
    """
    try:
        yield from stream.deltas()
    finally:
        stream.close()
    sequence.close()
    assert stream.result is not None
    return stream.result


def _refuse_decoder_dumps(dumps: Sequence[str], decoder: DecoderRuntime) -> None:
    """Raise a SettingError if `dumps` names the decoder or one of its inputs and outputs."""
    for name in dumps:
        tensor_name = name.removeprefix(f"{decoder.role}/")
        if tensor_name == decoder.role or tensor_name in decoder.signature.tensor_names:
            raise SettingError(("dumps",), f"{name!r} stays inside the decoder's engine. `ultra-infer trace` saves it.")


def _open_image_encoder(graphs: GraphSet, folder: ModelFolder, options: GenerateOptions) -> ImageEncoder | None:
    """Return the model's vision encoder, or None if it takes only text."""
    if not parts_of(VISION, graphs.roles):
        return None
    return ImageEncoder(graphs, folder, options.image_size, options.image_splitting, options.channel_order)


def _assemble_model(
    decoder: DecoderRuntime, images: ImageEncoder | None, folder: ModelFolder, options: GenerateOptions
) -> SharedLanguageModel:
    """Join the graphs with the tokenizer, the chat template and the settings that the folder has."""
    model_config = _optional_json(folder, "config.json")
    generation_config = _optional_json(folder, "generation_config.json")
    tokenizer = Tokenizer(folder)
    template = ChatTemplate(folder, takes_images=images is not None)
    eos_tokens = _eos_tokens(model_config, generation_config, template, tokenizer)
    vocabulary_size = decoder.signature.vocabulary_size
    context = decoder.signature.context or _context_length(model_config)
    return SharedLanguageModel(
        decoder=decoder,
        prompter=Prompter(tokenizer, template, images, vocabulary_size, context),
        grammar_compiler=GrammarCompiler(tokenizer, vocabulary_size, eos_tokens),
        stated_config=stated_config(options, generation_config),
        eos_tokens=eos_tokens,
    )


def _with_encoder(model: SharedLanguageModel, graphs: GraphSet, folder: ModelFolder) -> SharedLanguageModel:
    """Return the model as an encoder-decoder. Older checkpoints have their generation settings in config.json."""
    if not parts_of(ENCODER, graphs.roles):
        raise SettingError(("graphs",), f"this decoder needs the graph {ENCODER}")
    encoder = TextSourceEncoder(graphs, model.decoder.signature.state_spec)
    model_config = _optional_json(folder, "config.json")
    settings = _optional_json(folder, "generation_config.json") or model_config
    prompter = SourcePrompter(
        **vars(model.prompter), start_token=start_token(model_config | settings), max_source_tokens=encoder.max_tokens
    )
    stated = model.stated_config.over(checkpoint_defaults(settings, folder.name))
    return replace(
        model, encoder=encoder, prompter=prompter, stated_config=stated, forced_tokens=forced_tokens(settings)
    )


def _optional_json(folder: ModelFolder, name: str) -> dict[str, Any]:
    return folder.json(name) if name in folder else {}


def _text_config(model_config: dict[str, Any]) -> dict[str, Any]:
    """Return the language model's part of a config.json. A model that also takes images has it under a key."""
    return model_config.get("text_config") or model_config


def _context_length(model_config: dict[str, Any]) -> int:
    """Return the most positions that the model takes, as its config.json says or else as its family has by default."""
    text_config = _text_config(model_config)
    return text_config.get("max_position_embeddings") or text_config.get("n_positions") or default_context(model_config)


def _eos_tokens(
    model_config: dict[str, Any], generation_config: dict[str, Any], template: ChatTemplate, tokenizer: Tokenizer
) -> set[int]:
    """Return the tokens that end an answer: the one or more that the configs list, and the tokenizer's `eos_token`."""
    configured = generation_config.get("eos_token_id", _text_config(model_config).get("eos_token_id"))
    token_ids = list(configured) if isinstance(configured, list) else [configured]
    token_ids.append(tokenizer.id_of(template.special_tokens.get("eos_token") or ""))
    return {token for token in token_ids if isinstance(token, int)}
