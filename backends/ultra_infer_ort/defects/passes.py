"""A repair that switches off passes of ONNX Runtime's optimiser.

A repair can only return nodes. So this one writes the passes' names into the node's `doc_string`, where the code that
opens a session finds them. The passes are then off for the whole graph, and all others still run.
"""

from collections.abc import Callable

import onnx

import ultra_infer as ui
from ultra_infer.graph import Node

_MARK = "ort must not run: "


def without_passes(*names: str) -> Callable[[Node], list[onnx.NodeProto]]:
    """Return a repair that keeps the node, and switches off the passes that the engine knows by these names."""

    def repair(node: Node) -> list[onnx.NodeProto]:
        marked = onnx.NodeProto()
        marked.CopyFrom(node.proto)
        marked.doc_string = _MARK + " ".join([*_passes_marked_on(node.proto), *names])
        return [marked]

    return repair


def disabled_passes(graph: ui.Graph) -> list[str]:
    """Return the names of the passes that repairs have switched off for this graph."""
    return sorted({name for node in graph.nodes() for name in _passes_marked_on(node)})


def _passes_marked_on(node: onnx.NodeProto) -> list[str]:
    if not node.doc_string.startswith(_MARK):
        return []
    return node.doc_string.removeprefix(_MARK).split()
