"""acl and acl.rt."""

import ctypes
from collections import Counter
from collections.abc import Iterable

from ultra_infer_ascend.constants import (
    ALREADY_INITIALISED,
    DEVICE_TO_DEVICE,
    DEVICE_TO_HOST,
    HOST_TO_DEVICE,
    HOST_TO_HOST,
    ON_DEVICE,
    ON_HOST,
)
from ultra_infer_ascend.stub import compiled
from ultra_infer_ascend.stub.machine import Calls, Context, Machine, MisuseError, handle, status, value_and_status
from ultra_infer_ascend.stub.models import DataBuffer, Models, Stream, TensorDescription

_KINDS = {(False, False): HOST_TO_HOST, (False, True): HOST_TO_DEVICE, (True, False): DEVICE_TO_HOST}
"""By whether the source and the target are on the device."""


class Runtime(Calls):
    @value_and_status
    def get_device_count(self) -> int:
        return 1

    @value_and_status
    def get_run_mode(self) -> int:
        return ON_HOST if self._machine.on_host else ON_DEVICE

    @status
    def set_device(self, device: int) -> None:
        if not self._machine.initialised or device:
            raise MisuseError("acl.init has not been called, or there is no such device")
        self._machine.devices.add(device)

    @status
    def reset_device(self, device: int) -> None:
        if device not in self._machine.devices:
            raise MisuseError("this device is not set")
        self._machine.devices.remove(device)
        _refuse_leaks(thing for thing in self._machine.handles.values() if isinstance(thing, Context))

    @value_and_status
    def create_context(self, device: int) -> int:
        if device not in self._machine.devices:
            raise MisuseError("this device is not set")
        self._machine.thread.context = context = self._machine.add(Context(device))
        return context

    @status
    def set_context(self, context: int) -> None:
        self._machine.get(context, Context)
        self._machine.thread.context = context

    @status
    def destroy_context(self, context: int) -> None:
        machine = self._machine
        machine.remove(context, Context)
        _refuse_leaks(machine.handles[number] for number, owner in machine.owners.items() if owner == context)

    @value_and_status
    def create_stream(self) -> int:
        return self._machine.add(Stream(), owned=True)

    @status
    def synchronize_stream(self, stream: int) -> None:
        self._machine.get(stream, Stream)

    @status
    def destroy_stream(self, stream: int) -> None:
        self._machine.remove(stream, Stream)

    @value_and_status
    def malloc(self, size: int, policy: int) -> int:
        return self._machine.malloc(size)

    @status
    def free(self, address: int) -> None:
        self._machine.remove(address, bytearray)

    @status
    def memcpy(self, target: int, room: int, source: int, count: int, kind: int) -> None:
        machine = self._machine
        machine.context()
        sides = (machine.is_device(source), machine.is_device(target))
        wanted = _KINDS.get(sides, DEVICE_TO_DEVICE) if machine.on_host else DEVICE_TO_DEVICE
        if kind != wanted:
            raise MisuseError(f"the wrong copy kind: {kind} for {wanted}")
        if not 0 < count <= room:
            raise MisuseError(f"an overrun or an empty copy: {count} bytes into {room}")
        data = machine.view(source, count).tobytes() if sides[0] else ctypes.string_at(source, count)
        if sides[1]:
            machine.view(target, room)[:count] = data
        else:
            ctypes.memmove(target, data, count)


class StubAcl(Calls):
    """What `import acl` would give. `atc` stands in for that program."""

    atc = staticmethod(compiled.atc)

    def __init__(self, on_host: bool = True) -> None:
        super().__init__(Machine(on_host))
        self.rt, self.mdl = Runtime(self._machine), Models(self._machine)

    def init(self) -> int:
        again, self._machine.initialised = self._machine.initialised, True
        return ALREADY_INITIALISED if again else 0

    @status
    def finalize(self) -> None:
        if not self._machine.initialised or self._machine.devices:
            raise MisuseError("it is not initialised, or a device is still set")
        self._machine.initialised = False
        _refuse_leaks(self._machine.handles.values())

    def get_version(self) -> tuple[int, int, int, int]:
        return 0, 0, 0, 0

    def get_soc_name(self) -> str:
        return "stub"

    def get_recent_err_msg(self) -> str | None:
        return getattr(self._machine.thread, "error", None)

    @handle
    def create_data_buffer(self, address: int, size: int) -> int:
        if address:
            self._machine.view(address, size)
        return self._machine.add(DataBuffer(address, size))

    def get_data_buffer_addr(self, buffer: int) -> int:
        return self._machine.get(buffer, DataBuffer).address

    @status
    def destroy_data_buffer(self, buffer: int) -> None:
        self._machine.remove(buffer, DataBuffer)

    @handle
    def create_tensor_desc(self, data_type: int, dims: list[int], layout: int) -> int:
        return self._machine.add(TensorDescription(tuple(dims)))

    def destroy_tensor_desc(self, description: int) -> None:
        self._machine.remove(description, TensorDescription)

    def get_tensor_desc_num_dims(self, description: int) -> int:
        return len(self._machine.get(description, TensorDescription).shape)

    @value_and_status
    def get_tensor_desc_dim_v2(self, description: int, axis: int) -> int:
        return self._machine.get(description, TensorDescription).shape[axis]


def _refuse_leaks(things: Iterable[object]) -> None:
    if left := Counter("memory" if isinstance(thing, bytearray) else type(thing).__name__ for thing in things):
        raise MisuseError(f"a leak: {dict(left)}")
