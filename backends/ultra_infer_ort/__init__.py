"""ONNX Runtime, with its CPU and CUDA providers."""

import os

from ultra_infer_ort.adapter import OrtBackend

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The engine is imported later, on first use.

__all__ = ["OrtBackend"]
