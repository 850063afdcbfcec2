"""Finding TensorRT and its GPUs, and hearing what it has to say."""

import functools
import logging
import os
import threading
from dataclasses import dataclass
from typing import Any

import ultra_infer as ui
from ultra_infer_tensorrt.buffers import Gpu
from ultra_infer_tensorrt.drivers import Bindings, Driver, PyCuda
from ultra_infer_tensorrt.dtypes import DTYPES

logger = logging.getLogger("ultra_infer.backends.tensorrt")

_INSTALL = "Run: pip install 'ultra-infer[tensorrt]'"
_FORKED = "this process was forked from one that had used CUDA. Start it with multiprocessing's 'spawn' method."
_KEPT_ERRORS = 4


@dataclass
class _Process:
    started_cuda: int | None = None
    """The id of the process that did."""


_process = _Process()
_heard = threading.local()


def module() -> Any:
    import tensorrt

    return tensorrt


@functools.cache
def driver() -> Driver:
    reasons = []
    for library in (Bindings, PyCuda):
        try:
            found = library()
        except ImportError:
            continue
        except Exception as error:  # Each has its own error for a missing driver.
            reasons.append(str(error))
        else:
            _process.started_cuda = os.getpid()
            return found
    if reasons:
        raise ui.BackendUnavailableError(f"the NVIDIA driver is missing, or finds no GPU ({reasons[0]})")
    raise ui.BackendUnavailableError(f"it needs an NVIDIA GPU, and cuda-bindings or pycuda. {_INSTALL}")


@functools.cache
def gpu(index: int) -> Gpu:
    return Gpu(driver(), index)


def probe() -> ui.Probe:
    """The driver is asked before anything of TensorRT's is made, which would crash without a GPU."""
    if _process.started_cuda not in (None, os.getpid()):
        return ui.Probe(missing={"gpu": _FORKED})
    try:
        version = str(module().__version__)
    except (ImportError, OSError) as error:
        return ui.Probe(missing={"gpu": f"it needs an NVIDIA GPU, and tensorrt does not import ({error}). {_INSTALL}"})
    if int(version.partition(".")[0]) < 10:
        return ui.Probe(version, missing={"gpu": f"it needs TensorRT 10 or 11. {_INSTALL}"})
    try:
        names = driver().device_names()
    except ui.BackendUnavailableError as error:
        return ui.Probe(version, missing={"gpu": str(error)})
    if not names:
        return ui.Probe(version, missing={"gpu": "the NVIDIA driver finds no GPU"})
    precisions = ("fp32", "fp16", "bf16", "int8")
    return ui.Probe(version, {"gpu": ui.DeviceSupport(precisions, tuple(DTYPES), 10, len(names), ", ".join(names))})


@functools.cache
def listener() -> Any:
    """TensorRT keeps the first logger that it is given, and tells only that one why a call has failed."""
    trt = module()

    class Listener(trt.ILogger):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, msg: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                _heard.errors = [*getattr(_heard, "errors", ()), msg][-_KEPT_ERRORS:]
            logger.log(logging.INFO if int(severity) <= int(trt.ILogger.Severity.WARNING) else logging.DEBUG, "%s", msg)

    found = Listener()
    trt.init_libnvinfer_plugins(found, "")
    return found


def checked(result: Any, what: str) -> Any:
    """Its calls report a failure by returning None or False."""
    errors, _heard.errors = getattr(_heard, "errors", ()), ()
    if result is None or result is False:
        raise RuntimeError(f"it could not {what}: {' '.join(errors) or 'it gave no reason'}")
    return result
