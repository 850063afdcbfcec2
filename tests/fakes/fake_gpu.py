"""The GPU under the fake CUDA and TensorRT modules beside it. Work on a stream happens only when that is waited for."""

import ctypes
import itertools
import threading
from collections import Counter

FIRST_ADDRESS = 0x5A << 56
TOTAL = 2**33
lock, thread, numbers = threading.RLock(), threading.local(), itertools.count(1)
memory, pinned, streams = {}, {}, {0: []}
objects = Counter()
misuses, calls = [], []
failing = set()
"""The positions in `calls` at which to fail."""


class InjectedError(Exception):
    pass


def require(condition, misuse):
    if not condition:
        misuses.append(misuse)
        raise AssertionError(misuse)


def fails(name):
    calls.append(name)
    return len(calls) - 1 in failing


def enter(name):
    require(getattr(thread, "depth", 0), f"{name} without a current context")
    if fails(name):
        raise InjectedError(name)


def held():
    return {"memory": len(memory), "pinned": len(pinned), "streams": len(streams) - 1, **+objects}


def push():
    thread.depth = getattr(thread, "depth", 0) + 1


def pop():
    require(getattr(thread, "depth", 0), "a pop without a push")
    thread.depth -= 1


def malloc(size):
    enter("malloc")
    require(size > 0, "an empty allocation")
    address = FIRST_ADDRESS + (next(numbers) << 32)
    memory[address] = bytearray(b"\x5a" * size)
    return address


def release(table, key):
    require(getattr(thread, "depth", 0), "a free without a current context")
    require(key in table, "a double free")
    require(table is not streams or not table[key], "a stream was destroyed with work on it")
    del table[key]


def malloc_pinned(size):
    enter("malloc_pinned")
    block = ctypes.create_string_buffer(size)
    pinned[ctypes.addressof(block)] = block
    return ctypes.addressof(block)


def create_stream():
    enter("create_stream")
    streams[stream := next(numbers)] = []
    return stream


def view(address, size):
    require(address in memory, "an address that is not on the device")
    require(size <= len(memory[address]), "an overrun")
    return memoryview(memory[address])[:size]


def copy(target, source, size, stream, on_device):
    """`on_device` says that of the target and of the source."""
    enter("copy")
    require(tuple(address >= FIRST_ADDRESS for address in (target, source)) == on_device, "a copy the wrong way")

    def work():
        data = view(source, size).tobytes() if on_device[1] else ctypes.string_at(source, size)
        if on_device[0]:
            view(target, size)[:] = data
        else:
            ctypes.memmove(target, data, size)

    with lock:
        streams[stream].append(work)


def drain(stream):
    with lock:
        while streams.get(stream):
            streams[stream].pop(0)()


def synchronize(stream=None):
    for one in list(streams) if stream is None else [stream]:
        drain(one)
    enter("synchronize")


def free_and_total():
    enter("info")
    return TOTAL - sum(map(len, list(memory.values()))), TOTAL
