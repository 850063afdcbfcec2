"""The object in a worker process. It owns one task, and runs the batches that the front end sends."""

from collections.abc import Sequence
from typing import Any

from ultra_infer.deploy.description import Description
from ultra_infer.deploy.loading import load_description
from ultra_infer.serving.errors import as_request_error
from ultra_infer.serving.request_ids import logging_for, put_request_ids_in_log
from ultra_infer.serving.worker.bare_models import run_tensors
from ultra_infer.serving.worker.choices import ChoicesToGenerate, generate_choices
from ultra_infer.serving.worker.embeddings import run_embeddings
from ultra_infer.serving.worker.facts import EngineStatus, TaskFacts, facts_about
from ultra_infer.serving.worker.predictions import run_predictions
from ultra_infer.serving.worker.transcripts import RecordingToTranscribe, transcribe_recording


class ModelHost:
    """A deployment that is loaded and warmed up."""

    def __init__(self, description: Description) -> None:
        put_request_ids_in_log()
        self._description = description
        self._task = load_description(description)
        self._task.warm_up()

    def describe(self) -> tuple[TaskFacts, EngineStatus]:
        """Return all that the front end needs to know of the task."""
        return facts_about(self._task, self._description), EngineStatus.of(self._task)

    def run(self, request_ids: Sequence[str], requests: list[Any]) -> tuple[list[Any], EngineStatus]:
        """Return the answer or the `RequestError` of each request, and what the task runs on afterwards."""
        return self._run_isolating_errors(request_ids, requests), EngineStatus.of(self._task)

    def close(self) -> None:
        self._task.close()

    def _run_isolating_errors(self, request_ids: Sequence[str], requests: list[Any]) -> list[Any]:
        """Run the requests together. If that fails, run each alone, so that only the bad ones fail."""
        try:
            with logging_for(*request_ids):
                answers = self._run_together(requests)
        except Exception as error:
            if len(requests) > 1:
                pairs = zip(request_ids, requests, strict=True)
                return [self._run_isolating_errors([request_id], [request])[0] for request_id, request in pairs]
            answers = [error]

        for index, answer in enumerate(answers):
            if isinstance(answer, Exception):
                with logging_for(request_ids[index]):
                    answers[index] = as_request_error(answer)
                answer.__traceback__ = None  # Its frames hold the request in a reference cycle.
        return answers

    def _run_together(self, requests: list[Any]) -> list[Any]:
        task = self._task
        if task.api == "tensors":
            return run_tensors(task, requests)
        if task.api == "embeddings":
            return run_embeddings(task, requests)

        first = requests[0]  # The next two kinds are never batched.
        if isinstance(first, ChoicesToGenerate):
            generate_choices(task, first)
            return [None]
        if isinstance(first, RecordingToTranscribe):
            return [transcribe_recording(task, first)]
        return run_predictions(task, requests)
