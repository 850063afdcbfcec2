"""Finds the nodes for which a backend refuses a piece, by offering it smaller models. No error's text is read."""

import bisect
from collections.abc import Hashable, Sequence
from dataclasses import replace

import onnx

from ultra_infer.contract.option import RuntimeOption
from ultra_infer.graph.cutting import needed_for, reads
from ultra_infer.graph.dataflow import Dataflow, NodeGroup
from ultra_infer.ir.graph import Graph
from ultra_infer.runtime.layout import Assignment
from ultra_infer.runtime.selection import REFUSALS
from ultra_infer.runtime.single_backend import load_assigned


class RefusalSearch:
    """Asks one backend which of a graph's nodes it loads."""

    def __init__(self, flow: Dataflow, assignment: Assignment, option: RuntimeOption) -> None:
        self._flow = flow
        self._assignment = assignment
        self._option = replace(option, program_cache=False, rebuild=True)

    def refused_nodes(self, groups: Sequence[NodeGroup]) -> list[onnx.NodeProto]:
        """Return at least one node that the backend refuses, given groups that it refuses together.

        That is the end of the shortest refused run from their start, and every node like it that is refused alone.
        """
        lengths = range(1, len(groups))
        index = bisect.bisect_left(lengths, True, key=lambda length: self._refuses(groups[:length]))
        culprit = groups[index]

        weight_node = self._refused_node_on_weights(culprit)
        if weight_node is not None:
            alike = [node for node in self._flow.constant_nodes if node.op_type == weight_node.op_type]
            return [node for node in alike if node is weight_node or self._refuses_node_on_weights(node)]

        refused = [culprit]
        if self._refuses([culprit]):
            alike_groups = [group for group in groups[index + 1 :] if _kind(group) == _kind(culprit)]
            refused += [group for group in alike_groups if self._refuses([group])]
        return [node for group in refused for node in group.nodes]

    def _refused_node_on_weights(self, group: NodeGroup) -> onnx.NodeProto | None:
        """Return the first refused node among those that compute the group's constant inputs."""
        read = [name for node in group.nodes for name in reads(node)]
        for node in needed_for(read, self._flow.constant_nodes):
            if self._refuses_node_on_weights(node):
                return node
        return None

    def _refuses_node_on_weights(self, node: onnx.NodeProto) -> bool:
        outputs = [name for name in node.output if self._flow.can_pass(name)]
        if node.op_type == "Constant" or not outputs:
            return False
        return self._refuses_graph(self._flow.cut([], outputs))

    def _refuses(self, groups: Sequence[NodeGroup]) -> bool:
        return self._refuses_graph(self._flow.cut(groups, self._flow.outputs_of(groups)))

    def _refuses_graph(self, graph: Graph) -> bool:
        try:
            load_assigned(self._assignment, graph, self._option).handle.close()
        except REFUSALS:
            return True
        return False


def _kind(group: NodeGroup) -> Hashable:
    return tuple((node.domain, node.op_type) for node in group.nodes)
