"""A stub of pyACL. It takes ONNX models in place of .om files, computes on the CPU, and is strict about misuse."""

from ultra_infer_ascend.stub.library import StubAcl

__all__ = ["StubAcl"]
