"""When each graph of a set is loaded, and when it is released."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from pydantic import NonNegativeFloat, NonNegativeInt

from ultra_infer.base import machine
from ultra_infer.base.errors import InferenceError
from ultra_infer.base.settings import StrictModel
from ultra_infer.runtime.runtime import Runtime

logger = logging.getLogger(__name__)

RESIDENCIES = ("resident", "on_demand", "loop", "prefetch")


class Prefetch(StrictModel):
    """The next graph loads in the background only if its size times `factor`, plus the margin, is available."""

    factor: NonNegativeFloat = 4.0
    margin_bytes: NonNegativeInt = 2_000_000_000


class Residents:
    """A graph stays loaded while it has a user. `sizes` has the roles in their usual order."""

    def __init__(self, load: Callable[[str], Runtime], sizes: Mapping[str, int], policy: str, rule: Prefetch) -> None:
        self._load, self._sizes, self._rule = load, sizes, rule
        self._keep, self._prefetching = policy == "resident", policy == "prefetch"
        self._loaded: dict[str, Runtime] = {}
        self._users: Counter[str] = Counter()
        self._next = dict(zip(sizes, list(sizes)[1:], strict=False))
        self._last: str | None = None
        self._ahead: tuple[str, Future[Runtime]] | None = None
        self._loader = ThreadPoolExecutor(1, "ultra-infer-prefetch")
        self._lock, self._closed = threading.RLock(), False

    def peek(self, role: str) -> Runtime | None:
        return self._loaded.get(role)

    @contextmanager
    def holding(self, role: str) -> Iterator[None]:
        """Loads nothing, but keeps the graph once it is loaded."""
        with self._lock:
            self._users[role] += 1
        try:
            yield
        finally:
            with self._lock:
                self._users[role] -= 1
                again = self._prefetching and self._next.get(role) == role
                if not (self._users[role] or self._keep or again) and role in self._loaded:
                    self._loaded.pop(role).close()

    @contextmanager
    def using(self, role: str) -> Iterator[Runtime]:
        with self.holding(role):
            with self._lock:
                if self._closed:
                    raise InferenceError("these graphs are closed")
                if self._prefetching:
                    self._follow(role)
                if role not in self._loaded:
                    self._loaded[role] = self._load(role)
                runtime = self._loaded[role]
                if self._prefetching:
                    self._start(self._next.get(role))
            yield runtime

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._collect(None)
            self._loader.shutdown()
            while self._loaded:
                self._loaded.popitem()[1].close()

    def _follow(self, role: str) -> None:
        """What came after a graph last time is the guess for next time, which serves loops too."""
        last, self._last = self._last, role
        if last is not None:
            self._next[last] = role
            if last != role and not self._users[last] and last in self._loaded:
                self._loaded.pop(last).close()
        self._collect(role)

    def _collect(self, wanted: str | None) -> None:
        if self._ahead is None:
            return
        (role, loading), self._ahead = self._ahead, None
        if error := loading.exception():
            logger.warning("prefetching %r failed, so graphs now load on demand: %s", role, error)
            self._prefetching = False
        elif role == wanted:
            self._loaded[role] = loading.result()
        else:
            loading.result().close()

    def _start(self, role: str | None) -> None:
        if role is None or role in self._loaded:
            return
        needed, available = self._sizes[role] * self._rule.factor + self._rule.margin_bytes, machine.available_memory()
        if available < needed:
            logger.info("not prefetching %r: it needs %d bytes, and %d are available", role, needed, available)
        else:
            self._ahead = role, self._loader.submit(self._load, role)
