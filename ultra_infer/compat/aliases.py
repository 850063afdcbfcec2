"""The names that FastDeploy and PaddleX use for our backends."""

BACKEND_ALIASES = {"onnxruntime": "ort", "trt": "tensorrt", "om": "ascend"}
"""Maps each alias to the name under which the backend is installed."""
