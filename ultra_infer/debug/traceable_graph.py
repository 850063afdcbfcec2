"""A graph with its inputs and its backend, set up so that any of its intermediate tensors can be computed.

An engine returns only a model's outputs. So a tensor is traced by running a copy of the model that has it as an output.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ultra_infer.base.accuracy_warnings import collecting_accuracy_warnings
from ultra_infer.base.errors import ConfigError, UnsupportedError
from ultra_infer.contract.option import VERIFY_OFF, RuntimeOption
from ultra_infer.graph import inline_functions
from ultra_infer.graph.cutting import cut
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.node import Node
from ultra_infer.ir.scope import Scope
from ultra_infer.ir.tensor import Array, TensorInfo
from ultra_infer.runtime.inputs import InputChecker
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.runtime.selection import candidate

DEFAULT_MEMORY_BYTES = 2**30

_WEIGHT_CONVERSIONS = ("Cast", "DequantizeLinear", "Transpose")
"""Applied to a weight, these operators only put it into the form that its reader wants."""


@dataclass(frozen=True)
class NodeOutput:
    """A tensor that a node computes."""

    name: str
    node: Node
    position: int
    """The node's index in execution order."""
    dtype: np.dtype[Any] | None
    """This is None where the type cannot be inferred, as after an operator that ONNX does not define."""


class TraceableGraph:
    """One graph, the inputs to run it on, and the backend that runs it and any part of it.

    The whole graph is loaded once at the start. That settles which backend is used, and gives that backend's
    warnings once, so they are silenced for the parts.
    """

    def __init__(self, option: RuntimeOption, inputs: Mapping[str, Any]) -> None:
        # A repair would hide the very fault that is being looked for.
        option = dataclasses.replace(option.snapshot(), verify=VERIFY_OFF)
        if option.model_format != ".onnx":
            raise UnsupportedError(f"only an ONNX model can be looked into, and {option.model!s} is not one")
        self.graph = inline_functions(option.graph())
        check_inputs = InputChecker(self.graph.inputs, option.shapes)
        self.inputs = check_inputs(inputs)
        self.digest = option.graph().digest

        with Runtime(option, trial=self.inputs) as runtime:
            self.option = dataclasses.replace(runtime.loaded_backend.layout.pin(option), model=None)
            self.precision = runtime.precision
        self.backend = candidate(str(self.option.backend), self.option)

        self.nodes = Scope(self.graph).nodes
        self.tensors = _traceable_tensors(self.nodes)
        """Every tensor that can be traced, in execution order."""
        self._tensors_by_name = {tensor.name: tensor for tensor in self.tensors}

    def tensor_named(self, name: str) -> NodeOutput:
        """Return the entry of `tensors` that has this name."""
        return self._tensors_by_name[name]

    def run(self, part: Graph, values: Mapping[str, Array] | None = None) -> list[Array]:
        """Load and run the graph or a part of it. `values` are the part's inputs that the whole graph does not have."""
        available = {**self.inputs, **(values or {})}
        feed = {info.name: available[info.name] for info in part.inputs}
        shapes = {name: allowed for name, allowed in self.option.shapes.items() if name in feed}
        option = dataclasses.replace(self.option, model=part, shapes=shapes, program_cache=False)
        with collecting_accuracy_warnings(), Runtime(option) as runtime:
            return runtime.infer(feed)

    def cut_to_outputs(
        self,
        tensors: Sequence[NodeOutput],
        *,
        nodes: Sequence[onnx.NodeProto] | None = None,
        inputs: Sequence[TensorInfo] = (),
        constants: Mapping[str, Array] | None = None,
    ) -> Graph:
        """Return the part of the graph that has `tensors` as its outputs.

        A tensor whose type is unknown, or is one that the backend cannot return, is cast to float32. `nodes` replace
        the graph's own. The tensors in `inputs` and `constants` are supplied, and not computed.
        """
        part_nodes = list(self.graph.model.graph.node if nodes is None else nodes)
        outputs = []
        for tensor in tensors:
            if tensor.dtype is not None and tensor.dtype.name in self.backend.support.dtypes:
                outputs.append(TensorInfo(tensor.name, None, tensor.dtype))
            else:
                cast_name = f"{tensor.name}/traced"
                part_nodes.append(onnx.helper.make_node("Cast", [tensor.name], [cast_name], to=onnx.TensorProto.FLOAT))
                outputs.append(TensorInfo(cast_name, None, np.float32))
        return cut(self.graph, outputs, inputs, nodes=part_nodes, stored=constants)

    def find_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of every traceable tensor and every input, by name."""
        shapes = {}
        dynamic_names = []
        for tensor in self.tensors:
            shape = _static_shape(tensor)
            if shape is None:
                dynamic_names.append(tensor.name)
            else:
                shapes[tensor.name] = shape
        if dynamic_names:
            shapes.update(self._run_for_shapes(dynamic_names))
        for name, array in self.inputs.items():
            shapes[name] = array.shape
        return shapes

    def _run_for_shapes(self, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
        """Find the shapes that depend on the inputs, with one run that outputs only shapes and so keeps no tensor."""
        shape_nodes = [onnx.helper.make_node("Shape", [name], [f"{name}/shape"]) for name in names]
        outputs = [TensorInfo(node.output[0], (-1,), np.int64) for node in shape_nodes]
        part = cut(self.graph, outputs, nodes=[*self.graph.model.graph.node, *shape_nodes])
        return {name: tuple(shape.tolist()) for name, shape in zip(names, self.run(part), strict=True)}


def split_into_passes(
    tensors: Sequence[NodeOutput], sizes: Mapping[str, int], memory_bytes: int
) -> list[list[NodeOutput]]:
    """Split tensors, in order, into groups that each fit in memory. `sizes` has the bytes that each one takes.

    One node's outputs stay together, and a tensor that is too large by itself still gets a group.
    """
    budget = memory_bytes // 2  # The engine holds a copy of each tensor too.
    if budget < 1:
        raise ConfigError(f"the memory budget must be at least 2 bytes, got {memory_bytes}")
    groups = []
    group: list[NodeOutput] = []
    group_bytes = 0
    for tensor in tensors:
        would_overflow = group_bytes + sizes[tensor.name] > budget
        if group and would_overflow and tensor.position != group[-1].position:
            groups.append(group)
            group = []
            group_bytes = 0
        group.append(tensor)
        group_bytes += sizes[tensor.name]
    if group:
        groups.append(group)
    return groups


def _traceable_tensors(nodes: Sequence[Node]) -> list[NodeOutput]:
    """Return the nodes' outputs, except for weights and for values that are not tensors, such as sequences."""
    tensors = []
    for position, node in enumerate(nodes):
        for index, name in enumerate(node.proto.output):
            if name and not _yields_weight(node) and _may_be_tensor(node.type_of(name)):
                dtype_name = node.output_dtype(index)
                dtype = np.dtype(dtype_name) if dtype_name else None
                tensors.append(NodeOutput(name, node, position, dtype))
    return tensors


def _yields_weight(node: Node) -> bool:
    """Say whether a node is a constant, or only converts a weight for another node to read."""
    if node.op_type == "Constant":
        return True
    if node.op_type not in _WEIGHT_CONVERSIONS or node.is_result():
        return False
    if node.stored_type(0) is not None:
        return True
    producer = node.producer(0)
    return producer is not None and _yields_weight(producer)


def _may_be_tensor(inferred_type: onnx.TypeProto | None) -> bool:
    return inferred_type is None or inferred_type.HasField("tensor_type")


def _static_shape(tensor: NodeOutput) -> tuple[int, ...] | None:
    """Return a tensor's shape if shape inference knows all of its sizes, and else None."""
    inferred_type = tensor.node.type_of(tensor.name)
    if inferred_type is None or not inferred_type.tensor_type.HasField("shape"):
        return None
    shape = tuple(dim.dim_value for dim in inferred_type.tensor_type.shape.dim)
    if 0 in shape:  # A dimension that has no number reads as 0.
        return None
    return shape
