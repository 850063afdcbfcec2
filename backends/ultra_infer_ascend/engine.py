"""Finding pyACL, and sharing it: it is initialised once in a process, and each device is set once."""

import atexit
import functools
import operator
import os
import threading
from collections import Counter
from typing import Any

import ultra_infer as ui
from ultra_infer_ascend.constants import ALREADY_INITIALISED
from ultra_infer_ascend.dtypes import DTYPES
from ultra_infer_ascend.settings import Settings

STUB_NOTICE = "this is the Ascend stub: it computes on the CPU, and shows nothing about an NPU's speed or accuracy"
_MISSING = (
    "it needs an Ascend NPU and Huawei's CANN toolkit, whose set_env.sh makes the acl module importable. "
    "PyPI's packages of that name are something else. To try the adapter without either, set runtime=stub."
)
_FORKED = "this process was forked from one that had used ACL. Start it with multiprocessing's 'spawn' method."
_PRECISIONS = ("fp32", "fp16", "int8")


class Library:
    """The `acl` module, or the stub."""

    def __init__(self, acl: Any) -> None:
        self.acl = acl
        self.process: int | None = None
        """The one in which it was initialised."""
        self._lock = threading.Lock()
        self._users: Counter[int] = Counter()
        self._ours = self._exiting = False

    def call(self, name: str, *arguments: Any) -> Any:
        """For the calls that return a status, after their value if they have one."""
        result = operator.attrgetter(name)(self.acl)(*arguments)
        value, status = result if isinstance(result, tuple) else (None, result)
        if status:
            raise RuntimeError(f"acl.{name} failed with the code {status}: {self._last_words()}")
        return value

    def make(self, name: str, *arguments: Any) -> Any:
        """For the calls that return a handle, which is null if they fail."""
        if not (handle := operator.attrgetter(name)(self.acl)(*arguments)):
            raise RuntimeError(f"acl.{name} failed: {self._last_words()}")
        return handle

    def acquire(self, device: int) -> None:
        with self._lock:
            if self.process is None:
                status = self.acl.init()
                if status not in (0, ALREADY_INITIALISED):
                    raise RuntimeError(f"acl.init failed with the code {status}: {self._last_words()}")
                self.process, self._ours = os.getpid(), status == 0
                atexit.register(self.finish)  # Some releases cannot be initialised a second time.
            if not self._users[device]:
                self.call("rt.set_device", device)
            self._users[device] += 1

    def release(self, device: int) -> None:
        with self._lock:
            self._users[device] -= 1
            if not self._users[device]:
                self.call("rt.reset_device", device)
        if self._exiting:
            self.finish()

    def finish(self) -> None:
        """Finalises, or has the last runtime do so. Whoever else initialised the library is left to do that."""
        self._exiting = True
        if self._ours and self.process == os.getpid() and not self._users.total():
            self._ours = False
            self.call("finalize")

    def _last_words(self) -> str:
        return " ".join(str(self.acl.get_recent_err_msg() or "it gave no reason").split())


def library(settings: Settings) -> Library:
    return _stub(settings.stub_run_mode) if settings.runtime == "stub" else _real()


@functools.cache
def _stub(run_mode: str) -> Library:
    from ultra_infer_ascend.stub import StubAcl

    return Library(StubAcl(on_host=run_mode == "host"))


@functools.cache
def _real() -> Library:
    import acl

    return Library(acl)


def probe(settings: Settings) -> ui.Probe:
    if settings.runtime == "stub":
        support = ui.DeviceSupport((*_PRECISIONS, "int4"), tuple(DTYPES), hardware="a stub")
        return ui.Probe("stub", {"npu": support}, notes=(STUB_NOTICE,))
    try:
        found = _real()
        if found.process not in (None, os.getpid()):
            return ui.Probe(missing={"npu": _FORKED})
        count, version = found.call("rt.get_device_count"), ".".join(map(str, found.acl.get_version()[:3]))
    except (ImportError, AttributeError):
        return ui.Probe(missing={"npu": _MISSING})
    except RuntimeError as error:
        return ui.Probe(missing={"npu": f"ACL finds no NPU. Check its driver with `npu-smi info`. ({error})"})
    if not count:
        return ui.Probe(version, missing={"npu": "ACL finds no NPU. Check its driver with `npu-smi info`."})
    return ui.Probe(
        version, {"npu": ui.DeviceSupport(_PRECISIONS, tuple(DTYPES), 10, count, found.acl.get_soc_name() or "")}
    )
