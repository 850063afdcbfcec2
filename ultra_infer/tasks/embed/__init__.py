"""Turning a text into a vector."""
