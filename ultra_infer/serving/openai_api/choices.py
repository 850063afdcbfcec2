"""The reply that chat completions and text completions share: a list of `choices`, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

from starlette.responses import Response

from ultra_infer.generation.results import Delta, Generation
from ultra_infer.serving.errors import as_request_error
from ultra_infer.serving.openai_api.chat_request import ChatRequest
from ultra_infer.serving.openai_api.completion_request import CompletionRequest
from ultra_infer.serving.openai_api.job import ChoicesJob
from ultra_infer.serving.openai_api.server_sent_events import EventStreamResponse, server_sent_event
from ultra_infer.serving.replies import json_reply
from ultra_infer.serving.worker.choices import ChoiceEvent


class ChoicesReply(ABC):
    """Turns a job's events into a reply. Each route's subclass says what an entry of `choices` holds.

    A job generates its choices one after another, so a subclass needs state only for the current one.
    """

    id_prefix: ClassVar[str]
    object_type: ClassVar[str]
    chunk_object_type: ClassVar[str]

    def __init__(self, request: ChatRequest | CompletionRequest, model_name: str) -> None:
        self._request = request
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object_type if request.stream else self.object_type,
            "created": int(time.time()),
            "model": model_name,
        }

    @abstractmethod
    def whole_choice(self, result: Generation) -> dict[str, Any]:
        """Return the content of a choice that is not streamed."""

    @abstractmethod
    def first_chunk(self) -> dict[str, Any]:
        """Begin a streamed choice, and return the content of its first chunk."""

    @abstractmethod
    def next_chunk(self, delta: Delta) -> dict[str, Any]:
        """Return the content of a further chunk. The last one has an empty delta."""

    async def respond(self, job: ChoicesJob) -> Response:
        """Return the reply in the form that the request asks for."""
        events = await job.accepted_events()
        if self._request.stream:
            return EventStreamResponse(self._stream_chunks(events))

        results = [event.result async for event in events if event.result is not None]
        choices = [_choice(index, self.whole_choice(result), result) for index, result in enumerate(results)]
        return json_reply(self._envelope | {"choices": choices, "usage": self._usage(results)})

    async def _stream_chunks(self, events: AsyncIterator[ChoiceEvent]) -> AsyncIterator[bytes]:
        """Yield a chunk for each event, then the usage if it was asked for, and then the mark of the end."""
        include_usage = self._request.stream_options.include_usage
        envelope = self._envelope | {"usage": None} if include_usage else self._envelope

        results: list[Generation] = []
        try:
            async for event in events:
                if event.result is not None:
                    results.append(event.result)
                content = self.first_chunk() if event.is_first else self.next_chunk(event.delta)
                yield server_sent_event(envelope | {"choices": [_choice(event.index, content, event.result)]})
        except Exception as error:  # The status 200 has been sent, so the error can only be the last event.
            yield server_sent_event(as_request_error(error).openai_body())
            return

        if include_usage:
            yield server_sent_event(envelope | {"choices": [], "usage": self._usage(results)})
        yield b"data: [DONE]\n\n"

    def _usage(self, results: Sequence[Generation]) -> dict[str, Any]:
        """Return the counts of tokens. A prompt counts once, as its first choice found it in the cache."""
        first_choices = results[:: self._request.n]
        prompt_tokens = sum(result.stats.prompt_tokens for result in first_choices)
        cached_tokens = sum(result.stats.cached_tokens for result in first_choices)
        completion_tokens = sum(result.stats.generated_tokens for result in results)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def _choice(index: int, content: dict[str, Any], result: Generation | None) -> dict[str, Any]:
    finish_reason = None if result is None else result.finish_reason
    return {"index": index, "logprobs": None, **content, "finish_reason": finish_reason}
