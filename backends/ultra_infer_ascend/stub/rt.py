"""The stub of `acl.rt`: devices, contexts, streams and memory."""

import ctypes

from ultra_infer_ascend.constants import (
    ACL_DEVICE,
    ACL_HOST,
    ACL_MEMCPY_DEVICE_TO_DEVICE,
    ACL_MEMCPY_DEVICE_TO_HOST,
    ACL_MEMCPY_HOST_TO_DEVICE,
    ACL_MEMCPY_HOST_TO_HOST,
)
from ultra_infer_ascend.stub.handles import AclStream
from ultra_infer_ascend.stub.machine import AclContext, AclMisuseError, refuse_leaks
from ultra_infer_ascend.stub.status import StubModule, returns_status, returns_value_and_status

_COPY_KINDS = {
    (False, False): ACL_MEMCPY_HOST_TO_HOST,
    (False, True): ACL_MEMCPY_HOST_TO_DEVICE,
    (True, False): ACL_MEMCPY_DEVICE_TO_HOST,
    (True, True): ACL_MEMCPY_DEVICE_TO_DEVICE,
}
"""The kind that a copy must state on a host, by whether its source and its target are on the device."""


class StubRt(StubModule):
    """Stands in for `acl.rt`, on a machine with one simulated device."""

    @returns_value_and_status
    def get_device_count(self) -> int:
        """Return the number of devices, which is always one."""
        return 1

    @returns_value_and_status
    def get_run_mode(self) -> int:
        """Return whether the process is taken to run on a host, or on the NPU's own CPU."""
        return ACL_HOST if self.machine.on_host else ACL_DEVICE

    @returns_status
    def set_device(self, device: int) -> None:
        """Start using the device."""
        if not self.machine.initialised or device != 0:
            raise AclMisuseError("acl.init has not been called, or there is no such device")
        self.machine.devices.add(device)

    @returns_status
    def reset_device(self, device: int) -> None:
        """Stop using the device. A context that is still live is a leak."""
        self._require_device(device)
        self.machine.devices.remove(device)
        refuse_leaks(resource for resource in self.machine.resources.values() if isinstance(resource, AclContext))

    @returns_value_and_status
    def create_context(self, device: int) -> int:
        """Create a context, which becomes the calling thread's."""
        self._require_device(device)
        context = self.machine.add(AclContext(device))
        self.machine.thread.context = context
        return context

    @returns_status
    def set_context(self, context: int) -> None:
        """Make a context the calling thread's."""
        self.machine.get(context, AclContext)
        self.machine.thread.context = context

    @returns_status
    def destroy_context(self, context: int) -> None:
        """Destroy a context. Anything that it still owns is a leak."""
        machine = self.machine
        machine.remove(context, AclContext)
        refuse_leaks(machine.resources[handle] for handle, owner in machine.owners.items() if owner == context)

    @returns_value_and_status
    def create_stream(self) -> int:
        """Create a stream in the current context."""
        return self.machine.add(AclStream(), owned_by_context=True)

    @returns_status
    def synchronize_stream(self, stream: int) -> None:
        """Check the handle. There is nothing to wait for, because the stub does all work at once."""
        self.machine.get(stream, AclStream)

    @returns_status
    def destroy_stream(self, stream: int) -> None:
        """Destroy a stream."""
        self.machine.remove(stream, AclStream)

    @returns_value_and_status
    def malloc(self, size: int, policy: int) -> int:
        """Allocate device memory in the current context. The policy is ignored."""
        return self.machine.malloc(size)

    @returns_status
    def free(self, address: int) -> None:
        """Free device memory."""
        self.machine.remove(address, bytearray)

    @returns_status
    def memcpy(self, target: int, target_size: int, source: int, count: int, kind: int) -> None:
        """Copy `count` bytes. `kind` must state the direction that the two addresses show."""
        machine = self.machine
        machine.require_context()
        from_device = machine.is_device_address(source)
        to_device = machine.is_device_address(target)
        # On the NPU's own CPU, all memory counts as device memory.
        right_kind = _COPY_KINDS[from_device, to_device] if machine.on_host else ACL_MEMCPY_DEVICE_TO_DEVICE
        if kind != right_kind:
            raise AclMisuseError(f"the wrong copy kind: {kind} for {right_kind}")
        if not 0 < count <= target_size:
            raise AclMisuseError(f"an overrun or an empty copy: {count} bytes into {target_size}")

        data = machine.view(source, count).tobytes() if from_device else ctypes.string_at(source, count)
        if to_device:
            machine.view(target, target_size)[:count] = data
        else:
            ctypes.memmove(target, data, count)

    def _require_device(self, device: int) -> None:
        if device not in self.machine.devices:
            raise AclMisuseError("this device is not set")
