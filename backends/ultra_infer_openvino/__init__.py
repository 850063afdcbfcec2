"""The `openvino` backend runs models on OpenVINO, with its CPU, GPU and NPU devices."""

from ultra_infer_openvino.adapter import OpenVinoBackend

__all__ = ["OpenVinoBackend"]
