"""The simulated device: its memory, its handles, and whose they are."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Found = TypeVar("Found")

_INVALID = 100000
_FIRST_ADDRESS = 0xA5 << 56
"""No host has memory here, so reading device memory directly cannot pass by luck."""
_GAP = 2**12
_JUNK = b"\xa5"


class MisuseError(Exception):
    pass


class Context:
    def __init__(self, device: int) -> None:
        self.device = device


class Machine:
    def __init__(self, on_host: bool) -> None:
        self.on_host, self.initialised = on_host, False
        self.devices: set[int] = set()
        self.handles: dict[int, Any] = {}
        self.owners: dict[int, int] = {}
        """The context of each stream, model and block of memory."""
        self.thread, self.lock = threading.local(), threading.RLock()
        self._numbers, self._next_address = itertools.count(1), _FIRST_ADDRESS

    def context(self) -> int:
        number: int = getattr(self.thread, "context", 0)
        if not isinstance(self.handles.get(number), Context):
            raise MisuseError("this thread has no context")
        return number

    def add(self, thing: object, owned: bool = False) -> int:
        number = next(self._numbers)
        if isinstance(thing, bytearray):
            number, self._next_address = self._next_address, self._next_address + len(thing) + _GAP
        if owned:
            self.owners[number] = self.context()
        self.handles[number] = thing
        return number

    def get(self, number: int, kind: type[Found]) -> Found:
        if not isinstance(thing := self.handles.get(number), kind):
            what = "block of memory" if kind is bytearray else kind.__name__
            raise MisuseError(f"{number:#x} is no live {what}: it was never made, or is freed already")
        if number in self.owners and self.owners[number] != self.context():
            raise MisuseError(f"{number:#x} belongs to another context than this thread's")
        return thing

    def remove(self, number: int, kind: type[Found]) -> Found:
        thing = self.get(number, kind)
        del self.handles[number]
        self.owners.pop(number, None)
        return thing

    def malloc(self, size: int) -> int:
        if size <= 0:
            raise MisuseError("the size of an allocation must be above zero")
        return self.add(bytearray(_JUNK * size), owned=True)

    def is_device(self, address: int) -> bool:
        return address >= _FIRST_ADDRESS

    def view(self, address: int, size: int) -> memoryview:
        block = self.get(address, bytearray)
        if size > len(block):
            raise MisuseError(f"an overrun: {size} bytes of a block that has {len(block)}")
        return memoryview(block)[:size]


class Calls:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine


def _reporting(succeeded: Callable[[Any], Any], failed: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Calls, *arguments: Any) -> Any:
            with self._machine.lock:
                try:
                    return succeeded(method(self, *arguments))
                except MisuseError as error:
                    self._machine.thread.error = f"the stub says: {error}"
                    return failed

        call.failure = failed  # type: ignore[attr-defined]
        return call

    return decorate


# As in pyACL, nothing raises: a call returns a status, a value and a status, or a handle that may be null.
status = _reporting(lambda _: 0, _INVALID)
value_and_status = _reporting(lambda value: (value, 0), (0, _INVALID))
handle = _reporting(lambda value: value, 0)
