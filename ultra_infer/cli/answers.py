"""Showing a language model's answer as it comes."""

import signal
import sys
from typing import TYPE_CHECKING, Any

import typer

from ultra_infer.cli.console import as_text, status

if TYPE_CHECKING:
    from ultra_infer.generation.results import Generation


def answer(model: Any, prompt: Any, show: bool = True) -> "Generation":
    """Ctrl-C ends the answer at its next token. A second one interrupts as usual."""
    stream, started = model.stream(prompt), False

    def write(piece: str) -> None:
        nonlocal started
        piece = piece if started else piece.lstrip()
        started = started or bool(piece)
        typer.echo(as_text(piece), nl=False)
        sys.stdout.flush()

    def interrupt(*details: object) -> None:
        signal.signal(signal.SIGINT, before)
        stream.stop()

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        result: Generation = stream.finish(write if show else None)
    finally:
        signal.signal(signal.SIGINT, before)
    if show:
        typer.echo()
    stats, ending = result.stats, "" if result.finish_reason == "stop" else f" ({result.finish_reason})"
    status(
        f"{model.backend_name} on {model.device}, {model.precision}: first token in {stats.first_token_seconds:.2f} s, "
        f"{stats.generated_tokens} tokens at {stats.decode_tokens_per_second:.1f} a second{ending}"
    )
    return result
