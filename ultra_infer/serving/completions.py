"""OpenAI's chat and text completions, whole or as server-sent events."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ultra_infer.generation.results import Generation
from ultra_infer.serving.call import Call
from ultra_infer.serving.fields import json_object
from ultra_infer.serving.generation import Choice, Event, Generations
from ultra_infer.serving.openai_requests import ChatRequest, CompletionRequest, GenerationRequest
from ultra_infer.serving.replies import as_json, as_refusal, reply
from ultra_infer.serving.service import Model

_COMPLETION_TOKENS = 16
"""OpenAI's default for a text completion."""


async def chat_completions(call: Call) -> Response:
    """Answers a conversation."""
    request = ChatRequest.parse(json_object(await call.body(call.service.largest_body)))
    model, messages = call.model(request.model, "chat"), request.conversation()
    configs = request.configs(request.max_completion_tokens or request.max_tokens)
    return await _complete(call, model, request, [Choice(messages, config, is_chat=True) for config in configs])


async def completions(call: Call) -> Response:
    """Goes on from a text, without the chat template."""
    request = CompletionRequest.parse(json_object(await call.body(call.service.largest_body)))
    model = call.model(request.model, "chat")
    usual = None if model.description.settings.options.get("max_new_tokens") else _COMPLETION_TOKENS
    configs = request.configs(request.max_tokens or usual, request.echo)
    choices = [Choice(prompt, config, is_chat=False) for prompt in request.prompts() for config in configs]
    return await _complete(call, model, request, choices)


async def _complete(call: Call, model: Model, request: GenerationRequest, choices: Sequence[Choice]) -> Response:
    chat = isinstance(request, ChatRequest)
    head = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": "chat.completion" + ".chunk" * request.stream if chat else "text_completion",
        "created": int(time.time()),
        "model": model.name,
    }
    events = Generations(call, model, choices, with_pieces=request.stream).events()
    first = await anext(events)  # A refused prompt gets its status before any header is sent.
    if request.stream:
        return _EventStream(_chunks(head, request, first, events), headers={"Cache-Control": "no-cache"})
    results = [result async for _, result in events if isinstance(result, Generation)]
    answers = [
        _choice(
            index, result, {"message": {"role": "assistant", "content": result.text}} if chat else {"text": result.text}
        )
        for index, result in enumerate(results)
    ]
    return reply(head | {"choices": answers, "usage": _usage(results, request.n)})


async def _chunks(
    head: dict[str, Any], request: GenerationRequest, first: Event, events: AsyncIterator[Event]
) -> AsyncIterator[bytes]:
    results: list[Generation] = []
    with_usage = request.stream_options.include_usage
    head = head | {"usage": None} if with_usage else head
    event: Event | None = first
    try:
        while event:
            index, news = event
            result, text = (news, "") if isinstance(news, Generation) else (None, news)
            results += [result] if result else []
            delta = {} if result else {"content": text} if text else {"role": "assistant", "content": ""}
            content: dict[str, Any] = {"delta": delta} if isinstance(request, ChatRequest) else {"text": text}
            yield _event(head | {"choices": [_choice(index, result, content)]})
            event = await anext(events, None)
    except Exception as error:
        yield _event(as_refusal(error).for_openai())
        return
    if with_usage:
        yield _event(head | {"choices": [], "usage": _usage(results, request.n)})
    yield b"data: [DONE]\n\n"


def _choice(index: int, result: Generation | None, content: dict[str, Any]) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": result and result.finish_reason}


def _usage(results: Sequence[Generation], n: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has. The count of cached tokens would tell of others' prompts."""
    prompt = sum(result.stats.prompt_tokens for result in results[::n])
    generated = sum(result.stats.generated_tokens for result in results)
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


def _event(value: object) -> bytes:
    return b"data: " + as_json(value) + b"\n\n"


class _EventStream(StreamingResponse):
    media_type = "text/event-stream"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The call already listens for the client's hanging up, and only one listener would be told."""
        await self.stream_response(send)
