"""ONNX's own operator cases, run through `Runtime` in processes that may crash."""

from ultra_infer.conformance.operators.suite import run_operators

__all__ = ["run_operators"]
