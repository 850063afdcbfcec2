"""How an `AccuracyWarning` is given, and how the framework's own code receives one in the user's place.

`warnings.catch_warnings` cannot serve for that. It swaps the filters of the whole process, so it would also catch the
warnings of the host program's other threads, or undo their changes.
"""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from ultra_infer.base.errors import AccuracyWarning

_collected: ContextVar[list[str] | None] = ContextVar("collected_accuracy_warnings", default=None)


def warn_of_accuracy(message: str, stacklevel: int = 1) -> None:
    """Give an `AccuracyWarning`, unless this thread is collecting them. `stacklevel` is as for `warnings.warn`."""
    collected = _collected.get()
    if collected is None:
        warnings.warn(message, AccuracyWarning, stacklevel=stacklevel + 1)
    else:
        collected.append(message)


@contextlib.contextmanager
def collecting_accuracy_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the messages of this thread's accuracy warnings, which are then not shown."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)
