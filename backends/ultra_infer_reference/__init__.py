"""The `reference` backend runs models in NumPy, on `onnx.reference`.

The other backends are checked against it, and it is the shortest of the built-in ones to read.
"""

from ultra_infer_reference.adapter import ReferenceBackend

__all__ = ["ReferenceBackend"]
