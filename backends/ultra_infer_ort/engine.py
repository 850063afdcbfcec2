"""This module imports ONNX Runtime, and finds out which devices and ONNX versions it supports here."""

import ctypes
import functools
import os
import sys
from importlib import metadata
from typing import Any

import onnx
import onnx.parser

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

_TELEMETRY_SWITCH = "ORT_DISABLE_TELEMETRY"

_CERTAIN_OPSET = 23
"""Every version of the engine that this package allows reads this operator set."""

LOG_ONLY_FATAL_ERRORS = 4
"""Whatever the engine would print about a failure is in its exception too."""


@functools.cache
def module() -> Any:
    """Return the `onnxruntime` module. It is imported only here, so that this package imports without it.

    The engine reads its telemetry switch from the C library's environment, once, as it is imported. So the switch is
    set there for the import alone, unless the user has set it. `os.environ` never changes.
    """
    switches_off = _TELEMETRY_SWITCH not in os.environ and "onnxruntime" not in sys.modules
    if switches_off:
        os.putenv(_TELEMETRY_SWITCH, "1")
    try:
        import onnxruntime
    finally:
        if switches_off:
            os.unsetenv(_TELEMETRY_SWITCH)
    if switches_off:
        onnxruntime.disable_telemetry_events()  # This serves the builds that do not read the switch.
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
    opset = onnx.defs.onnx_opset_version()
    while opset > _CERTAIN_OPSET and not _reads_opset(opset):
        opset -= 1
    return opset


def _reads_opset(opset: int) -> bool:
    """Return whether the engine loads a model of one node in this operator set. It has no call that would tell."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}]> probe (float[1] x) => (float[1] y) {{ y = Neg(x) }}'
    )
    options = module().SessionOptions()
    options.log_severity_level = LOG_ONLY_FATAL_ERRORS
    options.intra_op_num_threads = 1
    try:
        module().InferenceSession(model.SerializeToString(), options, [CPU_PROVIDER], enable_fallback=False)
    except Exception:  # The engine's errors have no public base class.
        return False
    return True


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
