"""Wraps pyACL, so that a failed call raises, and so that the runtimes of a process can share it."""

import atexit
import operator
import os
import threading
from collections import Counter
from typing import Any

from ultra_infer_ascend.constants import ACL_ERROR_REPEAT_INITIALIZE, ACL_SUCCESS


class AclLibrary:
    """The `acl` module, or the stub of it.

    ACL is initialised once in a process, and each device is set once, however many runtimes use it. A function is
    named by its path below the module, as in "rt.malloc".
    """

    def __init__(self, acl: Any) -> None:
        self.acl = acl
        self.pid: int | None = None
        """The process in which ACL was initialised, or None before that."""
        self._lock = threading.Lock()
        self._runtimes_by_device: Counter[int] = Counter()
        self._must_finalize = False
        """This is true if it was this object that initialised ACL, and not other code in the process."""
        self._exiting = False

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a function that returns a status, or a value and a status. Return the value, or raise on a failure."""
        result = operator.attrgetter(name)(self.acl)(*arguments)
        if isinstance(result, tuple):
            value, status = result
        else:
            value = None
            status = result
        if status:
            raise RuntimeError(f"acl.{name} failed with the code {status}: {self._recent_error()}")
        return value

    def call_for_handle(self, name: str, *arguments: Any) -> Any:
        """Call a function that returns a handle. Raise if the handle is null, which is how such a function fails."""
        handle = operator.attrgetter(name)(self.acl)(*arguments)
        if not handle:
            raise RuntimeError(f"acl.{name} failed: {self._recent_error()}")
        return handle

    def acquire_device(self, device: int) -> None:
        """Count one more runtime on a device. The first one sets the device, and initialises ACL if need be."""
        with self._lock:
            if self.pid is None:
                self._initialize()
            if not self._runtimes_by_device[device]:
                self.call("rt.set_device", device)
            self._runtimes_by_device[device] += 1

    def release_device(self, device: int) -> None:
        """Count one runtime fewer on a device. The last one resets the device."""
        with self._lock:
            self._runtimes_by_device[device] -= 1
            if not self._runtimes_by_device[device]:
                self.call("rt.reset_device", device)
        if self._exiting:
            self.finalize_when_idle()

    def finalize_when_idle(self) -> None:
        """Finalise ACL now, or else when the last runtime closes. If other code initialised it, that code must."""
        self._exiting = True
        is_idle = not self._runtimes_by_device.total()
        if self._must_finalize and self.pid == os.getpid() and is_idle:
            self._must_finalize = False
            self.call("finalize")

    def _initialize(self) -> None:
        status = self.acl.init()
        if status not in (ACL_SUCCESS, ACL_ERROR_REPEAT_INITIALIZE):
            raise RuntimeError(f"acl.init failed with the code {status}: {self._recent_error()}")
        self.pid = os.getpid()
        self._must_finalize = status == ACL_SUCCESS
        # Some releases cannot be initialised a second time, so ACL is finalised only when the process exits.
        atexit.register(self.finalize_when_idle)

    def _recent_error(self) -> str:
        """Return ACL's latest error message, on one line."""
        message = str(self.acl.get_recent_err_msg() or "it gave no reason")
        return " ".join(message.split())
