"""The handlers of OpenAI's chat and text completions, which reply in one piece or with server-sent events."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ultra_infer.generation.results import Generation
from ultra_infer.serving.completion_job import ChoiceEvent, ChoiceSpec, CompletionJob
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.errors import as_request_error
from ultra_infer.serving.openai_requests import ChatRequest, CompletionRequest, GenerationRequest
from ultra_infer.serving.replies import json_bytes, json_reply
from ultra_infer.serving.service import ServedModel

_DEFAULT_COMPLETION_TOKENS = 16
"""OpenAI's default for the `max_tokens` of a text completion. A deployment's `max_new_tokens` replaces it."""


async def chat_completions(context: RequestContext) -> Response:
    """Reply with the next message of a conversation."""
    request = ChatRequest.from_body(await context.read_body(context.service.max_body_bytes))
    model = context.find_model(request.model, api="chat")

    messages = request.conversation()
    configs = request.generation_configs(request.max_completion_tokens or request.max_tokens)
    choices = [ChoiceSpec(messages, config, is_chat=True) for config in configs]
    return await _complete(context, model, request, choices)


async def completions(context: RequestContext) -> Response:
    """Reply with the continuation of each prompt, to which no chat template is applied."""
    request = CompletionRequest.from_body(await context.read_body(context.service.max_body_bytes))
    model = context.find_model(request.model, api="chat")

    max_tokens = request.max_tokens
    if max_tokens is None and not model.description.settings.options.get("max_new_tokens"):
        max_tokens = _DEFAULT_COMPLETION_TOKENS
    configs = request.generation_configs(max_tokens, request.echo)
    choices = [ChoiceSpec(prompt, config, is_chat=False) for prompt in request.prompts() for config in configs]
    return await _complete(context, model, request, choices)


async def _complete(
    context: RequestContext, model: ServedModel, request: GenerationRequest, choices: Sequence[ChoiceSpec]
) -> Response:
    """Generate the choices, and return the reply in the form that the request asks for."""
    envelope = _envelope(request, model.name)
    events = CompletionJob(context, model, choices, streams_text=request.stream).events()
    # The status is sent with the headers, so they wait until the model has accepted the first prompt.
    first_event = await anext(events)
    if request.stream:
        chunks = _stream_chunks(request, envelope, first_event, events)
        return _EventStreamResponse(chunks, headers={"Cache-Control": "no-cache"})

    results = [event.result async for event in events if event.result is not None]
    finished_choices = [_finished_choice(request, index, result) for index, result in enumerate(results)]
    return json_reply(envelope | {"choices": finished_choices, "usage": _usage(results, request.n)})


def _envelope(request: GenerationRequest, model_name: str) -> dict[str, Any]:
    """Return the fields that start a reply, or each chunk of a streamed one."""
    if isinstance(request, ChatRequest):
        id_prefix = "chatcmpl"
        object_type = "chat.completion.chunk" if request.stream else "chat.completion"
    else:
        id_prefix = "cmpl"
        object_type = "text_completion"
    return {
        "id": f"{id_prefix}-{uuid.uuid4().hex}",
        "object": object_type,
        "created": int(time.time()),
        "model": model_name,
    }


async def _stream_chunks(
    request: GenerationRequest, envelope: dict[str, Any], first_event: ChoiceEvent, events: AsyncIterator[ChoiceEvent]
) -> AsyncIterator[bytes]:
    """Yield a chunk for each event, then the usage if it was asked for, and then the mark of the end."""
    include_usage = request.stream_options.include_usage
    if include_usage:
        envelope = envelope | {"usage": None}

    results: list[Generation] = []
    event: ChoiceEvent | None = first_event
    try:
        while event is not None:
            if event.result is not None:
                results.append(event.result)
            yield _server_sent_event(envelope | {"choices": [_streamed_choice(request, event)]})
            event = await anext(events, None)
    except Exception as error:  # The status 200 has been sent, so the error can only be the last event.
        yield _server_sent_event(as_request_error(error).openai_body())
        return

    if include_usage:
        yield _server_sent_event(envelope | {"choices": [], "usage": _usage(results, request.n)})
    yield b"data: [DONE]\n\n"


def _finished_choice(request: GenerationRequest, index: int, result: Generation) -> dict[str, Any]:
    """Return an entry of `choices` for a reply that is not streamed."""
    if isinstance(request, ChatRequest):
        return _choice(index, {"message": {"role": "assistant", "content": result.text}}, result)
    return _choice(index, {"text": result.text}, result)


def _streamed_choice(request: GenerationRequest, event: ChoiceEvent) -> dict[str, Any]:
    """Return the entry of `choices` for one chunk. A chat's first chunk has the role, and its last has no content."""
    if not isinstance(request, ChatRequest):
        return _choice(event.index, {"text": event.text}, event.result)

    if event.result is not None:
        delta = {}
    elif event.text:
        delta = {"content": event.text}
    else:
        delta = {"role": "assistant", "content": ""}
    return _choice(event.index, {"delta": delta}, event.result)


def _choice(index: int, content: dict[str, Any], result: Generation | None) -> dict[str, Any]:
    finish_reason = None if result is None else result.finish_reason
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(results: Sequence[Generation], choices_per_prompt: int) -> dict[str, Any]:
    """Return the counts of tokens. A prompt counts once, however many choices it has.

    The count of cached tokens is left out, since it would tell a client about the prompts of others.
    """
    prompt_tokens = sum(result.stats.prompt_tokens for result in results[::choices_per_prompt])
    completion_tokens = sum(result.stats.generated_tokens for result in results)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def _server_sent_event(value: object) -> bytes:
    return b"data: " + json_bytes(value) + b"\n\n"


class _EventStreamResponse(StreamingResponse):
    """A stream of server-sent events that, unlike its base class, does not listen for the client's hang-up.

    The request's context listens for that already, and only one listener would be told.
    """

    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)
