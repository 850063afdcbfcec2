"""`Dataflow`, which knows where a graph can be taken apart, and cuts any of its nodes out as a model."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx

from ultra_infer.graph.cutting import cut, needed_for, node_and_nested_nodes, reads
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.scope import Scope
from ultra_infer.ir.tensor import DYNAMIC, Array, TensorInfo

_RANDOM_OPERATOR_PREFIXES = ("Random", "Bernoulli", "Multinomial")
_DROPOUT_TRAINING_MODE = 2
"""The position of the input that makes a Dropout random."""


@dataclass(frozen=True, eq=False)
class NodeGroup:
    """Nodes that must stay in one model, because a value between them could not pass from one model to another.

    Nearly every group is a single node.
    """

    nodes: tuple[onnx.NodeProto, ...]
    reads: tuple[str, ...]
    """The graph's inputs and the other groups' tensors that the nodes read."""
    writes: tuple[str, ...]


class Dataflow:
    """The nodes of a graph that has no functions, sorted into those that vary from run to run and those that do not.

    With `dtypes`, only tensors of those types may pass between models. The nodes that compute the tensors named in
    `not_copied` count as varying, even if they depend on weights alone.
    """

    def __init__(self, graph: Graph, dtypes: Collection[str] | None = None, not_copied: Collection[str] = ()) -> None:
        self.graph = graph
        self._dtypes = dtypes
        self.outputs = [info.name for info in graph.outputs]
        self.infos = inferred_tensors(graph) | {info.name: info for info in (*graph.inputs, *graph.outputs)}
        """The tensors whose element type is known."""
        self.nodes: list[onnx.NodeProto] = []
        """The nodes whose results vary, in execution order. Each belongs in exactly one model."""
        self.constant_nodes: list[onnx.NodeProto] = []
        """The nodes that depend on weights alone. Each is copied into every model that needs it."""
        self.varying = {info.name for info in graph.inputs}
        """The graph's inputs, and the outputs of `nodes`."""

        for node in needed_for(self.outputs, graph.model.graph.node):
            is_placed = any(name in not_copied for name in node.output)
            if is_placed or self.varying.intersection(reads(node)) or self.is_random(node):
                self.varying.update(name for name in node.output if name)
                self.nodes.append(node)
            else:
                self.constant_nodes.append(node)

        self.last_reader = {name: index for index, node in enumerate(self.nodes) for name in reads(node)}
        """For each tensor, the index in `nodes` of the last node that reads it."""

    @cached_property
    def groups(self) -> list[NodeGroup]:
        """All of `nodes`, in their order, in the smallest groups between which only usable tensors pass."""
        groups = []
        start = 0
        end = 0
        for index, node in enumerate(self.nodes):
            for name in node.output:
                if name and not self.can_pass(name):
                    end = max(end, self.last_reader.get(name, index))
            if index >= end:
                groups.append(self._group(self.nodes[start : index + 1]))
                start = index + 1
        return groups

    def is_random(self, node: onnx.NodeProto) -> bool:
        """Return whether a node, or one in its subgraphs, may draw random numbers."""
        return any(
            inner.op_type.startswith(_RANDOM_OPERATOR_PREFIXES) or self._may_drop_out(inner)
            for inner in node_and_nested_nodes(node)
        )

    def can_pass(self, name: str) -> bool:
        """Return whether a value can be the output of one model and the input of another."""
        info = self.infos.get(name)
        return info is not None and (self._dtypes is None or info.dtype.name in self._dtypes)

    def inputs_of(self, groups: Sequence[NodeGroup]) -> list[str]:
        """Return the tensors that these groups read from the graph's inputs and from other groups."""
        written = {name for group in groups for name in group.writes}
        return list(dict.fromkeys(name for group in groups for name in group.reads if name not in written))

    def outputs_of(self, groups: Sequence[NodeGroup]) -> list[str]:
        """Return the tensors of these groups that another group reads, or that the graph outputs."""
        inside = set(groups)
        wanted = {name for group in self.groups if group not in inside for name in group.reads}
        wanted.update(self.outputs)
        return [name for group in groups for name in group.writes if name in wanted]

    def cut(
        self,
        groups: Sequence[NodeGroup],
        outputs: Iterable[str],
        *,
        infos: Mapping[str, TensorInfo] | None = None,
        stored: Mapping[str, Array] | None = None,
    ) -> Graph:
        """Return a model that computes `outputs` with these groups.

        `infos` declares some of its inputs otherwise than they were inferred. Those in `stored` become weights.
        """
        declared = {**self.infos, **(infos or {})}
        stored = stored or {}
        own_inputs = {info.name for info in self.graph.inputs} - (infos or {}).keys()
        inputs = [name for name in self.inputs_of(groups) if name not in own_inputs and name not in stored]
        part = cut(
            self.graph,
            outputs=[self.infos[name] for name in outputs],
            inputs=[declared[name] for name in inputs],
            nodes=[*self.constant_nodes, *(node for group in groups for node in group.nodes)],
            stored=stored,
        )
        self._keep_types_of_custom_operators(part.model.graph)
        return part

    def _may_drop_out(self, node: onnx.NodeProto) -> bool:
        if node.op_type != "Dropout" or not any(node.input[_DROPOUT_TRAINING_MODE:]):
            return False
        is_training = self._scope.constant(node.input[_DROPOUT_TRAINING_MODE])
        return is_training is None or bool(is_training)

    @cached_property
    def _scope(self) -> Scope:
        return Scope(self.graph)

    def _group(self, nodes: Sequence[onnx.NodeProto]) -> NodeGroup:
        writes = [name for node in nodes for name in node.output if name]
        read = dict.fromkeys(name for node in nodes for name in reads(node) if name in self.varying)
        return NodeGroup(tuple(nodes), tuple(name for name in read if name not in writes), tuple(writes))

    def _keep_types_of_custom_operators(self, body: onnx.GraphProto) -> None:
        """Copy the types that the graph declares and that inference could not work out again."""
        names = {name for node in body.node if node.domain for name in node.output}
        names -= {value.name for value in body.output}
        body.value_info.extend(value for value in self.graph.model.graph.value_info if value.name in names)


def inferred_tensors(graph: Graph) -> dict[str, TensorInfo]:
    """Return the nodes' outputs whose element type can be inferred, with as much of the shape as is known."""
    infos = {}
    for node in Scope(graph).nodes:
        for name in node.proto.output:
            value_type = node.type_of(name)
            if value_type is None or not value_type.tensor_type.elem_type:
                continue
            tensor = value_type.tensor_type
            shape = None
            if tensor.HasField("shape"):
                shape = [dim.dim_value if dim.HasField("dim_value") else DYNAMIC for dim in tensor.shape.dim]
            infos[name] = TensorInfo(name, shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return infos


def first_output(node: onnx.NodeProto) -> str:
    """Return the name of a node's first output. It identifies the node in the graph, and in every part of it."""
    return next((name for name in node.output if name), "")


def node_name(node: onnx.NodeProto) -> str:
    """Return a node's name. A node without one goes by its first output."""
    return node.name or first_output(node)


def describe_nodes(nodes: Sequence[onnx.NodeProto], limit: int = 5) -> str:
    """Return words for a message, such as "the nodes 'a' (Neg), 'b' (Sigmoid)". At most `limit` are named."""
    listed = ", ".join(f"{node_name(node)!r} ({node.op_type})" for node in nodes[:limit])
    if len(nodes) == 1:
        return f"the node {listed}"
    more = f" and {len(nodes) - limit} more" if len(nodes) > limit else ""
    return f"the nodes {listed}{more}"
