"""One model, any engine, the same answer or a clear refusal.

Names load on first use, so importing this package imports neither onnx nor an engine.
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
    from ultra_infer.contract.backend import Backend, DeviceSupport, Probe
    from ultra_infer.contract.buffer import Buffer, HostBuffer
    from ultra_infer.contract.defects import Defect
    from ultra_infer.contract.device_buffer import DeviceBuffer
    from ultra_infer.contract.option import RuntimeOption
    from ultra_infer.contract.state import State, StateSpec, StateTensor
    from ultra_infer.deploy.loading import load
    from ultra_infer.generation.config import GenerationConfig
    from ultra_infer.generation.sampling import Sampler
    from ultra_infer.ir.graph import Graph
    from ultra_infer.ir.shapes import ShapeRange
    from ultra_infer.ir.tensor import TensorInfo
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
    "contract.backend": "Backend DeviceSupport Probe",
    "contract.buffer": "Buffer HostBuffer",
    "base.cache": "Cache",
    "contract.defects": "Defect",
    "contract.device_buffer": "DeviceBuffer",
    "base.errors": "AccuracyWarning BackendUnavailableError ConfigError InferenceError InputError "
    "ModelError UltraInferError UnsupportedError",
    "compat.model_format": "ModelFormat",
    "compat_runtime.built_with": "is_built_with_om is_built_with_openvino is_built_with_ort is_built_with_trt",
    "compat_runtime.fd_tensor": "FDTensor",
    "ir.graph": "Graph",
    "contract.option": "RuntimeOption",
    "ir.shapes": "ShapeRange",
    "contract.state": "State StateSpec StateTensor",
    "ir.tensor": "TensorInfo",
    "deploy.loading": "load",
    "runtime.graph_set": "GraphSet",
    "runtime.runtime": "Runtime",
    "tasks.model_task": "ModelTask",
    "tasks.options": "Options",
    "tasks.pipeline": "Pipeline",
    "tasks.task": "Task",
    "generation.config": "GenerationConfig",
    "generation.sampling": "Sampler",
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
