"""This suite runs ONNX's own operator cases through `Runtime`, in child processes that are allowed to crash."""

from ultra_infer.conformance.operators.suite import run_operators

__all__ = ["run_operators"]
