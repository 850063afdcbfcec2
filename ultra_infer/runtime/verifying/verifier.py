"""`Verifier`, which owns a runtime's backend, has its answers checked, and swaps in the repaired one."""

import contextlib
import copy
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from ultra_infer.base import machine
from ultra_infer.base.accuracy_warnings import warn_of_accuracy
from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.contract.buffer import Buffer, HostBuffer
from ultra_infer.contract.option import VERIFY_OFF, RuntimeOption
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array, TensorInfo
from ultra_infer.runtime.layout import NodeLayout
from ultra_infer.runtime.selection import REFUSALS
from ultra_infer.runtime.sharing.pieces import load_layout
from ultra_infer.runtime.single_backend import LoadedBackend
from ultra_infer.runtime.verifying.check_schedule import ROUTES, CheckSchedule, Route, shows_little
from ultra_infer.runtime.verifying.examiner import Finding, OutvotedError
from ultra_infer.runtime.verifying.hearing import Hearing, SpoiltInputError
from ultra_infer.runtime.verifying.panel import NoJudgeError, UnjudgeableError
from ultra_infer.runtime.verifying.verdict import StoredVerdict, VerdictCache, Verification, gravest

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_MEMORY_PER_WEIGHT = 2
"""The memory that a judge needs while it loads and runs, in multiples of the model's weights."""
_NO_MEMORY = "the CPU's memory cannot hold the model for a judge"


class Verifier:
    """Has the answers of one runtime checked when its schedule says so, and keeps the verdict.

    `loaded` is the backend in use. It changes with a repair, so it is read anew for each call. Without
    `stores_verdict`, as for made-up inputs, a cached verdict is used but a new one does not vouch for later loads.
    """

    def __init__(self, loaded: LoadedBackend, option: RuntimeOption, *, stores_verdict: bool = True) -> None:
        self.loaded = loaded
        self.verification: Verification | None = None
        self.refusal: OutvotedError | None = None
        self.schedule = CheckSchedule(is_on=False)
        self.lock = threading.RLock()
        """Held from a call that is to be checked until its verdict, so that no other answer gets out before."""
        self.watches_calls = False
        """Whether a call may need a check. If not, the runtime goes straight to the backend."""

        self._option = option
        self._stores_verdict = stores_verdict
        self._stored: StoredVerdict | None = None
        self._has_device_buffers = False
        self._hearing: Hearing | None = None
        self._retired: list[LoadedBackend] = []
        if option.verify == VERIFY_OFF:
            return
        if option.model_format != ".onnx":
            self.verification = Verification("skipped", f"the judges do not read {option.model_format} files")
            return

        self.schedule = CheckSchedule(0.0 if isinstance(option.verify, str) else option.verify)
        self._digest = option.graph().digest
        self._cache = VerdictCache(option, loaded.layout)
        self._adopt(self._cache.read())
        if self.verification is None or self.schedule.share:
            self._open_hearing()  # This keeps the graph, whose file may be gone by the first call.
        self.watches_calls = self.watches("calls")

    def watches(self, route: Route) -> bool:
        """Return whether any further answer on this route may be checked. After a refusal, every one is stopped."""
        return self.schedule.is_pending(route) or self.schedule.share > 0 or self.refusal is not None

    def checked_call(
        self,
        call: Callable[[LoadedBackend], Result],
        read: Callable[[Result], tuple[Mapping[str, Array], Mapping[str, Array]]],
    ) -> Result:
        """Make a call, and check it if it is due. `read` returns the inputs and outputs of a call, on the host."""
        is_drawn = self.schedule.draw()
        if not is_drawn and not self.schedule.is_pending("calls"):
            self.raise_if_refused()
            return call(self.loaded)

        with self.lock:
            self.raise_if_refused()
            result = call(self.loaded)
            inputs, answer = read(result)
            is_weak = shows_little(inputs, answer)
            if not self.schedule.is_due("calls", is_weak) and not is_drawn:
                self.watches_calls = self.watches("calls")
                return result
            if any(info.name not in answer for info in self.loaded.outputs):
                answer = {**self.loaded.run(inputs), **answer}  # A verdict vouches for all outputs.

            was_repaired = self.check("calls", lambda hearing: hearing.examine_call(inputs, answer), is_weak=is_weak)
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
            self.schedule.settle_for_good()
            self._record(Verification("skipped", str(reason)))
        except (NoJudgeError, MemoryError) as reason:
            self._skip(str(reason) if isinstance(reason, NoJudgeError) else _NO_MEMORY)
        except SpoiltInputError as difference:
            self.schedule.record_check(route, is_weak=True)
            warn_of_accuracy(str(difference), stacklevel=5)
        except OutvotedError as refusal:
            self._refuse(refusal)
            raise
        else:
            self.schedule.record_check(route, is_weak)
            self._record(finding.verification)
        finally:
            self.watches_calls = self.watches("calls")
            # A weak step is a prompt, and the step that follows at once needs the same judge.
            expects_more = self.schedule.share > 0 or (route == "steps" and self.schedule.is_pending(route))
            if not expects_more and self.verification is not None:
                self._close_hearing()
        return self.loaded.layout != layout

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
        layout = replace(stored.layout, fallback=self.loaded.layout.fallback)
        if layout != self.loaded.layout:
            try:
                self._replace_backend(self._option.graph(), layout)
            except REFUSALS as error:
                logger.info("the cached repair does not load: %s", error)
                return
            logger.warning("%s", stored.verification.detail)
        self._stored = stored
        self.verification = stored.verification
        self.schedule.resume(stored.progress)
        if stored.verification.status == "skipped":
            self.schedule.settle_for_good()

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
        all_wait = self.schedule.share == 1 or all(self.schedule.is_pending(route) for route in ROUTES)
        return all_wait and not self._has_device_buffers

    def _replace_backend(self, graph: Graph, layout: NodeLayout) -> None:
        """Load the repaired layout. The old backend is kept until the end if calls, states or buffers may use it."""
        self._close_hearing()
        old = self.loaded
        # `prepare` cannot have stored the programs of a repair that it did not see.
        repaired = load_layout(graph, layout, replace(self._option, rebuild=True))
        self.loaded = replace(repaired, memory_before=old.memory_before)
        if self._is_sole_user():
            old.handle.close()
        else:
            self._retired.append(old)

    def _record(self, verification: Verification) -> None:
        """Keep, store and report a check's outcome. A later agreement does not take back a repair or a doubt."""
        earlier = self.verification
        if earlier is None or earlier.status == "skipped":
            self.verification = verification
        elif earlier.status == verification.status == "repaired":
            self.verification = replace(earlier, detail=f"{earlier.detail}; {verification.detail}")
        else:
            self.verification = gravest([earlier, verification]) or verification

        verdict = StoredVerdict(self.verification, self.loaded.layout, self.schedule.progress())
        if self._stores_verdict and verdict != self._stored:
            self._cache.write(verdict)
            self._stored = verdict
        logger.log(logging.WARNING if verification.status == "repaired" else logging.INFO, "%s", verification.detail)
        if verification.status == "undecided":
            warn_of_accuracy(verification.detail, stacklevel=6)

    def _skip(self, reason: str) -> None:
        """Note that no check was possible this time. That is not cached, so the next load tries again."""
        logger.info("an answer of %s was not checked: %s", self.loaded.name, reason)
        self.verification = self.verification or Verification("skipped", reason)
        self.schedule.record_failed_check()

    def _refuse(self, refusal: OutvotedError) -> None:
        """Withdraw the verdict. Later calls are refused too, unless each of them is checked anyway."""
        self.verification = None
        self._stores_verdict = False
        self._cache.discard()
        if self.schedule.share < 1:
            self.refusal = refusal
            self._close_hearing()
