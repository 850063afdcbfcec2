"""Writing to the terminal. Results go to stdout, and status lines and errors go to stderr."""

import re
import sys
from collections.abc import Iterable, Sequence

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ultra_infer.base.json_text import json_text

_UNSAFE_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
"""The control characters other than tab and newline, and the surrogates, which cannot be encoded."""
_TABLE_WIDTH_IN_A_FILE = 200


def escape_controls(value: object) -> str:
    """Return a value as text with control characters escaped, so that no label or file name can steer the terminal."""
    return _UNSAFE_CHARACTERS.sub(_escape_sequence, str(value))


def _escape_sequence(match: re.Match[str]) -> str:
    return ascii(match[0]).strip("'")


def say(value: object = "") -> None:
    """Print a line of a command's result on stdout."""
    typer.echo(escape_controls(value))


def say_json(value: object) -> None:
    """Print a value on stdout as one line of JSON."""
    typer.echo(json_text(value))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table on stdout. A cell that is too wide is wrapped, and never cut off."""
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        cells = [Text(escape_controls(cell)) for cell in row]  # Rich would read a plain string as markup.
        table.add_row(*cells)

    width = None if sys.stdout.isatty() else _TABLE_WIDTH_IN_A_FILE
    Console(width=width).print(table)


def status(value: object) -> None:
    """Print a line on stderr, where it stays out of a result that is piped on."""
    typer.echo(escape_controls(value), file=sys.stderr)


def complain(error: object) -> None:
    """Print an error on stderr, followed by the notes that were added to it."""
    notes = getattr(error, "__notes__", ())
    status("\n".join([f"error: {error}", *notes]))
