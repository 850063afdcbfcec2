"""Finding OpenVINO and its devices."""

import ctypes
import functools
import os
from dataclasses import dataclass
from typing import Any

import ultra_infer as ui
from ultra_infer_openvino.dtypes import DTYPES, PRECISIONS

_RANKS = {"cpu": 20, "gpu": 30, "npu": 20}
_FORKED = (
    "this process was forked from one that had used OpenVINO, which then hangs. "
    "Start it with multiprocessing's 'spawn' method."
)


@dataclass
class _Process:
    has_threads: bool = False
    inherited_threads: bool = False


_process = _Process()


def module() -> Any:
    import openvino

    return openvino


@functools.cache
def _core() -> Any:
    return module().Core()


def core() -> Any:
    """The one Core, for loading models. That starts thread pools, which live as long as the process."""
    _process.has_threads = True
    return _core()


def device_name(kind: str, index: int) -> str:
    return _devices(kind)[index]


def _devices(kind: str) -> list[str]:
    return [name for name in _available() if name.startswith(kind.upper())]


@functools.cache
def _available() -> list[str]:
    return list(_core().available_devices)


def probe() -> ui.Probe:
    return ui.Probe(missing=dict.fromkeys(_RANKS, _FORKED)) if _process.inherited_threads else _probe()


@functools.cache
def _probe() -> ui.Probe:
    try:
        version = module().__version__.partition("-")[0]
    except ImportError as error:
        reason = f"openvino does not import ({error}). Run: pip install openvino"
        return ui.Probe(missing=dict.fromkeys(_RANKS, reason))
    devices, missing = {}, {}
    for kind, rank in _RANKS.items():
        if names := _devices(kind):
            abilities = _core().get_property(names[0], "OPTIMIZATION_CAPABILITIES")
            precisions = [name for name in PRECISIONS if name.upper() in abilities]
            precisions += ["int8", "int4"] if "INT8" in abilities else []
            hardware = ", ".join(_core().get_property(name, "FULL_DEVICE_NAME").strip() for name in names)
            devices[kind] = ui.DeviceSupport(tuple(precisions), tuple(DTYPES), rank, len(names), hardware)
        else:
            missing[kind] = f"OpenVINO finds no Intel {kind.upper()}. If there is one, install its driver."
    return ui.Probe(version, devices, missing)


def _after_fork() -> None:
    if _process.has_threads:
        _process.inherited_threads = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_core()))  # Its destructor would wait for those threads.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
