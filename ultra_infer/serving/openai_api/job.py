"""A request's place in a language model's queue, and the events that its worker sends back."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.served_model import ServedModel
from ultra_infer.serving.worker.choices import ChoiceEvent, ChoicesToGenerate


class ChoicesJob:
    """It is queued when it is made. When the request ends, it leaves the queue or stops at the next token."""

    def __init__(self, context: RequestContext, model: ServedModel, work: ChoicesToGenerate) -> None:
        self._model_name = model.name
        self._token_counter = context.service.metrics.tokens
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[ChoiceEvent | None] = asyncio.Queue()  # None marks the end.

        self._finished = model.queue.submit(work, on_event=self._receive)
        self._finished.add_done_callback(lambda _: self._events.put_nowait(None))
        context.cleanup.callback(self._finished.cancel)

    async def accepted_events(self) -> AsyncIterator[ChoiceEvent]:
        """Wait until the model has accepted the first prompt, and return all the job's events.

        A stream's status is sent with its headers, so this is the last point at which a bad request can get its 400.
        """
        first_event = await self._next_event()
        return self._events_from(first_event)

    async def _events_from(self, event: ChoiceEvent | None) -> AsyncIterator[ChoiceEvent]:
        while event is not None:
            yield event
            event = await self._next_event()

    async def _next_event(self) -> ChoiceEvent | None:
        """Return the next event, or None after the last. If an error has ended the job, raise it instead."""
        event = await self._events.get()
        if event is None:
            self._finished.result()
        return event

    def _receive(self, event: ChoiceEvent) -> None:
        """Pass an event from the queue's thread to the event loop. This never waits for a client that reads slowly."""
        if event.result:
            self._token_counter.labels(self._model_name, "prompt").inc(event.result.stats.prompt_tokens)
            self._token_counter.labels(self._model_name, "generated").inc(event.result.stats.generated_tokens)
        with suppress(RuntimeError):  # The event loop is closed, so nobody listens.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)
