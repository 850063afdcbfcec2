"""The command `ultra-infer chat`, which holds a conversation with a language model in the terminal."""

import contextlib
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.cli import flags
from ultra_infer.cli.answers import generate_and_print
from ultra_infer.cli.console import complain, status
from ultra_infer.cli.overrides import describe_defaulting_to_fastest, overrides_from_flags

_HELP = "/image PATH adds a picture to the next message, /reset starts again, /exit or Ctrl-D leaves."
_SLASH_COMMAND = re.compile(r"/[A-Za-z?]+")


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
    verify: flags.Verify = None,
    fallback: flags.Fallback = None,
    trust_code: flags.TrustCode = False,
) -> None:
    """Talk with a language model. Ctrl-C cuts an answer short."""
    from ultra_infer.deploy.loading import load_description

    overrides = overrides_from_flags(
        source,
        backend=backend,
        device=device,
        precision=precision,
        threads=threads,
        backend_options=backend_option,
        options=option,
        no_rebuild=no_rebuild,
        verify=verify,
        fallback=fallback,
        trust_code=trust_code,
    )
    model: Any = load_description(describe_defaulting_to_fastest(source, overrides))
    with model:
        if model.api != "chat":
            raise ConfigError(f"chat needs a language model, and {source} is for the task {model.task}")
        model.load()
        status(_HELP)
        _converse(_Conversation(model, system))


class _Conversation:
    """The messages so far, and the pictures that wait for the user's next message."""

    def __init__(self, model: Any, system_message: str | None) -> None:
        self._model = model
        self._system_message = system_message
        self.reset()

    def reset(self) -> None:
        """Forget everything but the system message."""
        self._pictures: list[Path] = []
        self._messages: list[dict[str, Any]] = []
        if self._system_message:
            self._messages.append({"role": "system", "content": self._system_message})

    def attach_picture(self, picture: Path) -> None:
        """Add a picture to the next message, after checking that the model can take it."""
        self._model.check_image(picture)
        self._pictures.append(picture)

    def send(self, text: str) -> None:
        """Print the model's answer to a message. A message that the model refuses is not kept, nor are its pictures."""
        message = {"role": "user", "content": [*self._pictures, text]}
        self._pictures = []
        result = generate_and_print(self._model, [*self._messages, message])
        self._messages.append(message)
        self._messages.append({"role": "assistant", "content": result.text.lstrip()})


def _converse(conversation: _Conversation) -> None:
    """Act on each line that the user types, until they leave. A bad input is reported, and the conversation goes on."""
    while True:
        line = _read_line()
        if line in ("/exit", "/quit"):
            return
        try:
            _handle_line(conversation, line)
        except InputError as error:
            complain(error)


def _handle_line(conversation: _Conversation, line: str) -> None:
    if line == "/reset":
        conversation.reset()
    elif line.startswith("/image "):
        # A terminal may put quotes around the path of a file that is dropped on it.
        path = line.removeprefix("/image ").strip().strip("'\"")
        conversation.attach_picture(Path(path).expanduser())
    elif _SLASH_COMMAND.fullmatch(line):
        status(_HELP)
    elif line:
        conversation.send(line)


def _read_line() -> str:
    """Return the user's next line. The end of the input reads as /exit."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (It gives input() editing and history.)

    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    try:
        return input("> " if is_interactive else "").strip()
    except EOFError:
        return "/exit"
