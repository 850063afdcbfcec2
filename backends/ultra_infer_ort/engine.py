"""Finding ONNX Runtime and its devices."""

import ctypes
import functools
import sys
from importlib import metadata
from typing import Any

import onnx

import ultra_infer as ui
from ultra_infer_ort.dtypes import DTYPES

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
_GET_GPU_BUILD = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"


def module() -> Any:
    import onnxruntime

    return onnxruntime


@functools.cache
def probe() -> ui.Probe:
    notes: tuple[str, ...] = ()
    if all(any(metadata.distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        notes = (f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other: {_GET_GPU_BUILD}",)
    try:
        version, providers = module().__version__, module().get_available_providers()
    except (ImportError, AttributeError) as error:
        reason = f"onnxruntime does not import ({error}). Run: pip install onnxruntime"
        return ui.Probe(missing={"cpu": reason, "gpu": reason}, notes=notes)
    # On a CPU it runs fp16 graphs by casting them to fp32, so that precision is not offered there.
    devices = {"cpu": ui.DeviceSupport(("fp32", "int8", "int4"), DTYPES, rank=10)}
    if CUDA not in providers:
        return ui.Probe(version, devices, {"gpu": f"this build has no CUDA provider. Run: {_GET_GPU_BUILD}"}, notes)
    if not (gpus := _cuda_devices()):
        return ui.Probe(version, devices, {"gpu": "the NVIDIA driver is missing, or finds no GPU"}, notes)
    devices["gpu"] = ui.DeviceSupport(("fp32", "fp16", "int8", "int4"), DTYPES, 20, len(gpus), ", ".join(gpus))
    return ui.Probe(version, devices, notes=notes)


@functools.cache
def newest_versions() -> tuple[int, int]:
    """The newest operator set that it reads, and the IR version that goes with that."""
    schemas = module().capi._pybind_state.get_all_operator_schema()
    opset = min(max(schema.since_version for schema in schemas if not schema.domain), onnx.defs.onnx_opset_version())
    return opset, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def _cuda_devices() -> list[str]:
    """Asks the driver, because ONNX Runtime lists the provider whether or not there is a GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    names = []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode())
    return names
