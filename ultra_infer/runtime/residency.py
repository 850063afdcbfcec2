"""The residency policies, which decide when each graph of a `GraphSet` is loaded and when it is released."""

import itertools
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
"""The policies. A graph is loaded:

- resident: until the set is closed.
- on_demand: for each run.
- loop: for each run, or for a whole `GraphSet.loop` block.
- prefetch: for each run, in the background while the graph before it runs.
"""


class Prefetch(StrictModel):
    """The next graph loads in the background only if its size times `factor`, plus the margin, is available."""

    factor: NonNegativeFloat = 4.0
    margin_bytes: NonNegativeInt = 2_000_000_000


class RuntimePool:
    """Loads a runtime for a role when it is needed, and closes it after its last user unless the policy keeps it.

    `load` makes the runtime for a role. `sizes` has the bytes of each graph, with the roles in their usual order.
    """

    def __init__(
        self, load: Callable[[str], Runtime], sizes: Mapping[str, int], residency: str, prefetch: Prefetch
    ) -> None:
        self._load = load
        self._keeps_all = residency == "resident"
        self._prefetcher = _Prefetcher(load, sizes, prefetch, enabled=residency == "prefetch")
        self._runtimes: dict[str, Runtime] = {}
        self._user_counts: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._closed = False

    @contextmanager
    def hold(self, role: str) -> Iterator[None]:
        """Keep a graph to the end of the block, once something loads it. This loads nothing itself."""
        with self._lock:
            self._user_counts[role] += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_counts[role] -= 1
                if not (self._keeps_all or self._prefetcher.expects_again(role)):
                    self._release_if_unused(role)

    @contextmanager
    def use(self, role: str) -> Iterator[Runtime]:
        """Yield the role's runtime, which is loaded if need be and stays loaded to the end of the block."""
        with self.hold(role):
            with self._lock:
                runtime = self._runtime_for(role)
            yield runtime

    def close(self) -> None:
        """Close every runtime, and refuse any further use."""
        with self._lock:
            self._closed = True
            self._prefetcher.close()
            while self._runtimes:
                _, runtime = self._runtimes.popitem()
                runtime.close()

    def _runtime_for(self, role: str) -> Runtime:
        """Return the role's runtime, and start to prefetch the next one. The caller must hold the lock."""
        if self._closed:
            raise InferenceError("these graphs are closed")
        if self._prefetcher.enabled:
            self._take_over_from_prefetcher(role)
        if role not in self._runtimes:
            self._runtimes[role] = self._load(role)

        if self._prefetcher.enabled:
            next_role = self._prefetcher.guess_next(role)
            if next_role is not None and next_role not in self._runtimes:
                self._prefetcher.start(next_role)
        return self._runtimes[role]

    def _take_over_from_prefetcher(self, role: str) -> None:
        """Tell the prefetcher which graph runs now, and keep what it has loaded if it guessed right."""
        previous_role = self._prefetcher.record_use(role)
        if previous_role is not None and previous_role != role:
            self._release_if_unused(previous_role)  # It may have been kept in the belief that it would run again.
        prefetched = self._prefetcher.collect(role)
        if prefetched is not None:
            self._runtimes[role] = prefetched

    def _release_if_unused(self, role: str) -> None:
        if self._user_counts[role] == 0 and role in self._runtimes:
            self._runtimes.pop(role).close()


class _Prefetcher:
    """Guesses which graph runs next, and loads it on a background thread. The pool's lock guards every call.

    The first guess is the order of the roles. After that it is whatever followed a graph last time, which serves
    loops too.
    """

    def __init__(
        self, load: Callable[[str], Runtime], sizes: Mapping[str, int], settings: Prefetch, enabled: bool
    ) -> None:
        self.enabled = enabled
        self._load = load
        self._sizes = sizes
        self._settings = settings
        self._successors = dict(itertools.pairwise(sizes))
        self._last_role: str | None = None
        self._pending: tuple[str, Future[Runtime]] | None = None
        self._executor = ThreadPoolExecutor(1, "ultra-infer-prefetch")

    def record_use(self, role: str) -> str | None:
        """Note that a graph is about to run, and return the role that ran before it."""
        previous_role = self._last_role
        if previous_role is not None:
            self._successors[previous_role] = role
        self._last_role = role
        return previous_role

    def guess_next(self, role: str) -> str | None:
        """Return the role that is likely to run after this one."""
        return self._successors.get(role)

    def expects_again(self, role: str) -> bool:
        """Return whether a graph is likely to run again at once, so that releasing it would be a waste."""
        return self.enabled and self.guess_next(role) == role

    def start(self, role: str) -> None:
        """Start to load a graph in the background, unless memory is short."""
        needed = self._sizes[role] * self._settings.factor + self._settings.margin_bytes
        available = machine.available_memory()
        if available < needed:
            logger.info("not prefetching %r: it needs %d bytes, and %d are available", role, needed, available)
            return
        self._pending = (role, self._executor.submit(self._load, role))

    def collect(self, wanted_role: str | None) -> Runtime | None:
        """Wait for the background load, if there is one. Return its runtime if that is the wanted one, else close it.

        A load that failed switches prefetching off.
        """
        if self._pending is None:
            return None
        role, future = self._pending
        self._pending = None

        error = future.exception()
        if error is not None:
            logger.warning("prefetching %r failed, so graphs now load on demand: %s", role, error)
            self.enabled = False
            return None
        runtime = future.result()
        if role != wanted_role:
            runtime.close()
            return None
        return runtime

    def close(self) -> None:
        """Discard what is being loaded, and end the thread."""
        self.collect(wanted_role=None)
        self._executor.shutdown()
