"""Printing a language model's answer as it is generated, for `run` and `chat`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

from ultra_infer.cli.console import escape_controls, status

if TYPE_CHECKING:
    from ultra_infer.generation.results import Generation
    from ultra_infer.generation.stream import Stream


def generate_and_print(model: Any, prompt: Any, show: bool = True) -> "Generation":
    """Generate and return the answer to a prompt, and print its speed. With `show`, its text is printed as it comes.

    `model` is a task whose `api` is 'chat'. Ctrl-C ends the answer at its next token.
    """
    stream = model.stream(prompt)
    has_printed = False

    def print_piece(piece: str) -> None:
        nonlocal has_printed
        if not has_printed:
            piece = piece.lstrip()  # Whitespace before the first word is dropped.
            has_printed = bool(piece)
        typer.echo(escape_controls(piece), nl=False)
        sys.stdout.flush()

    with _stop_on_ctrl_c(stream):
        result: Generation = stream.finish(print_piece if show else None)
    if show:
        typer.echo()
    status(_speed_line(model, result))
    return result


@contextmanager
def _stop_on_ctrl_c(stream: "Stream") -> Iterator[None]:
    """Within the block, the first Ctrl-C stops the stream. A second one interrupts the program as usual."""

    def stop_stream(*_: object) -> None:
        signal.signal(signal.SIGINT, previous_handler)
        stream.stop()

    previous_handler = signal.signal(signal.SIGINT, stop_stream)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _speed_line(model: Any, result: "Generation") -> str:
    """Return the status line of an answer. It says why the answer ended, unless that was its natural end."""
    from ultra_infer.runtime.verifying.verdict import with_verdict

    stats = result.stats
    line = (
        f"{model.backend_name} on {model.device}, {model.precision}: first token in {stats.first_token_seconds:.2f} s, "
        f"{stats.generated_tokens} tokens at {stats.decode_tokens_per_second:.1f} a second"
    )
    if result.finish_reason != "stop":
        line += f" ({result.finish_reason})"
    return with_verdict(line, model.verification)
