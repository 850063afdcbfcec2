"""Transcribing a recording for OpenAI's audio routes, and writing the reply in the format that was asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from starlette.responses import PlainTextResponse, Response

from ultra_infer.base.processes.child import running_call
from ultra_infer.serving.replies import json_reply


@dataclass(frozen=True)
class RecordingToTranscribe:
    """A request to one of the audio routes."""

    file: bytes
    arguments: Mapping[str, Any]
    """The keywords of the task's `predict`."""
    response_format: str


def transcribe_recording(task: Any, request: RecordingToTranscribe) -> Response:
    """Return the reply. A client that hangs up frees the thread after the present window."""
    transcript = task.predict(request.file, cancel=running_call().cancellation.event, **request.arguments)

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
