"""Errors, settings, files, the cache and the machine. Nothing here knows ONNX."""
