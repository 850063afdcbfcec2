"""The handler of /v1/chat/completions."""

import json
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from ultra_infer.generation.results import Delta, Generation, TokenLogprob, ToolCall
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.openai_api.chat_request import ChatRequest
from ultra_infer.serving.openai_api.choices import ChoicesReply
from ultra_infer.serving.openai_api.job import ChoicesJob
from ultra_infer.serving.openai_api.logprobs import logprob_entries
from ultra_infer.serving.worker.choices import ChoiceSpec, ChoicesToGenerate


async def chat_completions(context: RequestContext) -> Response:
    """Reply with the next message of a conversation."""
    request = ChatRequest.from_body(await context.read_body(context.service.max_body_bytes))
    model = context.find_model(request.model, api="chat")

    messages = request.conversation()
    choices = [ChoiceSpec(messages, config, "messages") for config in request.generation_configs(request.n)]
    job = ChoicesJob(
        context, model, ChoicesToGenerate(choices, is_streamed=request.stream, reports_deltas=request.stream)
    )
    return await _ChatReply(request, model.name).respond(job)


class _ChatReply(ChoicesReply):
    """A reply whose choices are messages of the assistant."""

    id_prefix = "chatcmpl"
    object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model_name: str) -> None:
        super().__init__(request, model_name)
        self._wants_logprobs = request.logprobs
        self._streamed_calls = 0

    def whole_choice(self, result: Generation) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": result.text}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls:
            message["content"] = result.text or None
            message["tool_calls"] = [_tool_call(call) for call in result.tool_calls]
        return {"message": message, "logprobs": self._logprobs(result.logprobs or [])}

    def first_chunk(self) -> dict[str, Any]:
        self._streamed_calls = 0
        return {"delta": {"role": "assistant", "content": ""}}

    def next_chunk(self, delta: Delta) -> dict[str, Any]:
        gained: dict[str, Any] = {}
        if delta.reasoning:
            gained["reasoning_content"] = delta.reasoning
        if delta.text:
            gained["content"] = delta.text
        if delta.tool_calls:
            numbered_calls = enumerate(delta.tool_calls, self._streamed_calls)
            gained["tool_calls"] = [{"index": index, **_tool_call(call)} for index, call in numbered_calls]
            self._streamed_calls += len(delta.tool_calls)
        return {"delta": gained, "logprobs": self._logprobs(delta.logprobs) if delta.logprobs else None}

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> dict[str, Any] | None:
        if not self._wants_logprobs:
            return None
        return {"content": logprob_entries(tokens), "refusal": None}


def _tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}
