"""The handler of /v1/responses. A response is built from its events, whether or not those are streamed."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import Response

from ultra_infer.generation.results import Generation
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.errors import RequestError, as_request_error
from ultra_infer.serving.openai_api.job import ChoicesJob
from ultra_infer.serving.openai_api.responses_output import Event, OutputBuilder
from ultra_infer.serving.openai_api.responses_request import ResponseRequest
from ultra_infer.serving.openai_api.server_sent_events import EventStreamResponse, server_sent_event
from ultra_infer.serving.replies import json_reply
from ultra_infer.serving.worker.choices import ChoiceEvent, ChoiceSpec, ChoicesToGenerate


async def responses(context: RequestContext) -> Response:
    """Reply with the model's response to a conversation: its reasoning, its message and its calls."""
    request = ResponseRequest.from_body(await context.read_body(context.service.max_body_bytes))
    model = context.find_model(request.model, api="chat")

    [config] = request.generation_configs(count=1)
    choices = [ChoiceSpec(request.conversation(), config, "input")]
    job = ChoicesJob(context, model, ChoicesToGenerate(choices, is_streamed=request.stream, reports_deltas=True))
    progress = await job.accepted_events()
    builder = _ResponseBuilder(request, model.name)
    if request.stream:
        return EventStreamResponse(_numbered(_streamed_events(builder, progress)))

    async for step in progress:
        builder.add(step)
    return json_reply(builder.response)


class _ResponseBuilder:
    """One response, from its creation to its end."""

    def __init__(self, request: ResponseRequest, model_name: str) -> None:
        self._output = OutputBuilder()
        self.response: dict[str, Any] = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
            **request.repeated_fields(),
        }

    def add(self, step: ChoiceEvent) -> list[Event]:
        """Add a step of the generation, and return the events for it."""
        if step.is_first:
            return [self._status_event("created"), self._status_event("in_progress")]
        if step.result is None:
            return self._output.add(step.delta)
        return self._finish(step.result, step.reasoning_tokens)

    def fail(self, error: RequestError) -> list[Event]:
        """End the response with an error, and return the events for it."""
        details = error.openai_body()["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._update(status="failed", error={"code": code, "message": details["message"]})
        # The event's schema has the details at its top level, but the openai package raises only for an `error` key.
        return [{**details, "type": "error", "error": details}, self._status_event("failed")]

    def _finish(self, result: Generation, reasoning_tokens: int) -> list[Event]:
        status = "incomplete" if result.finish_reason == "length" else "completed"
        events = self._output.finish(status)
        self._update(status=status, usage=_usage(result, reasoning_tokens))
        if status == "completed":
            self._update(completed_at=int(time.time()))
        else:
            self._update(incomplete_details={"reason": "max_output_tokens"})
        return [*events, self._status_event(status)]

    def _update(self, **fields: Any) -> None:
        self.response = self.response | fields | {"output": self._output.items}

    def _status_event(self, name: str) -> Event:
        return {"type": f"response.{name}", "response": self.response}


async def _streamed_events(builder: _ResponseBuilder, progress: AsyncIterator[ChoiceEvent]) -> AsyncIterator[Event]:
    try:
        async for step in progress:
            for event in builder.add(step):
                yield event
    except Exception as error:  # The status 200 has been sent, so only events can report the error.
        for event in builder.fail(as_request_error(error)):
            yield event


async def _numbered(events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
    """Yield each event as a server-sent event, with its type as the name and with its place in the stream."""
    sequence_number = 0
    async for event in events:
        yield server_sent_event(event | {"sequence_number": sequence_number}, name=event["type"])
        sequence_number += 1


def _usage(result: Generation, reasoning_tokens: int) -> dict[str, Any]:
    """Return the counts of tokens. OpenAI counts as cache writes what it bills as such, which here is nothing."""
    stats = result.stats
    return {
        "input_tokens": stats.prompt_tokens,
        "input_tokens_details": {"cached_tokens": stats.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": stats.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": stats.prompt_tokens + stats.generated_tokens,
    }
