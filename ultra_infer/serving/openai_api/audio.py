"""OpenAI's two routes that turn speech into text."""

from typing import Literal

import pydantic
from pydantic import Field
from starlette.responses import Response

from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.fields import RequestFields, parse_request
from ultra_infer.serving.forms import parse_form
from ultra_infer.serving.worker.transcripts import RecordingToTranscribe


class TranscriptionForm(RequestFields):
    """A recording, and how to write it down."""

    model_config = pydantic.ConfigDict(strict=False)  # A form's numbers are texts.
    neutral_values = {"stream": ("false",), "chunking_strategy": ("auto",)}  # noqa: RUF012

    file: bytes
    model: str
    language: str | None = None
    prompt: str | None = None
    temperature: float | None = Field(None, ge=0, le=1)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["segment"]] | None = None


async def transcriptions(context: RequestContext) -> Response:
    """Reply with a recording's words, in its own language."""
    return await _speech_to_text(context, translate=None)


async def translations(context: RequestContext) -> Response:
    """Reply with a recording's words in English."""
    return await _speech_to_text(context, translate=True)


async def _speech_to_text(context: RequestContext, translate: bool | None) -> Response:
    form = await parse_form(context.request.headers, await context.read_body(context.service.max_body_bytes))
    if "file" in form.fields:
        raise RequestError(400, "file: this must be an upload, not a text. With curl, use -F file=@FILE.", param="file")
    request = parse_request(
        TranscriptionForm, {**form.fields, **{name: file.content for name, file in form.files.items()}}
    )
    model = context.find_model(request.model, api="transcription")

    arguments = request.model_dump(include={"language", "prompt", "temperature"}) | {"translate": translate}
    response: Response = await model.queue.submit(
        RecordingToTranscribe(request.file, arguments, request.response_format)
    )
    return response
