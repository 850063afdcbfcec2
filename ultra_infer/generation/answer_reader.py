"""The client's side of a generation: collecting a job's tokens into an answer, and measuring how they came."""

import time
from collections.abc import Callable, Sequence

import psutil

from ultra_infer.generation.answer import AnswerBuilder
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.generation_job import GeneratedToken, GenerationJob
from ultra_infer.generation.jobs import Job
from ultra_infer.generation.prompts import Prompt
from ultra_infer.generation.results import FinishReason, Stats
from ultra_infer.generation.scheduler import Scheduler
from ultra_infer.generation.shared_model import SharedLanguageModel
from ultra_infer.generation.stream import Deltas


def read_answer(
    model: SharedLanguageModel,
    job: GenerationJob,
    prompt: Prompt,
    config: GenerationConfig,
    keep_token: Callable[[Job, int], bool],
) -> Deltas:
    """Submit the job, and yield its answer piece by piece.

    The job may run ahead of this reader. Only a token for which `keep_token` returns True belongs to the answer.
    """
    earlier_tokens = len(job.tokens) - len(prompt.tokens)
    answer = AnswerBuilder(model.prompter.tokenizer, prompt, config)
    echo = answer.start()
    if echo:
        yield echo

    reason: FinishReason | None = None
    token_seconds: list[float] = []
    scheduler = model.decoder.scheduler()
    submitted_at = time.perf_counter()
    try:
        scheduler.submit(job)
        while reason is None:
            token = _next_token(scheduler, job)
            if token is None or not keep_token(job, token.picked.id):
                break
            token_seconds.append(token.seconds if token_seconds else time.perf_counter() - submitted_at)
            reason = token.finish_reason
            if token.picked.id in job.picker.eos_tokens:
                break
            piece = answer.add(token.picked)
            if answer.has_stopped:
                reason = "stop"
            if piece:
                yield piece
    finally:  # A stream may be closed early, or fail.
        job.cancel()

    held_back = answer.flush()
    if held_back:
        yield held_back
    cached_tokens = max((job.reused_tokens or 0) - earlier_tokens, 0)
    stats = _stats(model, job, len(prompt.source or prompt.tokens), cached_tokens, len(answer.tokens), token_seconds)
    return answer.result(reason or "cancelled", stats)


def _next_token(scheduler: Scheduler, job: GenerationJob) -> GeneratedToken | None:
    """Return the job's next token, or None if it was cancelled. An error is raised after the tokens before it."""
    if not job.unread:
        scheduler.wait_for(job)
    if job.unread:
        return job.unread.popleft()
    if job.error is not None:
        raise job.error
    return None


def _stats(
    model: SharedLanguageModel,
    job: GenerationJob,
    prompt_tokens: int,
    cached_tokens: int,
    generated_tokens: int,
    token_seconds: Sequence[float],
) -> Stats:
    """Return a generation's statistics. `token_seconds` has each token's time, the first with the prefill."""
    first_token_seconds = token_seconds[0] if token_seconds else 0.0
    decode_seconds = token_seconds[1:]
    return Stats(
        prompt_tokens=prompt_tokens,
        cached_tokens=cached_tokens,
        generated_tokens=generated_tokens,
        load_seconds=model.decoder.load_seconds,
        first_token_seconds=first_token_seconds,
        prefill_tokens_per_second=_rate(prompt_tokens - cached_tokens, first_token_seconds),
        decode_tokens_per_second=_rate(len(decode_seconds), sum(decode_seconds)),
        sampling_seconds=job.picker.sampling_seconds,
        rss_bytes=psutil.Process().memory_info().rss,
        gpu=model.decoder.measure_gpu_memory(),
    )


def _rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if seconds else 0.0
