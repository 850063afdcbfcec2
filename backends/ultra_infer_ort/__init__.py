"""The `ort` backend runs models on ONNX Runtime, with its CPU and CUDA providers."""

from ultra_infer_ort.adapter import OrtBackend

__all__ = ["OrtBackend"]
