"""One model, any engine, the same answer or a clear refusal.

`load` returns a task for a model, and `Runtime` runs a single graph on arrays. Each public name is imported when it is
first used, so importing this package imports neither onnx nor an engine.
"""

import importlib
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ultra_infer.base.cache import Cache
    from ultra_infer.base.errors import (
        AccuracyWarning,
        BackendUnavailableError,
        ConfigError,
        InferenceError,
        InputError,
        ModelError,
        UltraInferError,
        UnsupportedError,
    )
    from ultra_infer.compat.model_format import ModelFormat
    from ultra_infer.compat_runtime.built_with import (
        is_built_with_om,
        is_built_with_openvino,
        is_built_with_ort,
        is_built_with_trt,
    )
    from ultra_infer.compat_runtime.fd_tensor import FDTensor
    from ultra_infer.contract.backend import Backend, DeviceSupport, Probe, Provider
    from ultra_infer.contract.buffer import Buffer, HostBuffer
    from ultra_infer.contract.defects import Defect
    from ultra_infer.contract.device_buffer import DeviceBuffer
    from ultra_infer.contract.option import RuntimeOption
    from ultra_infer.contract.slot_constants import SlotConstants
    from ultra_infer.contract.state import State, StateSpec, StateTensor
    from ultra_infer.deploy.loading import load
    from ultra_infer.generation.config import GenerationConfig
    from ultra_infer.generation.sampling import Sampler
    from ultra_infer.ir.graph import Graph
    from ultra_infer.ir.shapes import ShapeRange
    from ultra_infer.ir.tensor import TensorInfo
    from ultra_infer.media.frames import frames
    from ultra_infer.runtime.graph_set import GraphSet
    from ultra_infer.runtime.runtime import Runtime
    from ultra_infer.tasks.model_task import ModelTask
    from ultra_infer.tasks.options import Options
    from ultra_infer.tasks.pipeline import Pipeline
    from ultra_infer.tasks.task import Task

__all__ = [
    "AccuracyWarning",
    "Backend",
    "BackendUnavailableError",
    "Buffer",
    "Cache",
    "ConfigError",
    "Defect",
    "DeviceBuffer",
    "DeviceSupport",
    "FDTensor",
    "GenerationConfig",
    "Graph",
    "GraphSet",
    "HostBuffer",
    "InferenceError",
    "InputError",
    "ModelError",
    "ModelFormat",
    "ModelTask",
    "Options",
    "Pipeline",
    "Probe",
    "Provider",
    "Runtime",
    "RuntimeOption",
    "Sampler",
    "ShapeRange",
    "SlotConstants",
    "State",
    "StateSpec",
    "StateTensor",
    "Task",
    "TensorInfo",
    "UltraInferError",
    "UnsupportedError",
    "frames",
    "is_built_with_om",
    "is_built_with_openvino",
    "is_built_with_ort",
    "is_built_with_trt",
    "load",
]

_MODULE_BY_NAME = {
    "AccuracyWarning": "base.errors",
    "Backend": "contract.backend",
    "BackendUnavailableError": "base.errors",
    "Buffer": "contract.buffer",
    "Cache": "base.cache",
    "ConfigError": "base.errors",
    "Defect": "contract.defects",
    "DeviceBuffer": "contract.device_buffer",
    "DeviceSupport": "contract.backend",
    "FDTensor": "compat_runtime.fd_tensor",
    "GenerationConfig": "generation.config",
    "Graph": "ir.graph",
    "GraphSet": "runtime.graph_set",
    "HostBuffer": "contract.buffer",
    "InferenceError": "base.errors",
    "InputError": "base.errors",
    "ModelError": "base.errors",
    "ModelFormat": "compat.model_format",
    "ModelTask": "tasks.model_task",
    "Options": "tasks.options",
    "Pipeline": "tasks.pipeline",
    "Probe": "contract.backend",
    "Provider": "contract.backend",
    "Runtime": "runtime.runtime",
    "RuntimeOption": "contract.option",
    "Sampler": "generation.sampling",
    "ShapeRange": "ir.shapes",
    "SlotConstants": "contract.slot_constants",
    "State": "contract.state",
    "StateSpec": "contract.state",
    "StateTensor": "contract.state",
    "Task": "tasks.task",
    "TensorInfo": "ir.tensor",
    "UltraInferError": "base.errors",
    "UnsupportedError": "base.errors",
    "frames": "media.frames",
    "is_built_with_om": "compat_runtime.built_with",
    "is_built_with_openvino": "compat_runtime.built_with",
    "is_built_with_ort": "compat_runtime.built_with",
    "is_built_with_trt": "compat_runtime.built_with",
    "load": "deploy.loading",
}
"""The module of this package that defines each public name. The imports above say the same to a type checker."""

# A library logs nothing unless the program that uses it sets up logging.
logging.getLogger(__name__).addHandler(logging.NullHandler())

# A type checker that saw `__getattr__` would accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import a public name when it is first used."""
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("ultra-infer")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

        module = importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}")
        value = getattr(module, name)
        globals()[name] = value  # Python finds it there from now on, and no longer calls this function for it.
        return value

    def __dir__() -> list[str]:
        """List the public names, including those that have not been imported yet."""
        return list(__all__)
