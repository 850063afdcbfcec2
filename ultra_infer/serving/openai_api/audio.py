"""OpenAI's two routes that turn speech into text."""

import threading
from functools import partial
from typing import Any, Literal

import pydantic
from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from ultra_infer.serving.context import RequestContext
from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.fields import RequestFields, parse_request
from ultra_infer.serving.forms import parse_form
from ultra_infer.serving.replies import json_reply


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
    request = parse_request(TranscriptionForm, {**form.fields, **form.files})
    model = context.find_model(request.model, api="transcription")

    cancel = threading.Event()
    context.cleanup.callback(cancel.set)  # A client that hangs up frees its thread after the present window.
    options = request.model_dump(include={"language", "prompt", "temperature"})
    transcribe = partial(model.task.predict, request.file, cancel=cancel, translate=translate, **options)
    transcript = await model.queue.submit(transcribe)

    if request.response_format == "json":
        return json_reply({"text": transcript.text, "usage": _usage(transcript)})
    if request.response_format == "verbose_json":
        return json_reply(_verbose(transcript))
    if request.response_format == "vtt":
        return Response(transcript.to_vtt(), media_type="text/vtt")
    return PlainTextResponse(transcript.to_srt() if request.response_format == "srt" else f"{transcript.text}\n")


def _usage(transcript: Any) -> dict[str, Any]:
    return {"type": "duration", "seconds": transcript.duration}


def _verbose(transcript: Any) -> dict[str, Any]:
    """Return the transcript with the fields that OpenAI's clients require."""
    fields: dict[str, Any] = transcript.to_dict()
    segments = [{"id": index, **segment} for index, segment in enumerate(fields["segments"])]
    return fields | {"language": transcript.language or "", "segments": segments, "usage": _usage(transcript)}
