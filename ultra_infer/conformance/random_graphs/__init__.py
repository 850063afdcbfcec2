"""This suite makes random graphs, has other backends judge the answers, and shrinks each failure to a small model."""

from ultra_infer.conformance.random_graphs.suite import run_random

__all__ = ["run_random"]
