"""FastDeploy's `is_built_with_*` functions.

Our backends are not chosen at build time, so each function says whether the engine can run on this machine.
"""

from ultra_infer.base.errors import BackendUnavailableError
from ultra_infer.contract import registry
from ultra_infer.contract.option import RuntimeOption


def is_built_with_ort() -> bool:
    """Return whether ONNX Runtime can run here."""
    return _has_usable_device("ort")


def is_built_with_openvino() -> bool:
    """Return whether OpenVINO can run here."""
    return _has_usable_device("openvino")


def is_built_with_trt() -> bool:
    """Return whether TensorRT can run here."""
    return _has_usable_device("tensorrt")


def is_built_with_om() -> bool:
    """Return whether Ascend can run here."""
    return _has_usable_device("ascend")


def _has_usable_device(backend: str) -> bool:
    try:
        probe = registry.backend_class(backend).probe(RuntimeOption())
    except BackendUnavailableError:
        return False
    return bool(probe.devices)
