"""Makes the stub's methods report failure as pyACL's functions do, which is never by raising.

A pyACL function returns a status, or a value and a status, or a handle that is null on failure. There is a decorator
for each of the three. The method under it simply returns its value, or raises `AclMisuseError`.
"""

import functools
from collections.abc import Callable
from typing import Any

from ultra_infer_ascend.constants import ACL_ERROR_INVALID_PARAM, ACL_SUCCESS
from ultra_infer_ascend.stub.machine import AclMisuseError, StubMachine

Method = Callable[..., Any]

_NULL = 0


class StubModule:
    """The base of the classes that stand in for pyACL's modules. Those of one stub share a machine."""

    def __init__(self, machine: StubMachine) -> None:
        self.machine = machine


def returns_status(method: Method) -> Method:
    """Make a method return only a status."""
    return _report_misuse(method, on_success=lambda _: ACL_SUCCESS, on_failure=ACL_ERROR_INVALID_PARAM)


def returns_value_and_status(method: Method) -> Method:
    """Make a method return its value and a status."""
    return _report_misuse(
        method, on_success=lambda value: (value, ACL_SUCCESS), on_failure=(_NULL, ACL_ERROR_INVALID_PARAM)
    )


def returns_handle(method: Method) -> Method:
    """Make a method return its handle, or a null one if it fails."""
    return _report_misuse(method, on_success=lambda handle: handle, on_failure=_NULL)


def _report_misuse(method: Method, on_success: Callable[[Any], Any], on_failure: Any) -> Method:
    """Wrap a method so that it holds the machine's lock, and leaves a misuse as the thread's latest error."""

    @functools.wraps(method)
    def wrapper(self: StubModule, *arguments: Any) -> Any:
        with self.machine.lock:
            try:
                return on_success(method(self, *arguments))
            except AclMisuseError as error:
                self.machine.thread.error = f"the stub says: {error}"
                return on_failure

    # A test that injects a failure needs to know what each call returns for one.
    wrapper.failure = on_failure  # type: ignore[attr-defined]
    return wrapper
