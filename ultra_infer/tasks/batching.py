"""Running several items as one batch: reading ahead, stacking their tensors, and failing only the bad one."""

import contextvars
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ultra_infer.ir.tensor import Array
from ultra_infer.tasks.task import ItemError

Tensors: TypeAlias = Mapping[str, Array]
Raw = TypeVar("Raw")
Ready = TypeVar("Ready")
Output = TypeVar("Output")


def read_ahead(read: Callable[[Raw], Ready], items: Iterable[Raw], ahead: int) -> Iterator[Ready | Exception]:
    """Yield each item as `read` gives it, or its error. Another thread reads the next ones while the caller works."""
    remaining = iter(items)
    pool = ThreadPoolExecutor(1, "ultra-infer-decode")
    waiting: deque[Future[Ready]] = deque()
    try:
        while True:
            for item in itertools.islice(remaining, ahead + 1 - len(waiting)):
                # The context holds the options of this call.
                waiting.append(pool.submit(contextvars.copy_context().run, read, item))
            if not waiting:
                return
            try:
                yield waiting.popleft().result()
            except ItemError as error:
                yield error
    finally:
        pool.shutdown(cancel_futures=True)


def run_in_groups(
    run: Callable[[list[Ready]], Sequence[Output]],
    items: Sequence[Ready | Exception],
    group_key: Callable[[Ready], Hashable],
) -> list[Output | Exception]:
    """Run the items that have the same key together, and return the outcomes in order. Errors keep their places."""
    outcomes: list[Any] = list(items)
    groups: dict[Hashable, dict[int, Ready]] = defaultdict(dict)
    for index, item in enumerate(items):
        if not isinstance(item, Exception):
            groups[group_key(item)][index] = item

    for group in groups.values():
        for index, outcome in zip(group, run_or_isolate(run, list(group.values())), strict=True):
            outcomes[index] = outcome
    return outcomes


def run_or_isolate(run: Callable[[list[Ready]], Sequence[Output]], items: list[Ready]) -> Sequence[Output | Exception]:
    """Run the items together. If that fails, run each alone, so that only the bad ones get an error."""
    try:
        return run(items)
    except ItemError as error:
        if len(items) == 1:
            return [error]
    return [run_or_isolate(run, [item])[0] for item in items]


def row_count(tensors: Tensors) -> int:
    """Return the length of the tensors' first axis, or 0 if they have none in common."""
    lengths = {len(array) if array.ndim else 0 for array in tensors.values()}
    return lengths.pop() if len(lengths) == 1 else 0


def row_layout(tensors: Tensors) -> Hashable:
    """Return a key that is equal for tensors which can be stacked along their first axis."""
    return frozenset((name, array.dtype, array.shape[1:]) for name, array in tensors.items())


def run_stacked(run: Callable[[Tensors], Tensors], feeds: Sequence[Tensors]) -> list[Tensors] | None:
    """Run feeds of one layout as one, and return each feed's rows of the outputs.

    Return None if the outputs do not have a row for each row of the inputs.
    """
    ends = list(itertools.accumulate(map(row_count, feeds)))
    outputs = run({name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
    if row_count(outputs) != ends[-1]:
        return None
    spans = itertools.pairwise([0, *ends])
    return [{name: array[start:end] for name, array in outputs.items()} for start, end in spans]
