"""The backend for TensorRT 10 and 11, on NVIDIA GPUs.

Start with `adapter`. An ONNX graph is rewritten by `lowering` and checked against `defects`. Then `engine_loader`
finds its engine in `engine_cache`, or has `builder` make one for a range of shapes from `profiles`.
`cuda_engine` deserializes the engine, and runs each call in an `execution_context`.
"""

from ultra_infer_tensorrt.adapter import TensorRtBackend

__all__ = ["TensorRtBackend"]
