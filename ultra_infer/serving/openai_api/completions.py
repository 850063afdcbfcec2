"""The handler of /v1/completions."""

from typing import Any

from starlette.responses import Response

from ultra_infer.generation.results import Delta, Generation
from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.openai_api.choices import ChoicesReply
from ultra_infer.serving.openai_api.completion_request import CompletionRequest
from ultra_infer.serving.openai_api.job import ChoicesJob
from ultra_infer.serving.openai_api.logprobs import LogprobColumns
from ultra_infer.serving.worker.choices import ChoiceSpec, ChoicesToGenerate

_DEFAULT_COMPLETION_TOKENS = 16
"""OpenAI's default for the `max_tokens` of a text completion. A deployment's `max_new_tokens` replaces it."""


async def completions(context: RequestContext) -> Response:
    """Reply with the continuation of each prompt, to which no chat template is applied."""
    request = CompletionRequest.from_body(await context.read_body(context.service.max_body_bytes))
    model = context.find_model(request.model, api="chat")

    if request.max_tokens is None and not model.description.settings.options.get("max_new_tokens"):
        request = request.model_copy(update={"max_tokens": _DEFAULT_COMPLETION_TOKENS})
    configs = request.generation_configs(request.n)
    wants_tokens = request.max_tokens != 0
    choices = [ChoiceSpec(prompt, config, "prompt", wants_tokens) for prompt in request.prompts() for config in configs]
    job = ChoicesJob(
        context, model, ChoicesToGenerate(choices, is_streamed=request.stream, reports_deltas=request.stream)
    )
    return await _CompletionReply(request, model.name).respond(job)


class _CompletionReply(ChoicesReply):
    """A reply whose choices are plain texts."""

    id_prefix = "cmpl"
    object_type = "text_completion"
    chunk_object_type = "text_completion"

    def __init__(self, request: CompletionRequest, model_name: str) -> None:
        super().__init__(request, model_name)
        self._wants_logprobs = request.logprobs is not None
        self._streamed_logprobs = LogprobColumns()

    def whole_choice(self, result: Generation) -> dict[str, Any]:
        if not self._wants_logprobs:
            return {"text": result.text}
        return {"text": result.text, "logprobs": LogprobColumns().add(result.logprobs or [])}

    def first_chunk(self) -> dict[str, Any]:
        self._streamed_logprobs = LogprobColumns()
        return {"text": ""}

    def next_chunk(self, delta: Delta) -> dict[str, Any]:
        if not (self._wants_logprobs and delta.logprobs):
            return {"text": delta.text}
        return {"text": delta.text, "logprobs": self._streamed_logprobs.add(delta.logprobs)}
