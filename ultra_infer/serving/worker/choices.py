"""Generating a request's choices, and reporting their progress to the front end."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from ultra_infer.base.errors import ModelError
from ultra_infer.base.processes.child import running_call
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.results import Delta, Generation, Stats
from ultra_infer.generation.stream import Stream, deltas_of
from ultra_infer.serving.errors import RequestError

_OPENAI_DEFAULTS = GenerationConfig(temperature=1, top_p=1, top_k=0, min_p=0)
"""OpenAI's API samples from the model's whole distribution, while the library's own defaults cut off its tail."""


@dataclass(frozen=True)
class ChoiceSpec:
    """What to generate for one of a reply's `choices`."""

    prompt: Any
    config: GenerationConfig
    prompt_field: Literal["messages", "input", "prompt"]
    """The request's field that the prompt is from. A `prompt` is a text or token ids, and the others a conversation."""
    wants_tokens: bool = True
    """If not, the prompt is only read, counted, and echoed if the config says so."""


@dataclass(frozen=True)
class ChoicesToGenerate:
    """A request's choices. They are generated one after another, so that it takes no more of the model than others."""

    choices: Sequence[ChoiceSpec]
    is_streamed: bool
    reports_deltas: bool
    """If not, the events only mark the start and the result of each choice."""


@dataclass(frozen=True)
class ChoiceEvent:
    """A step in a choice's progress. Its first event is empty, the next ones have a delta, and its last the result."""

    index: int
    """The choice's place in the reply."""
    delta: Delta = field(default_factory=Delta)
    result: Generation | None = None
    reasoning_tokens: int = 0
    """How many of the result's tokens are reasoning."""

    @property
    def is_first(self) -> bool:
        """Whether the event marks the start of its choice."""
        return not self.delta and self.result is None


def generate_choices(task: Any, request: ChoicesToGenerate) -> None:
    """Generate the choices, and emit their events.

    Unless they are streamed, the events wait until the end. Until then, a crash lets the request run again.
    """
    call = running_call()
    held_back: list[ChoiceEvent] = []
    emit = call.emit if request.is_streamed else held_back.append
    for index, choice in enumerate(request.choices):
        if call.cancellation.event.is_set():
            break
        result = _generate(task, index, choice, emit, request.reports_deltas)
        emit(ChoiceEvent(index, result=result, reasoning_tokens=_count_reasoning_tokens(task, result)))
    for event in held_back:
        call.emit(event)


def _generate(
    task: Any, index: int, choice: ChoiceSpec, emit: Callable[[ChoiceEvent], None], reports_deltas: bool
) -> Generation:
    call = running_call()
    with ExitStack() as resources:
        stream = resources.enter_context(closing(_open_stream(task, choice, resources)))
        call.cancellation.on_cancel(stream.stop)
        resources.callback(call.cancellation.on_cancel, None)

        emit(ChoiceEvent(index))
        for delta in deltas_of(stream):
            call.heartbeat()
            if delta and reports_deltas and choice.wants_tokens:
                emit(ChoiceEvent(index, delta))

    assert stream.result is not None
    result = _as_plain_generation(stream.result)
    if choice.wants_tokens:
        return result

    echo = choice.prompt if choice.config.echo else ""
    if echo and reports_deltas:
        emit(ChoiceEvent(index, Delta(echo)))
    return Generation(echo, [], "length", replace(result.stats, generated_tokens=0))


def _open_stream(task: Any, choice: ChoiceSpec, resources: ExitStack) -> Stream:
    """Start a choice's generation. `resources` will close what it needs beside the stream."""
    config = _with_served_defaults(choice.config, task)
    try:
        if choice.prompt_field != "prompt":
            stream: Stream = task.stream(choice.prompt, config)
        elif hasattr(task, "stream_continuation"):
            stream = task.stream_continuation([choice.prompt], config)
        else:  # A user's own task need only have sessions.
            session = resources.enter_context(task.session())
            stream = session.stream([choice.prompt], config)
    except ModelError as error:  # The model ran at its warm-up, so its template has failed on these messages.
        raise RequestError(400, str(error), param=choice.prompt_field) from None
    return stream


def _with_served_defaults(config: GenerationConfig, task: Any) -> GenerationConfig:
    """Return a request's config, filled in from the deployment and the checkpoint, and then from OpenAI's defaults.

    A user's own task need not have a `stated_config`. It then fills in the unset fields itself.
    """
    stated_config = getattr(task, "stated_config", None)
    if stated_config is None:
        return config
    return config.over(stated_config).over(_OPENAI_DEFAULTS)


def _as_plain_generation(result: Any) -> Generation:
    """Return a result in our own classes. A user's task may use others, which the front end could not unpickle."""
    plain = Generation(result.text, [], result.finish_reason, _as_plain_stats(result.stats))
    names = ("tokens", "tool_calls", "reasoning", "logprobs")
    return replace(plain, **{name: getattr(result, name) for name in names if hasattr(result, name)})


def _as_plain_stats(stats: Any) -> Stats:
    values: dict[str, Any] = {member.name: getattr(stats, member.name, 0) for member in fields(Stats)}
    return Stats(**values)


def _count_reasoning_tokens(task: Any, result: Generation) -> int:
    """Return how many tokens the reasoning's text has, or 0 for a user's own task that cannot tokenize."""
    if not result.reasoning or not hasattr(task, "tokenize"):
        return 0
    return min(len(task.tokenize(result.reasoning)), result.stats.generated_tokens)
