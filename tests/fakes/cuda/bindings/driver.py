"""A fake of cuda-bindings' driver module. Each call returns a status first."""

import enum
import functools
import os

import fake_gpu as gpu

if os.environ.get("FAKE_CUDA", "cuda") != "cuda":
    raise ImportError("cuda-bindings is not installed")


class CUresult(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_OUT_OF_MEMORY = 2


def _call(function):
    @functools.wraps(function)
    def call(*arguments):
        try:
            value = function(*arguments)
        except gpu.InjectedError:
            return CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        return (CUresult.CUDA_SUCCESS, *(() if value is None else value if isinstance(value, tuple) else (value,)))

    return call


cuInit = _call(lambda Flags: None)
cuDeviceGetCount = _call(lambda: 1)
cuDeviceGet = _call(lambda ordinal: ordinal)
cuDeviceGetName = _call(lambda length, dev: b"Fake GPU\0junk")
cuDevicePrimaryCtxRetain = _call(lambda dev: "context")
cuCtxPushCurrent = _call(lambda ctx: gpu.push())
cuCtxPopCurrent = _call(lambda: gpu.pop())
cuCtxSynchronize = _call(lambda: gpu.synchronize())
cuMemGetInfo = _call(lambda: gpu.free_and_total())
cuMemAlloc = _call(lambda bytesize: gpu.malloc(bytesize))
cuMemFree = _call(lambda dptr: gpu.release(gpu.memory, dptr))
cuMemAllocHost = _call(lambda bytesize: gpu.malloc_pinned(bytesize))
cuMemFreeHost = _call(lambda p: gpu.release(gpu.pinned, p))
cuStreamCreate = _call(lambda Flags: gpu.create_stream())
cuStreamDestroy = _call(lambda hStream: gpu.release(gpu.streams, hStream))
cuStreamSynchronize = _call(lambda hStream: gpu.synchronize(hStream))
cuMemcpyHtoDAsync = _call(
    lambda dstDevice, srcHost, ByteCount, hStream: gpu.copy(dstDevice, srcHost, ByteCount, hStream, (True, False))
)
cuMemcpyDtoHAsync = _call(
    lambda dstHost, srcDevice, ByteCount, hStream: gpu.copy(dstHost, srcDevice, ByteCount, hStream, (False, True))
)
cuMemcpyDtoDAsync = _call(
    lambda dstDevice, srcDevice, ByteCount, hStream: gpu.copy(dstDevice, srcDevice, ByteCount, hStream, (True, True))
)
