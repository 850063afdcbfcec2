"""The `ort` backend runs models on ONNX Runtime, with its CPU and CUDA providers."""

import os

from ultra_infer_ort.adapter import OrtBackend

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # This is in time: the engine is imported on first use.

__all__ = ["OrtBackend"]
