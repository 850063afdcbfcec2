"""The `openvino` backend runs models on OpenVINO, with its CPU, GPU and NPU devices."""

import os

from ultra_infer_openvino.adapter import OpenVinoBackend

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # This is in time: the engine is imported on first use.

__all__ = ["OpenVinoBackend"]
