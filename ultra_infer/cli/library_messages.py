"""Showing the library's log, warnings and progress on stderr while a command runs."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ultra_infer.base.progress import Advance, listening
from ultra_infer.cli.console import escape_controls, status

_SMALL_DOWNLOAD_BYTES = 2**20
"""A download up to this size gets no line in a log file, since a model has many small files."""
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_library_messages(verbose: bool) -> Iterator[None]:
    """Within the block, print the library's progress, warnings and log. `verbose` adds the log's INFO level."""
    logger = logging.getLogger("ultra_infer")
    handler = _StatusLineHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if verbose else logging.WARNING)
    try:
        with warnings.catch_warnings(), listening(_show_progress):
            warnings.showwarning = _show_warning
            yield
    finally:
        logger.removeHandler(handler)


class _StatusLineHandler(logging.Handler):
    """Prints each log record as a status line."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            status(f"warning: {record.getMessage()}")
        else:
            status(record.getMessage())


def _show_warning(message: Warning | str, *location: object, **details: object) -> None:
    """Print a warning without the file and the line that Python would add."""
    status(f"warning: {message}")


@contextmanager
def _show_progress(label: str, total: float | None) -> Iterator[Advance]:
    """Show the progress of one piece of work: as a bar on a terminal, and else as lines, which suit a log file."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _start_progress_lines(label, total)
        return

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        bar = progress.add_task(escape_controls(label), total=total)
        yield lambda amount: progress.advance(bar, amount)


def _start_progress_lines(label: str, total: float | None) -> Advance:
    """Announce a piece of work, and return a function that counts its progress and now and then prints the share."""
    is_small_download = label.startswith("Downloading") and (total or 0) <= _SMALL_DOWNLOAD_BYTES
    if not is_small_download:
        status(f"{label}...")

    done = 0.0
    last_line_time = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, last_line_time
        done += amount
        if total and time.monotonic() - last_line_time > _SECONDS_BETWEEN_LINES:
            last_line_time = time.monotonic()
            status(f"{label}: {done / total:.0%}")

    return advance
