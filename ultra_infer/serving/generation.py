"""Running a request's generations in a model's thread, and hearing of them in the event loop."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from ultra_infer.base.errors import ModelError
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.results import Generation
from ultra_infer.generation.stream import Stream
from ultra_infer.serving.call import Call
from ultra_infer.serving.replies import Refusal
from ultra_infer.serving.service import Model

Event = tuple[int, str | Generation]
"""A choice's index, with a piece of its text or, last, its result. Its first piece is empty."""


@dataclass(frozen=True)
class Choice:
    prompt: Any
    config: GenerationConfig
    is_chat: bool


class Generations:
    """A request's choices run one after another, so that it takes no more of the model than any other."""

    def __init__(self, call: Call, model: Model, choices: Sequence[Choice], with_pieces: bool) -> None:
        self._model, self._choices, self._with_pieces = model, choices, with_pieces
        self._tokens = call.service.metrics.tokens
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[Event | None]()
        self._stream: Stream | None = None
        self._abandoned = False
        self._done = model.queue.submit(self._run)
        self._done.add_done_callback(lambda _: self._events.put_nowait(None))
        call.cleanup.callback(self._abandon)

    async def events(self) -> AsyncIterator[Event]:
        while event := await self._events.get():
            yield event
        self._done.result()

    def _abandon(self) -> None:
        self._abandoned = True
        self._done.cancel()
        if stream := self._stream:
            stream.stop()

    def _run(self) -> None:
        """It never waits for the client, so one that reads slowly holds no place on the model."""
        for index, choice in enumerate(self._choices):
            if self._abandoned:
                return
            with ExitStack() as stack:
                self._stream = stream = stack.enter_context(closing(self._begin(choice, stack)))
                if self._abandoned:
                    stream.stop()
                self._tell((index, ""))
                for piece in stream:
                    if self._with_pieces:
                        self._tell((index, piece))
                self._stream = None
            assert stream.result is not None
            self._tokens.labels(self._model.name, "prompt").inc(stream.result.stats.prompt_tokens)
            self._tokens.labels(self._model.name, "generated").inc(stream.result.stats.generated_tokens)
            self._tell((index, stream.result))

    def _begin(self, choice: Choice, stack: ExitStack) -> Stream:
        model = self._model.task
        try:
            if choice.is_chat:
                stream: Stream = model.stream(choice.prompt, choice.config)
            else:
                stream = stack.enter_context(model.session()).stream([choice.prompt], choice.config)
        except ModelError as error:  # The model was warmed up, so its template has failed on these messages.
            raise Refusal(400, str(error), param="messages") from None
        return stream

    def _tell(self, event: Event) -> None:
        with suppress(RuntimeError):  # The loop is closed, so nobody listens.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)
