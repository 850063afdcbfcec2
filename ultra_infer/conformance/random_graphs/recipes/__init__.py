"""Recipes add nodes to a random graph: one operator each, or a pattern that optimisers look for.

Importing a module registers its recipes. A recipe keeps to what the ONNX specification defines, as far as that can be
told without the values of the tensors that the graph computes.
"""

from ultra_infer.conformance.random_graphs.recipes import (  # noqa: F401
    control_flow,
    elementwise,
    indexing,
    layer_patterns,
    layers,
    layout,
    quantised,
    reductions,
    resampling,
    simplifications,
    windows,
)
from ultra_infer.conformance.random_graphs.recipes.registry import OPERATORS, PATTERNS

__all__ = ["OPERATORS", "PATTERNS"]
