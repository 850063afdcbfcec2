"""onnx.reference, in NumPy: the oracle for other backends, and the shortest example of one."""

from ultra_infer_reference.adapter import ReferenceBackend

__all__ = ["ReferenceBackend"]
