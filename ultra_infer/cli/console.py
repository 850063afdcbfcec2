"""What the terminal shows. Results go to stdout; progress, the status line and errors go to stderr."""

import logging
import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from ultra_infer.base.json_text import json_text
from ultra_infer.base.progress import Advance, listening

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_WORTH_A_LINE = 2**20
_SECONDS_A_LINE = 10


def as_text(value: object) -> str:
    """A label or a file name must not be able to steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(value))


def say(value: object = "") -> None:
    typer.echo(as_text(value))


def status(value: object) -> None:
    typer.echo(as_text(value), file=sys.stderr)


def complain(error: object) -> None:
    status("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))


def say_json(value: object) -> None:
    typer.echo(json_text(value))


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(as_text(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def _now_and_then(label: str, total: float | None) -> Advance:
    """A log file gets a line where a terminal has a bar."""
    done, shown = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, shown
        done += amount
        if total and time.monotonic() - shown > _SECONDS_A_LINE:
            shown = time.monotonic()
            status(f"{label}: {done / total:.0%}")

    return advance


@contextmanager
def _bar(label: str, total: float | None) -> Iterator[Advance]:
    console = Console(stderr=True)
    if not console.is_terminal:
        if not label.startswith("Downloading") or (total or 0) > _WORTH_A_LINE:
            status(f"{label}...")
        yield _now_and_then(label, total)
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, refresh_per_second=4) as bars:
        task = bars.add_task(as_text(label), total=total)
        yield lambda amount: bars.advance(task, amount)


class _ToStatus(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        status(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def reporting(verbose: bool) -> Iterator[None]:
    """Shows the library's progress, warnings and log while a command runs."""
    logger, handler = logging.getLogger("ultra_infer"), _ToStatus()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if verbose else logging.WARNING)
    try:
        with warnings.catch_warnings(), listening(_bar):
            warnings.showwarning = lambda message, *where, **more: status(f"warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)
