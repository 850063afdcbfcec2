"""Running a task on a stream of items that may have no end, in flat memory."""

import contextvars
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from typing import Any, TypeVar

from ultra_infer.base.background import produced_in_background
from ultra_infer.base.errors import InputError

Value = TypeVar("Value")

_ITEMS_READ_AHEAD = 2


def with_outcomes(
    items: Iterable[Value], predict_all: Callable[[Iterable[Value]], Generator[Any]]
) -> Generator[tuple[Value, Any]]:
    """Yield each item with its outcome, while another thread reads the next ones.

    If reading fails, as in a file that is cut short, the items before that place still get their outcomes first.
    """
    waiting: deque[Value] = deque()
    failures: list[InputError] = []

    def remembered(source: Iterable[Value]) -> Iterator[Value]:
        try:
            for item in source:
                waiting.append(item)
                yield item
        except InputError as error:
            failures.append(error)

    with (
        closing(produced_in_background(items, _ITEMS_READ_AHEAD)) as source,
        closing(predict_all(remembered(source))) as outcomes,
    ):
        for outcome in outcomes:
            yield waiting.popleft(), outcome
    if failures:
        raise failures[0]


def in_own_context(block: AbstractContextManager[None], values: Generator[Value]) -> Generator[Value]:
    """Yield the values, each made within `block`. The context variables that it sets stay hidden from the caller."""

    def within_block() -> Generator[Value]:
        with block:
            yield from values

    context = contextvars.copy_context()
    steps = within_block()
    try:
        while True:
            yield context.run(next, steps)
    except StopIteration:
        return
    finally:
        context.run(steps.close)
