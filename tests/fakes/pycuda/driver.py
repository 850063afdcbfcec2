"""A fake of pycuda's driver module."""

import numpy as np

import fake_gpu as gpu


def init():
    pass


class Context:
    push, pop, synchronize = staticmethod(gpu.push), staticmethod(gpu.pop), staticmethod(gpu.synchronize)


class Device:
    def __init__(self, number):
        gpu.require(number == 0, "no such device")

    @staticmethod
    def count():
        return 1

    def name(self):
        return "Fake GPU"

    def retain_primary_context(self):
        return Context()


class Stream:
    def __init__(self):
        self.handle = gpu.create_stream()

    def synchronize(self):
        gpu.synchronize(self.handle)

    def __del__(self):
        if hasattr(self, "handle"):
            gpu.push()  # The real one enters its own context too.
            gpu.release(gpu.streams, self.handle)
            gpu.pop()


class DeviceAllocation(int):
    def free(self):
        gpu.release(gpu.memory, int(self))


class PagelockedHostAllocation:
    def __init__(self, size):
        self._address = gpu.malloc_pinned(size)
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (self._address, False), "version": 3}

    def free(self):
        gpu.release(gpu.pinned, self._address)


def mem_alloc(size):
    return DeviceAllocation(gpu.malloc(size))


def pagelocked_empty(shape, dtype):
    gpu.require(dtype is np.uint8, "the fake has only bytes")
    return np.asarray(PagelockedHostAllocation(shape))


def _address(array):
    gpu.require(array.flags.c_contiguous, "an array that is not C-ordered")
    return array.ctypes.data


def memcpy_htod_async(dest, src, stream=None):
    gpu.copy(dest, _address(src), src.nbytes, stream.handle if stream else 0, (True, False))


def memcpy_dtoh_async(dest, src, stream=None):
    gpu.copy(_address(dest), src, dest.nbytes, stream.handle if stream else 0, (False, True))


def memcpy_dtod_async(dest, src, size, stream=None):
    gpu.copy(dest, src, size, stream.handle if stream else 0, (True, True))


mem_get_info = gpu.free_and_total
