"""`Verifier`, which owns a runtime's backend, has its answers checked, and swaps in the repaired one."""

import contextlib
import copy
import logging
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from ultra_infer.base import machine
from ultra_infer.base.accuracy_warnings import warn_of_accuracy
from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.contract.buffer import Buffer, HostBuffer
from ultra_infer.contract.option import VERIFY_OFF, RuntimeOption
from ultra_infer.graph.precision import stored_precision
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array, TensorInfo, dtype_kind
from ultra_infer.runtime.layout import NodeLayout
from ultra_infer.runtime.selection import REFUSALS
from ultra_infer.runtime.sharing.pieces import load_layout
from ultra_infer.runtime.single_backend import LoadedBackend
from ultra_infer.runtime.verifying.examiner import Examiner, Finding, OutvotedError
from ultra_infer.runtime.verifying.opinion import Opinion, opinion_of
from ultra_infer.runtime.verifying.panel import NoJudgeError, Panel, UnjudgeableError
from ultra_infer.runtime.verifying.tolerance import differing, lowest_precision
from ultra_infer.runtime.verifying.verdict import StoredVerdict, VerdictCache, Verification, gravest

logger = logging.getLogger(__name__)

Route: TypeAlias = Literal["calls", "steps"]
"""The two ways to an answer. An engine may run a state's steps by other code than plain calls, so each is checked."""

Result = TypeVar("Result")

_MAX_WEAK_CHECKS = 3
"""An input of zeros or an empty answer shows little, so the next call is checked too, up to this many in all."""
_MEMORY_PER_WEIGHT = 2
"""The memory that a judge needs while it loads and runs, in multiples of the model's weights."""
_NO_MEMORY = "the CPU's memory cannot hold the model for a judge"


class Hearing:
    """What one check has at hand: the model, its judges, and the suspect as it was when it answered."""

    def __init__(self, graph: Graph, suspect: LoadedBackend, option: RuntimeOption) -> None:
        self.graph = graph
        self.suspect = suspect
        self.precision = lowest_precision(suspect.precision, stored_precision(graph))
        # The models of a check are used once, so they are neither cached nor expected in a prepared cache.
        self.option = replace(option, program_cache=False, rebuild=True)
        self.panel = Panel(graph, suspect.layout, {piece.backend for piece in suspect.placement}, self.option)

    def examiner(self, inputs: Mapping[str, Array], judge: Opinion) -> Examiner:
        """Return an examiner for answers to these inputs, on which the first judge has given its opinion."""
        return Examiner(self.graph, inputs, judge, self.panel, self.option, self.precision)


class Verifier:
    """Decides which answers of one runtime are checked, and keeps the verdict.

    `loaded` is the backend in use. It changes with a repair, so it is read anew for each call. Without
    `stores_verdict`, as for made-up inputs, a cached verdict is used but a new one does not vouch for later loads.
    """

    def __init__(self, loaded: LoadedBackend, option: RuntimeOption, *, stores_verdict: bool = True) -> None:
        self.loaded = loaded
        self.verification: Verification | None = None
        self.refusal: OutvotedError | None = None
        self.lock = threading.RLock()
        """Held from a call that is to be checked until its verdict, so that no other answer gets out before."""
        self.share = 0.0 if isinstance(option.verify, str) else option.verify
        self._has_device_buffers = False
        self.watches_calls = False
        """Whether a call may need a check. If not, the runtime goes straight to the backend."""

        self._option = option
        self._stores_verdict = stores_verdict
        self._random = random.Random()
        self._checks_left: dict[str, int] = {"calls": 0, "steps": 0}
        self._hearing: Hearing | None = None
        self._retired: list[LoadedBackend] = []
        if option.verify == VERIFY_OFF:
            return
        if option.model_format != ".onnx":
            self.share = 0.0
            self.verification = Verification("skipped", f"the judges do not read {option.model_format} files")
            return

        self._checks_left = {"calls": _MAX_WEAK_CHECKS, "steps": _MAX_WEAK_CHECKS}
        self._digest = option.graph().digest
        self._cache = VerdictCache(option, loaded.layout)
        self._adopt(self._cache.read())
        if self.verification is None or self.share:
            self._open_hearing()  # This keeps the graph, whose file may be gone by the first call.
        self.watches_calls = self.watches("calls")

    def watches(self, route: Route) -> bool:
        """Return whether any further answer on this route may be checked."""
        return self.is_pending(route) or self.share > 0

    def is_pending(self, route: Route) -> bool:
        """Return whether the next answer on this route must wait for a check. After a refusal, every one is stopped."""
        return self._checks_left[route] > 0 or self.refusal is not None

    def draw(self) -> bool:
        """Return whether to check an answer that is not among the first."""
        return self._random.random() < self.share

    def checked_call(
        self,
        call: Callable[[LoadedBackend], Result],
        read: Callable[[Result], tuple[Mapping[str, Array], Mapping[str, Array]]],
    ) -> Result:
        """Make a call, and check it if it is due. `read` returns the inputs and outputs of a call, on the host."""
        is_drawn = self.draw()
        if not is_drawn and not self.is_pending("calls"):
            return call(self.loaded)

        with self.lock:
            self.raise_if_refused()
            result = call(self.loaded)
            if not is_drawn and not self.is_pending("calls"):
                return result  # Another thread got the verdict while this one waited.
            inputs, answer = read(result)

            def examine(hearing: Hearing) -> Finding:
                judge = hearing.panel.first_opinion(inputs)
                if _has_nan(inputs) and differing(answer, judge.outputs, hearing.precision):
                    # Engines drop NaN at many nodes. Repairing them all would let one bad input slow every later call.
                    message = f"{hearing.suspect.name} and {judge.name} give different answers to an input with NaN"
                    warn_of_accuracy(message, stacklevel=6)
                    raise NoJudgeError(message)
                return hearing.examiner(inputs, judge).examine(opinion_of(hearing.suspect, answer))

            was_repaired = self.check("calls", examine, is_weak=_shows_little(inputs, answer))
            return call(self.loaded) if was_repaired else result

    def check(self, route: Route, examine: Callable[[Hearing], Finding], *, is_weak: bool) -> bool:
        """Hold a hearing and act on its finding. Return whether the backend was repaired. The caller has the lock."""
        layout = self.loaded.layout
        try:
            hearing = self._open_hearing()
            with self._room_for_a_judge(hearing):
                finding = examine(hearing)
                if finding.layout != layout:
                    self._replace_backend(hearing.graph, finding.layout)
        except UnjudgeableError as reason:
            self.share = 0.0
            finding = Finding(Verification("skipped", str(reason)), layout)
            is_weak = False
        except (NoJudgeError, MemoryError) as reason:
            self._skip(route, str(reason) if isinstance(reason, NoJudgeError) else _NO_MEMORY)
            return False
        except OutvotedError as refusal:
            self._refuse(refusal)
            raise

        checks_left = max(self._checks_left[route] - 1, 0) if is_weak else 0
        # A weak step is a prompt, and the step that follows at once needs the same judge.
        expects_more = self.share > 0 or (route == "steps" and checks_left > 0)
        if not expects_more:
            self._close_hearing()
        self._settle(route, checks_left, finding.verification)
        return finding.layout != layout

    def raise_if_refused(self) -> None:
        """Raise again if the backend has been outvoted beyond repair."""
        if self.refusal is not None:
            raise UnsupportedError(str(self.refusal))

    def allocate(self, info: TensorInfo) -> Buffer:
        """Return memory on the backend's device. A backend that has given out device memory outlives its repair."""
        with self.lock, self.loaded.handle as backend:
            buffer = backend.allocate(info)
            if not isinstance(buffer, HostBuffer):
                self.loaded.handle.track(buffer)
                self._has_device_buffers = True
        return buffer

    def close(self) -> None:
        """Wait for a check that is under way, then close the backend, those that it replaced, and any judge."""
        with self.lock, contextlib.ExitStack() as closing:
            for loaded in (*self._retired, self.loaded):
                closing.callback(loaded.handle.close)
            self._close_hearing()

    def _adopt(self, stored: StoredVerdict | None) -> None:
        """Take over a cached verdict, with its repairs. If those no longer load, the model is checked afresh."""
        if stored is None:
            return
        if replace(stored.layout, fallback=self.loaded.layout.fallback) != self.loaded.layout:
            try:
                self._replace_backend(self._option.graph(), stored.layout)
            except REFUSALS as error:
                logger.info("the cached repair does not load: %s", error)
                return
            logger.warning("%s", stored.verification.detail)
        self.verification = stored.verification
        self._checks_left = dict(stored.checks_left)

    def _open_hearing(self) -> Hearing:
        if self._hearing is None:
            try:
                graph = copy.copy(self._option).graph()  # The option itself must not keep a graph that is parsed now.
            except ModelError as error:
                raise NoJudgeError("the model's file can no longer be read") from error
            if graph.digest != self._digest:
                raise NoJudgeError("the model's file has changed since it was loaded")
            self._hearing = Hearing(graph, self.loaded, self._option)
        return self._hearing

    def _close_hearing(self) -> None:
        hearing, self._hearing = self._hearing, None
        if hearing is not None:
            hearing.panel.release()

    @contextlib.contextmanager
    def _room_for_a_judge(self, hearing: Hearing) -> Iterator[None]:
        """If a second copy of the model does not fit in memory, unload the backend for the length of the block."""
        needed = _MEMORY_PER_WEIGHT * hearing.graph.size
        if hearing.panel.has_loaded_judge or machine.available_memory() >= needed:
            yield
            return
        if self.loaded.device != "cpu" or not self._is_sole_user():
            raise NoJudgeError(_NO_MEMORY)

        self.loaded.handle.close()
        try:
            # What was closed has shown that the model fits once, so only a clear shortage stops the judge.
            if machine.available_memory() < hearing.graph.size:
                raise NoJudgeError(_NO_MEMORY)
            yield
        finally:
            hearing.panel.release()
            if not self.loaded.handle.is_open:
                self.loaded = load_layout(hearing.graph, self.loaded.layout, self._option)

    def _is_sole_user(self) -> bool:
        """Return whether the backend may be closed: all calls and steps wait for the lock, and no buffer needs it."""
        all_wait = self.share == 1 or all(self._checks_left.values())
        return all_wait and not self._has_device_buffers

    def _replace_backend(self, graph: Graph, layout: NodeLayout) -> None:
        """Load the repaired layout. The old backend is kept until the end if calls, states or buffers may use it."""
        self._close_hearing()
        old = self.loaded
        # `prepare` cannot have stored the programs of a repair that it did not see.
        self.loaded = load_layout(graph, layout, replace(self._option, rebuild=True))
        if self._is_sole_user():
            old.handle.close()
        else:
            self._retired.append(old)

    def _settle(self, route: Route, checks_left: int, verification: Verification) -> None:
        """Record a check's outcome. A later agreement does not take back an earlier repair or doubt."""
        earlier = self.verification
        if earlier is None or earlier.status == "skipped":
            self.verification = verification
        elif earlier.status == verification.status == "repaired":
            self.verification = replace(earlier, detail=f"{earlier.detail}; {verification.detail}")
        else:
            self.verification = gravest([earlier, verification])
        has_changed = self.verification != earlier or self._checks_left[route] != checks_left
        self._set_checks_left(route, checks_left)

        if has_changed and self._stores_verdict and self.verification is not None:
            self._cache.write(StoredVerdict(self.verification, self.loaded.layout, self._checks_left))
        logger.log(logging.WARNING if verification.status == "repaired" else logging.INFO, "%s", verification.detail)
        if verification.status == "undecided":
            warn_of_accuracy(verification.detail, stacklevel=5)

    def _skip(self, route: Route, reason: str) -> None:
        """Record that no check was possible this time. A few more calls are tried, and the next load tries again."""
        logger.info("an answer of %s was not checked: %s", self.loaded.name, reason)
        self.verification = self.verification or Verification("skipped", reason)
        self._set_checks_left(route, max(self._checks_left[route] - 1, 0))
        if not self.share:
            self._close_hearing()

    def _refuse(self, refusal: OutvotedError) -> None:
        self.refusal = refusal
        self.watches_calls = True
        self.verification = None
        self._cache.discard()
        self._close_hearing()

    def _set_checks_left(self, route: Route, count: int) -> None:
        self._checks_left[route] = count
        self.watches_calls = self.watches("calls")


def _has_nan(inputs: Mapping[str, Array]) -> bool:
    return any(np.isnan(array).any() for array in inputs.values() if dtype_kind(array.dtype) == "float")


def _shows_little(inputs: Mapping[str, Array], answer: Mapping[str, Array]) -> bool:
    """Return whether a call is a warm-up on zeros, or has an empty answer, such as a detector's that found nothing."""
    numbers = [array for array in inputs.values() if dtype_kind(array.dtype) in ("float", "integer")]
    is_warm_up = bool(numbers) and not any(np.any(array) for array in numbers)
    return is_warm_up or not all(np.size(array) for array in answer.values())
