"""OpenVINO, on its CPU, GPU and NPU devices."""

import os

from ultra_infer_openvino.adapter import OpenVinoBackend

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # The engine is imported later, on first use.

__all__ = ["OpenVinoBackend"]
