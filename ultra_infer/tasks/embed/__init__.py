"""Turning a text into a vector."""

from ultra_infer.tasks.embed.task import Embedder

__all__ = ["Embedder"]
