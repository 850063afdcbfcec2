"""The `reference` backend runs models node by node, in NumPy. The other backends are checked against it.

`evaluator` walks the graph, `operators` computes the nodes, and `onnx.reference` supplies the rare operators.
"""

from ultra_infer_reference.adapter import ReferenceBackend

__all__ = ["ReferenceBackend"]
