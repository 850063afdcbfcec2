"""Progress reports from slow steps.

The library reports through `progress` and draws nothing. A front end, such as the command line, installs a listener
with `listening` and draws the bars.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeAlias

Advance: TypeAlias = Callable[[float], None]
"""A function that a step calls with the amount of work that it has done since its last call."""

Listener: TypeAlias = Callable[[str, float | None], AbstractContextManager[Advance]]
"""A function that takes a step's label and total. It returns a context that shows the step while it runs."""

_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


@contextmanager
def progress(label: str, total: float | None = None) -> Iterator[Advance]:
    """Report the block as a slow step, and yield the function that advances it towards `total`.

    `total` is None where the amount of work is not known. Without a listener, the reports go nowhere.
    """
    listener = _listener.get()
    if listener is None:
        yield lambda amount: None
    else:
        with listener(label, total) as advance:
            yield advance


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send the progress of every step that starts inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
