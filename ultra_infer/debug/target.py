"""One graph of a deployment with its inputs, and running parts of it."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ultra_infer.base.errors import AccuracyWarning, ConfigError, UnsupportedError
from ultra_infer.contract.option import RuntimeOption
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


@dataclass(frozen=True)
class Place:
    """A tensor that a node computes."""

    name: str
    node: Node
    position: int
    """Of the node, in execution order."""
    dtype: np.dtype[Any] | None
    """None after an operator that ONNX does not define."""


class Target:
    """Loading it settles the backend, and gives that backend's warnings once."""

    def __init__(self, option: RuntimeOption, inputs: Mapping[str, Any]) -> None:
        option = option.snapshot()
        if option.model_format != ".onnx":
            raise UnsupportedError(f"only an ONNX model can be looked into, and {option.model!s} is not one")
        self.graph = inline_functions(option.graph())
        self.inputs = InputChecker(self.graph.inputs, option.shapes)(inputs)
        self.digest = option.graph().digest
        with Runtime(option, trial=self.inputs) as runtime:
            self.option = dataclasses.replace(option, model=None, backend=runtime.backend_name)
            self.precision = runtime.precision
        self.candidate = candidate(str(self.option.backend), self.option)
        self.nodes = Scope(self.graph).nodes
        self.places = [
            Place(name, node, position, np.dtype(dtype) if (dtype := node.output_dtype(index)) else None)
            for position, node in enumerate(self.nodes)
            for index, name in enumerate(node.proto.output)
            if name and not _is_a_weight(node) and _may_be_a_tensor(node.type_of(name))
        ]

    def run(self, part: Graph, values: Mapping[str, Array] | None = None) -> list[Array]:
        """`values` are the inputs of the part that the whole does not have."""
        known = {**self.inputs, **(values or {})}
        feed = {info.name: known[info.name] for info in part.inputs}
        shapes = {name: allowed for name, allowed in self.option.shapes.items() if name in feed}
        option = dataclasses.replace(self.option, model=part, shapes=shapes, program_cache=False)
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning), Runtime(option) as runtime:
            return runtime.infer(feed)

    def exposing(self, places: Sequence[Place], nodes: Sequence[onnx.NodeProto] | None = None, **more: Any) -> Graph:
        """A part whose outputs are `places`. One of a type that is unknown, or cannot be passed, comes as float32."""
        nodes, outputs = list(self.graph.model.graph.node if nodes is None else nodes), []
        for place in places:
            if place.dtype is not None and place.dtype.name in self.candidate.support.dtypes:
                outputs.append(TensorInfo(place.name, None, place.dtype))
            else:
                outputs.append(TensorInfo(f"{place.name}/traced", None, np.float32))
                nodes.append(onnx.helper.make_node("Cast", [place.name], [outputs[-1].name], to=onnx.TensorProto.FLOAT))
        return cut(self.graph, outputs, nodes=nodes, **more)

    def shapes(self, places: Sequence[Place]) -> dict[str, tuple[int, ...]]:
        """Those that depend on the inputs take one run, which keeps no tensor."""
        found, unknown = {}, []
        for place in places:
            known = place.node.type_of(place.name)
            if known and known.tensor_type.HasField("shape") and all(d.dim_value for d in known.tensor_type.shape.dim):
                found[place.name] = tuple(dim.dim_value for dim in known.tensor_type.shape.dim)
            else:
                unknown.append(place.name)
        if unknown:
            asking = [onnx.helper.make_node("Shape", [name], [f"{name}/shape"]) for name in unknown]
            outputs = [TensorInfo(node.output[0], (-1,), np.int64) for node in asking]
            results = self.run(cut(self.graph, outputs, nodes=[*self.graph.model.graph.node, *asking]))
            found.update(zip(unknown, (tuple(shape.tolist()) for shape in results), strict=True))
        return found


def _is_a_weight(node: Node) -> bool:
    """Or only a weight in the form that its reader wants."""
    if node.op_type not in ("Cast", "DequantizeLinear", "Transpose") or node.is_result():
        return node.op_type == "Constant"
    return node.stored_type(0) is not None or ((maker := node.producer(0)) is not None and _is_a_weight(maker))


def _may_be_a_tensor(known: onnx.TypeProto | None) -> bool:
    return known is None or known.HasField("tensor_type")


def within(budget: int, places: Sequence[Place], sizes: Mapping[str, int]) -> Iterator[list[Place]]:
    """In order, in groups whose bytes fit the budget. One node's outputs stay together."""
    if budget < 1:
        raise ConfigError(f"the memory budget must be above zero, got {budget}")
    group: list[Place] = []
    total = 0
    for place in places:
        if group and total + sizes[place.name] > budget and place.position != group[-1].position:
            yield group
            group, total = [], 0
        group.append(place)
        total += sizes[place.name]
    if group:
        yield group
