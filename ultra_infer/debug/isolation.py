"""Isolates a fault, by running parts of a graph on tensors from a trusted run.

A part that gets correct inputs and gives a wrong output must hold the fault, because no earlier node can be to blame.
"""

import bisect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from ultra_infer.base.bisection import shortest_failure
from ultra_infer.base.errors import UltraInferError
from ultra_infer.debug.error_metric import ErrorMetric
from ultra_infer.debug.records import Trace
from ultra_infer.debug.traceable_graph import NodeOutput, TraceableGraph, split_into_passes
from ultra_infer.graph.cutting import reads, with_renamed_inputs
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.node import Node
from ultra_infer.ir.tensor import Array, TensorInfo, looks_like_shape

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FailingPart:
    """A run of consecutive nodes, cut out as a model, that computes a wrong tensor from correct inputs."""

    graph: Graph
    inputs: dict[str, Array]
    wrong_tensor: NodeOutput
    error: float


class FaultIsolator:
    """Runs parts of the suspect graph. `expected` is a saved trace with every tensor of the trusted run.

    Nodes are numbered by their position in execution order, and a part from `start` to `end` includes both.
    """

    def __init__(self, suspect: TraceableGraph, expected: Trace, metric: ErrorMetric) -> None:
        self._suspect = suspect
        self._expected = expected
        self._metric = metric

    def measure_own_errors(self, memory_bytes: int) -> dict[str, float]:
        """Return the error of each tensor when its node gets the trusted run's inputs.

        Many nodes run in one model, in which each edge between them is cut: a node reads "NAME/given", a new input,
        in place of NAME. The outputs and the nodes keep their names. Nodes that cannot run this way are left out.
        """
        suspect = self._suspect
        stand_ins = {tensor.name: f"{tensor.name}/given" for tensor in suspect.tensors}
        disconnected_nodes = [with_renamed_inputs(node.proto, stand_ins) for node in suspect.nodes]

        sizes = {tensor.name: self._trusted_value(tensor).nbytes for tensor in suspect.tensors}
        inputs_by_tensor = {}
        bytes_by_tensor = {}
        for tensor in suspect.tensors:
            input_names = [name for name in reads(tensor.node.proto) if name in stand_ins]
            inputs_by_tensor[tensor.name] = input_names
            bytes_by_tensor[tensor.name] = sizes[tensor.name] + sum(sizes[name] for name in input_names)

        errors: dict[str, float] = {}
        for outputs in split_into_passes(suspect.tensors, bytes_by_tensor, memory_bytes):
            values = {}
            for tensor in outputs:
                for name in inputs_by_tensor[tensor.name]:
                    values[stand_ins[name]] = self._trusted_value(suspect.tensor_named(name))
            try:
                part = self._cut_part(outputs, values, nodes=disconnected_nodes, constant_shapes=True)
                results = suspect.run(part, values)
            except UltraInferError as error:
                logger.info("these nodes cannot be run apart: %s", error)
                continue
            errors.update(self._measure_errors(outputs, results))
        return errors

    def find_fusion_fault(self) -> FailingPart | None:
        """Return the smallest failing part, for a fault that shows only when the engine may fuse nodes.

        This bisects for the shortest run of nodes from the graph's start that fails, and then shrinks that.
        """

        def fails_up_to(end: int) -> bool:
            return self._try_part(0, end) is not None

        node_count = len(self._suspect.nodes)
        end = bisect.bisect_left(range(node_count), True, key=fails_up_to)
        if end == node_count:
            return None
        prefix = self._try_part(0, end)
        if prefix is None:
            return None
        return self.find_smallest_failing_part(prefix.wrong_tensor)

    def find_smallest_failing_part(self, wrong_tensor: NodeOutput) -> FailingPart | None:
        """Return the shortest run of nodes that ends at this tensor and computes it wrongly, or None if none does."""
        end = wrong_tensor.position
        return shortest_failure(end + 1, lambda length: self._try_part(end + 1 - length, end, wrong_tensor))

    def _try_part(self, start: int, end: int, only_output: NodeOutput | None = None) -> FailingPart | None:
        """Run the nodes from `start` to `end` on trusted inputs, and return them as a part if an output is wrong.

        Only the tensors that leave the part are outputs, so the engine is free to fuse its nodes.
        """
        outputs = self._tensors_leaving(start, end) if only_output is None else [only_output]
        values = self._trusted_inputs_of(start, end)
        if not outputs:
            return None

        # Some engines must know a shape when they compile. So a part that reads shapes, or that did not run, gets a
        # second try with the shapes as constants.
        for constant_shapes in (False, True):
            try:
                graph = self._cut_part(outputs, values, constant_shapes=constant_shapes)
                errors = self._measure_errors(outputs, self._suspect.run(graph, values))
            except UltraInferError as error:
                logger.debug("nodes %d to %d cannot be run apart: %s", start, end, error)
                continue
            for tensor in outputs:
                if errors[tensor.name] > self._metric.tolerance:
                    available = self._suspect.inputs | values
                    inputs = {info.name: available[info.name] for info in graph.inputs}
                    return FailingPart(graph, inputs, tensor, errors[tensor.name])
            if not any(looks_like_shape(array) for array in values.values()):
                break
        return None

    def _tensors_leaving(self, start: int, end: int) -> list[NodeOutput]:
        """Return the tensors that the part computes, and that a later node reads or the model outputs."""
        suspect = self._suspect
        needed_later = _read_by(suspect.nodes[end + 1 :]) | {info.name for info in suspect.graph.outputs}
        return [tensor for tensor in suspect.tensors if start <= tensor.position <= end and tensor.name in needed_later]

    def _trusted_inputs_of(self, start: int, end: int) -> dict[str, Array]:
        """Return the trusted values of the tensors that the part reads from earlier nodes."""
        needed = _read_by(self._suspect.nodes[start : end + 1])
        return {
            tensor.name: self._trusted_value(tensor)
            for tensor in self._suspect.tensors
            if tensor.position < start and tensor.name in needed
        }

    def _trusted_value(self, tensor: NodeOutput) -> Array:
        """Return a tensor from the trusted run in its own type. The trace's files widen bfloat16 and the like."""
        array = self._expected.array(tensor.name)
        if tensor.dtype is None:
            return array
        return array.astype(tensor.dtype, copy=False)

    def _cut_part(
        self,
        outputs: Sequence[NodeOutput],
        values: Mapping[str, Array],
        *,
        nodes: Sequence[onnx.NodeProto] | None = None,
        constant_shapes: bool,
    ) -> Graph:
        """Return a model that computes `outputs` from `values`. With `constant_shapes`, shapes are not inputs."""
        constants = {}
        inputs = []
        for name, array in values.items():
            if constant_shapes and looks_like_shape(array):
                constants[name] = array
            else:
                inputs.append(TensorInfo(name, array.shape, array.dtype))
        return self._suspect.cut_to_outputs(outputs, nodes=nodes, inputs=inputs, constants=constants)

    def _measure_errors(self, outputs: Sequence[NodeOutput], results: Sequence[Array]) -> dict[str, float]:
        return {
            tensor.name: self._metric.error(result, self._expected.array(tensor.name))
            for tensor, result in zip(outputs, results, strict=True)
        }


def _read_by(nodes: Sequence[Node]) -> set[str]:
    return {name for node in nodes for name in reads(node.proto)}
