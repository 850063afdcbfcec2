"""Generating a request's choices in one of a model's threads, and reporting their progress to the event loop."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from ultra_infer.base.errors import ModelError
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.results import Generation
from ultra_infer.generation.stream import Stream
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.service import ServedModel


@dataclass(frozen=True)
class ChoiceSpec:
    """What to generate for one of a reply's `choices`."""

    prompt: Any
    """A conversation if `is_chat`. Otherwise it is a text or token ids, and the chat template is not applied."""
    config: GenerationConfig
    is_chat: bool


@dataclass(frozen=True)
class ChoiceEvent:
    """A step in a choice's progress. Its first event is empty, the next ones have text, and its last has the result."""

    index: int
    """The choice's place in the reply."""
    text: str = ""
    result: Generation | None = None


class CompletionJob:
    """A request's place in a language model's queue. It is queued when it is made, and stops when the request ends.

    Its choices are generated one after another, so that it takes no more of the model than any other request.
    """

    def __init__(
        self, context: RequestContext, model: ServedModel, choices: Sequence[ChoiceSpec], streams_text: bool
    ) -> None:
        """Without `streams_text`, the events only mark the start and the result of each choice."""
        self._model = model
        self._choices = choices
        self._streams_text = streams_text
        self._token_counter = context.service.metrics.tokens

        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[ChoiceEvent | None] = asyncio.Queue()  # None marks the end.
        self._current_stream: Stream | None = None
        self._cancelled = False

        self._finished = model.queue.submit(self._generate_all)
        self._finished.add_done_callback(lambda _: self._events.put_nowait(None))
        context.cleanup.callback(self._cancel)

    async def events(self) -> AsyncIterator[ChoiceEvent]:
        """Yield the events as they come, and then raise the error that ended the job, if one did."""
        while True:
            event = await self._events.get()
            if event is None:
                break
            yield event
        self._finished.result()

    def _cancel(self) -> None:
        """Leave the queue, or stop at the next token. This does nothing to a job that has finished."""
        self._cancelled = True
        self._finished.cancel()
        stream = self._current_stream  # It is read once, since the model's thread may clear it.
        if stream:
            stream.stop()

    # The methods below run in the model's thread.

    def _generate_all(self) -> None:
        for index, choice in enumerate(self._choices):
            if self._cancelled:
                return
            result = self._generate(index, choice)
            self._token_counter.labels(self._model.name, "prompt").inc(result.stats.prompt_tokens)
            self._token_counter.labels(self._model.name, "generated").inc(result.stats.generated_tokens)
            self._emit(ChoiceEvent(index, result=result))

    def _generate(self, index: int, choice: ChoiceSpec) -> Generation:
        with ExitStack() as resources:
            stream = resources.enter_context(closing(self._open_stream(choice, resources)))
            self._current_stream = stream
            if self._cancelled:  # The request ended while there was no stream for `_cancel` to stop.
                stream.stop()

            self._emit(ChoiceEvent(index))
            for text in stream:
                if self._streams_text:
                    self._emit(ChoiceEvent(index, text))
            self._current_stream = None

        assert stream.result is not None
        return stream.result

    def _open_stream(self, choice: ChoiceSpec, resources: ExitStack) -> Stream:
        """Start a choice's generation. A raw prompt needs a session, which `resources` will close."""
        task = self._model.task
        try:
            if choice.is_chat:
                stream: Stream = task.stream(choice.prompt, choice.config)
            else:
                session = resources.enter_context(task.session())
                stream = session.stream([choice.prompt], choice.config)
        except ModelError as error:  # The model ran at its warm-up, so its template has failed on these messages.
            raise RequestError(400, str(error), param="messages") from None
        return stream

    def _emit(self, event: ChoiceEvent) -> None:
        """Send an event to the event loop. This never waits, so a client that reads slowly does not hold the model."""
        with suppress(RuntimeError):  # The event loop is closed, so nobody listens.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)
