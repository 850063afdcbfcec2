"""Capturing a model's intermediate tensors, and comparing two runs."""
