"""The device that the stub simulates: its memory, its handles, and the context that owns each."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

Shape = tuple[int, ...]
Resource = TypeVar("Resource")

_FIRST_ADDRESS = 0xA5 << 56
"""No host has memory here, so code that reads device memory directly cannot pass by luck."""
_GAP_BETWEEN_BLOCKS = 2**12
_UNINITIALISED_BYTE = b"\xa5"
_NO_CONTEXT = 0


class AclMisuseError(Exception):
    """A call has broken one of ACL's rules. The stub reports this as a failed status."""


@dataclass
class AclContext:
    """A context on a device. It owns the streams, models and memory that are created while it is current."""

    device: int


class StubMachine:
    """The state that all calls of one stub share.

    Everything that a caller creates is a resource behind an integer handle. A block of device memory is a
    `bytearray`, whose handle is its address.
    """

    def __init__(self, on_host: bool) -> None:
        self.on_host = on_host
        """This is false where the process is taken to run on the NPU's own CPU."""
        self.initialised = False
        self.devices: set[int] = set()
        """The devices that are set."""
        self.resources: dict[int, Any] = {}
        """Every live resource, by its handle."""
        self.owners: dict[int, int] = {}
        """The handle of the context that owns each stream, model and block of memory."""
        self.thread = threading.local()
        """This holds each thread's current `context` and its latest `error`."""
        self.lock = threading.RLock()
        self._handle_numbers = itertools.count(1)
        self._next_address = _FIRST_ADDRESS

    def require_context(self) -> int:
        """Return the handle of the calling thread's context, which must be a live one."""
        handle: int = getattr(self.thread, "context", _NO_CONTEXT)
        if not isinstance(self.resources.get(handle), AclContext):
            raise AclMisuseError("this thread has no context")
        return handle

    def add(self, resource: object, owned_by_context: bool = False) -> int:
        """Register a resource, and return its new handle."""
        handle = next(self._handle_numbers)
        if isinstance(resource, bytearray):
            handle = self._next_address
            self._next_address += len(resource) + _GAP_BETWEEN_BLOCKS
        if owned_by_context:
            self.owners[handle] = self.require_context()
        self.resources[handle] = resource
        return handle

    def get(self, handle: int, kind: type[Resource]) -> Resource:
        """Return the resource behind a handle. It must be live, of this kind, and not owned by another context."""
        resource = self.resources.get(handle)
        if not isinstance(resource, kind):
            kind_name = "block of memory" if kind is bytearray else kind.__name__
            raise AclMisuseError(f"{handle:#x} is no live {kind_name}: it was never made, or is freed already")
        if handle in self.owners and self.owners[handle] != self.require_context():
            raise AclMisuseError(f"{handle:#x} belongs to another context than this thread's")
        return resource

    def remove(self, handle: int, kind: type[Resource]) -> Resource:
        """Unregister a resource, after the checks that `get` makes, and return it."""
        resource = self.get(handle, kind)
        del self.resources[handle]
        self.owners.pop(handle, None)
        return resource

    def malloc(self, size: int) -> int:
        """Allocate a block of device memory that is filled with junk, and return its address."""
        if size <= 0:
            raise AclMisuseError("the size of an allocation must be above zero")
        return self.add(bytearray(_UNINITIALISED_BYTE * size), owned_by_context=True)

    def is_device_address(self, address: int) -> bool:
        """Say whether an address is in the simulated device memory, and not on the host."""
        return address >= _FIRST_ADDRESS

    def view(self, address: int, size: int) -> memoryview:
        """Return the first `size` bytes of the block that starts at `address`, for reading or writing."""
        block = self.get(address, bytearray)
        if size > len(block):
            raise AclMisuseError(f"an overrun: {size} bytes of a block that has {len(block)}")
        return memoryview(block)[:size]


def refuse_leaks(leftovers: Iterable[object]) -> None:
    """Fail if there are any leftover resources, and say how many there are of each kind."""
    counts: Counter[str] = Counter()
    for resource in leftovers:
        kind_name = "memory" if isinstance(resource, bytearray) else type(resource).__name__
        counts[kind_name] += 1
    if counts:
        raise AclMisuseError(f"a leak: {dict(counts)}")
