"""This module imports ONNX Runtime, and finds out which devices and ONNX versions it supports here."""

import ctypes
import functools
import sys
from importlib import metadata
from typing import Any

import onnx

import ultra_infer as ui
from ultra_infer_ort.dtypes import DTYPES

CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"

_INSTALL_GPU_BUILD = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"

_CPU_PRECISIONS = ("fp32", "int8", "int4")
"""fp16 is not offered, because on a CPU the engine runs fp16 graphs by casting them to fp32."""
_GPU_PRECISIONS = ("fp32", "fp16", "int8", "int4")

# Automatic selection tries the backend with the lowest rank first.
_CPU_RANK = 10
_GPU_RANK = 20

_GPU_NAME_BYTES = 256


def module() -> Any:
    """Return the `onnxruntime` module. It is imported only here, so that this package imports without it."""
    import onnxruntime

    return onnxruntime


@functools.cache
def probe() -> ui.Probe:
    """Return the engine's version and devices, and for each missing device the reason and the remedy."""
    notes = _installation_notes()
    try:
        version = module().__version__
        providers = module().get_available_providers()
    except (ImportError, AttributeError) as error:
        reason = f"onnxruntime does not import ({error}). Run: pip install onnxruntime"
        return ui.Probe(missing={"cpu": reason, "gpu": reason}, notes=notes)

    devices = {"cpu": ui.DeviceSupport(_CPU_PRECISIONS, DTYPES, rank=_CPU_RANK)}
    missing = {}
    gpu_names = _nvidia_gpu_names() if CUDA_PROVIDER in providers else []
    if gpu_names:
        devices["gpu"] = ui.DeviceSupport(
            _GPU_PRECISIONS, DTYPES, rank=_GPU_RANK, count=len(gpu_names), hardware=", ".join(gpu_names)
        )
    elif CUDA_PROVIDER in providers:
        missing["gpu"] = "the NVIDIA driver is missing, or finds no GPU"
    else:
        missing["gpu"] = f"this build has no CUDA provider. Run: {_INSTALL_GPU_BUILD}"
    return ui.Probe(version, devices, missing, notes)


@functools.cache
def newest_opset() -> int:
    """Return the newest standard operator set that both the engine and the `onnx` package know."""
    schemas = module().capi._pybind_state.get_all_operator_schema()
    engine_opset: int = max(schema.since_version for schema in schemas if not schema.domain)
    return min(engine_opset, onnx.defs.onnx_opset_version())


def newest_ir_version() -> int:
    """Return the version of the ONNX file format that came with `newest_opset`."""
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", newest_opset())])


def _installation_notes() -> tuple[str, ...]:
    if _is_installed("onnxruntime") and _is_installed("onnxruntime-gpu"):
        return (f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other: {_INSTALL_GPU_BUILD}",)
    return ()


def _is_installed(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))


def _nvidia_gpu_names() -> list[str]:
    """Ask the driver for its GPUs. ONNX Runtime lists the CUDA provider whether or not there is one."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    names = []
    for index in range(count.value):
        device = ctypes.c_int()
        name = ctypes.create_string_buffer(_GPU_NAME_BYTES)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        names.append(name.value.decode())
    return names
