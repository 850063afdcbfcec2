"""Layers that write ONNX, for model families."""

DECODER = "decoder"
"""The role of a language model's graph."""
