"""Progress of slow steps. The library reports it; only a listener, such as the command line, draws it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeAlias

Advance: TypeAlias = Callable[[float], None]
Listener: TypeAlias = Callable[[str, float | None], AbstractContextManager[Advance]]

_listener: ContextVar[Listener | None] = ContextVar("progress_listener", default=None)


@contextmanager
def progress(label: str, total: float | None = None) -> Iterator[Advance]:
    """Yields a function that takes how much more of `total` is done."""
    listener = _listener.get()
    if listener is None:
        yield lambda amount: None
    else:
        with listener(label, total) as advance:
            yield advance


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
