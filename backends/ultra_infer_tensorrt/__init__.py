"""TensorRT 10 and 11, on NVIDIA GPUs."""

from ultra_infer_tensorrt.adapter import TensorRtBackend

__all__ = ["TensorRtBackend"]
