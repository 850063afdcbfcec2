"""Running an iterator in a thread of its own, so that its work overlaps with the caller's."""

import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_END: Any = object()


def produced_in_background(values: Iterable[Value], ahead: int) -> Generator[Value]:
    """Yield all the values. Another thread makes up to `ahead` of them before they are asked for."""
    iterator = iter(values)
    pool = ThreadPoolExecutor(1, "ultra-infer-read")
    try:
        waiting: deque[Future[Value]] = deque(pool.submit(next, iterator, _END) for _ in range(ahead))
        while (value := waiting.popleft().result()) is not _END:
            waiting.append(pool.submit(next, iterator, _END))
            yield value
    finally:
        pool.shutdown(cancel_futures=True)


class NewestValue(Generic[Value]):
    """An iterator that gives the newest value of a source which does not wait, and drops those that nobody took.

    Its thread runs the source from the start, and closes it.
    """

    def __init__(self, values: Generator[Value]) -> None:
        self._changed = threading.Condition()
        self._newest: deque[Value] = deque(maxlen=1)
        self._has_ended = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._read, args=(values,), name="ultra-infer-live", daemon=True)
        self._thread.start()

    def __iter__(self) -> "NewestValue[Value]":
        return self

    def __next__(self) -> Value:
        with self._changed:
            self._changed.wait_for(lambda: self._newest or self._has_ended)
            if self._newest:
                return self._newest.pop()
            error, self._error = self._error, None
        raise error or StopIteration

    def close(self) -> None:
        """Stop reading, and wait until the source has given its next value and is closed."""
        with self._changed:
            self._has_ended = True
            self._newest.clear()
            self._changed.notify_all()
        self._thread.join()

    def _read(self, values: Generator[Value]) -> None:
        try:
            for value in values:
                with self._changed:
                    if self._has_ended:
                        break
                    self._newest.append(value)
                    self._changed.notify_all()
        except Exception as error:  # It is raised in the thread that takes the values.
            self._error = error
        finally:
            values.close()
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()
