"""`ultra-infer chat`."""

import contextlib
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.cli import flags
from ultra_infer.cli.console import complain, status

_HELP = "/image PATH adds a picture to the next message, /reset starts again, /exit or Ctrl-D leaves."


def chat(
    source: flags.Source,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    option: flags.Option = None,
    no_rebuild: flags.NoRebuild = False,
    trust_code: flags.TrustCode = False,
) -> None:
    """Talk with a language model. Ctrl-C cuts an answer short."""
    from ultra_infer.cli.answers import answer
    from ultra_infer.deploy.loading import load_description

    given = flags.overrides(
        source, backend, device, precision, threads, backend_option, option, no_rebuild, trust_code=trust_code
    )
    model: Any = load_description(flags.or_fastest(source, given))
    with model:
        if model.api != "chat":
            raise ConfigError(f"chat needs a language model, and {source} is for the task {model.task}")
        model.load()
        status(_HELP)
        opening = [{"role": "system", "content": system}] if system else []
        messages: list[dict[str, Any]] = list(opening)
        pictures: list[Path] = []
        while (line := _read()) not in ("/exit", "/quit"):
            if line == "/reset":
                messages, pictures = list(opening), []
            elif line.startswith("/image "):
                picture = Path(line.removeprefix("/image ").strip().strip("'\"")).expanduser()
                try:
                    model.check_image(picture)
                    pictures.append(picture)
                except InputError as error:
                    complain(error)
            elif re.fullmatch(r"/[A-Za-z?]+", line):
                status(_HELP)
            elif line:
                turn, pictures = {"role": "user", "content": [*pictures, line]}, []
                try:
                    messages += [turn, {"role": "assistant", "content": answer(model, [*messages, turn]).text.lstrip()}]
                except InputError as error:
                    complain(error)


def _read() -> str:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (It gives input() editing and history.)
    try:
        return input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "").strip()
    except EOFError:
        return "/exit"
