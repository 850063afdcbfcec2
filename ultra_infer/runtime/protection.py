"""Keeping a graph away from what its engine gets wrong, and from what it lacks."""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence

import onnx

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.contract.defects import Defect
from ultra_infer.graph import expand, inline_functions, lower_opset, nodes_of, replace_nodes
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.node import Node

logger = logging.getLogger(__name__)

_OLDEST_OPSET = 21
"""Steps below this one changed too much to be taken by changing the stamp."""


def apply_defects(graph: Graph, defects: Sequence[Defect]) -> tuple[Graph, list[str]]:
    """The repaired graph, and a message for each rule that warns. Raises for a node that is refused."""
    rules: defaultdict[str, list[Defect]] = defaultdict(list)
    for operator in {node.op_type for node in graph.nodes()} if defects else ():
        if found := _rules_for(operator, defects):
            rules[operator] = found
    if not rules:
        return graph, []
    warned: dict[Defect, list[str]] = {}
    made_by: dict[str, tuple[Defect, ...]] = {}  # A repair's nodes are judged too, by every rule but its own.

    def judge(node: Node) -> Sequence[onnx.NodeProto] | None:
        if node.op_type not in rules:
            rules[node.op_type] = _rules_for(node.op_type, defects)
        if not rules[node.op_type]:
            return None
        applied = made_by.get(node.stem, ()) if made_by else ()
        matched = [rule for rule in rules[node.op_type] if rule not in applied and _matches(rule, node)]
        for rule in matched:
            if rule.repair and (nodes := rule.repair(node)) is not None:
                logger.info("repaired the node %s: %s", node, rule.reason)
                made_by.update({name: (*applied, rule) for new in nodes for name in new.output})
                return nodes
        for rule in matched:
            if not rule.warn:
                raise UnsupportedError(f"it would get the node {node} wrong: {rule.reason}. Use another backend.")
            warned.setdefault(rule, []).append(str(node))
        return None

    current = inlined = inline_functions(graph)
    while True:
        warned.clear()
        current, before = replace_nodes(current, judge), current
        if current is before:
            return graph if current is inlined else current, [_warning(rule, nodes) for rule, nodes in warned.items()]


def work_around(graph: Graph, complaint: str) -> Graph | None:
    """The graph without the operators that an engine's error names, or None if nothing can be done about them.

    A function operator is spelt out. Any other gets its previous version, for which the engine may have a kernel.
    """
    words = set(re.findall(r"[A-Za-z][A-Za-z0-9]*", complaint))
    inlined = inline_functions(graph)
    expanded = replace_nodes(inlined, lambda node: expand(node) if node.op_type in words else None)
    if expanded is not inlined:
        return expanded
    named = [node.schema for node in nodes_of(inlined) if node.op_type in words and not node.domain]
    newest = max((schema.since_version for schema in named if schema), default=0)
    if newest > _OLDEST_OPSET:
        with contextlib.suppress(UnsupportedError):
            return lower_opset(inlined, newest - 1)
    return None if inlined is graph else inlined


def _rules_for(operator: str, defects: Sequence[Defect]) -> list[Defect]:
    return [rule for rule in defects if rule.operator == "*" or operator in rule.operator.split()]


def _matches(rule: Defect, node: Node) -> bool:
    """An operator of another domain may share a standard one's name, and nothing else."""
    return (rule.operator == "*" or not node.domain or node.schema is not None) and bool(
        not rule.when or rule.when(node)
    )


def _warning(rule: Defect, nodes: Sequence[str]) -> str:
    more = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
    return f"may differ from ONNX at the node {nodes[0]}{more}: {rule.reason}"
