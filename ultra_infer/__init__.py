"""One model, any engine, the same answer or a clear refusal.

Names load on first use, so importing this package imports neither onnx nor an engine.
"""

import importlib
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ultra_infer.core.backend import Backend, DeviceSupport, Probe
    from ultra_infer.core.buffer import Buffer, HostBuffer
    from ultra_infer.core.cache import Cache
    from ultra_infer.core.defects import Defect
    from ultra_infer.core.device_buffer import DeviceBuffer
    from ultra_infer.core.errors import (
        AccuracyWarning,
        BackendUnavailableError,
        ConfigError,
        InferenceError,
        InputError,
        ModelError,
        UltraInferError,
        UnsupportedError,
    )
    from ultra_infer.core.fastdeploy import (
        FDTensor,
        ModelFormat,
        is_built_with_om,
        is_built_with_openvino,
        is_built_with_ort,
        is_built_with_trt,
    )
    from ultra_infer.core.graph import Graph
    from ultra_infer.core.option import RuntimeOption
    from ultra_infer.core.shapes import ShapeRange
    from ultra_infer.core.state import State, StateSpec, StateTensor
    from ultra_infer.core.tensor import TensorInfo
    from ultra_infer.deploy.loading import load
    from ultra_infer.runtime.graph_set import GraphSet
    from ultra_infer.runtime.runtime import Runtime
    from ultra_infer.runtime.task import Task
    from ultra_infer.text.config import GenerationConfig
    from ultra_infer.text.sampling import Sampler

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
    "Probe",
    "Runtime",
    "RuntimeOption",
    "Sampler",
    "ShapeRange",
    "State",
    "StateSpec",
    "StateTensor",
    "Task",
    "TensorInfo",
    "UltraInferError",
    "UnsupportedError",
    "is_built_with_om",
    "is_built_with_openvino",
    "is_built_with_ort",
    "is_built_with_trt",
    "load",
]

_MODULES = {
    "core.backend": "Backend DeviceSupport Probe",
    "core.buffer": "Buffer HostBuffer",
    "core.cache": "Cache",
    "core.defects": "Defect",
    "core.device_buffer": "DeviceBuffer",
    "core.errors": "AccuracyWarning BackendUnavailableError ConfigError InferenceError InputError "
    "ModelError UltraInferError UnsupportedError",
    "core.fastdeploy": "FDTensor ModelFormat is_built_with_om is_built_with_openvino is_built_with_ort "
    "is_built_with_trt",
    "core.graph": "Graph",
    "core.option": "RuntimeOption",
    "core.shapes": "ShapeRange",
    "core.state": "State StateSpec StateTensor",
    "core.tensor": "TensorInfo",
    "deploy.loading": "load",
    "runtime.graph_set": "GraphSet",
    "runtime.runtime": "Runtime",
    "runtime.task": "Task",
    "text.config": "GenerationConfig",
    "text.sampling": "Sampler",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())

if not TYPE_CHECKING:  # Hidden, so that a type checker still reports a misspelt name.

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("ultra-infer")
        for module, names in _MODULES.items():
            if name in names.split():
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
