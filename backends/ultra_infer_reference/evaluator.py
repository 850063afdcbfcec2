"""`Evaluator` runs a graph node by node.

A node is computed by the model's own function of that name, or else by a function in `operators`, or else by
`onnx.reference`. Subgraphs and functions get evaluators of their own, so the same choice holds inside them.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import NDArray

from ultra_infer_reference import engine
from ultra_infer_reference.attributes import bind_function, read_attributes, read_initialisers
from ultra_infer_reference.operators import find_operator

_Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]
"""A model's own functions, by domain, name and overload."""


@dataclass(frozen=True)
class _Step:
    """One node, ready to run."""

    label: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    compute: Callable[..., Any]
    subgraphs: Mapping[str, "Evaluator"]

    def names_read(self) -> set[str]:
        """Return the names of the node's inputs, and of the values that its subgraphs take from around them."""
        return set(self.inputs).union(*(subgraph.outer_names for subgraph in self.subgraphs.values()))

    def run(self, values: dict[str, Any]) -> None:
        """Compute the node from `values`, and add its outputs to them."""
        inputs = [values[name] if name else None for name in self.inputs]
        bodies = {name: _Closure(subgraph, values) for name, subgraph in self.subgraphs.items()}
        try:
            results = self.compute(*inputs, **bodies)
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise RuntimeError(f"{self.label}: {error}") from error
        for name, result in zip(self.outputs, results if isinstance(results, tuple) else (results,), strict=False):
            # NumPy gives a scalar in place of an array without axes.
            values[name] = np.asarray(result) if np.isscalar(result) or isinstance(result, np.generic) else result


class Evaluator:
    """Runs one graph: a model's, a subgraph, or the body of a function."""

    def __init__(self, graph: onnx.GraphProto, opsets: Mapping[str, int], functions: _Functions) -> None:
        self.input_names = [value.name for value in graph.input]
        self.output_types = [onnx.TypeProto.FromString(value.type.SerializeToString()) for value in graph.output]
        self._output_names = [value.name for value in graph.output]
        self._initialisers = read_initialisers(graph)
        self._steps = [_prepare(node, opsets, functions) for node in graph.node]

        last_readers = {name: index for index, step in enumerate(self._steps) for name in step.names_read()}
        self._last_read_by: list[list[str]] = [[] for _ in self._steps]
        for name in last_readers.keys() - self._output_names:
            self._last_read_by[last_readers[name]].append(name)

        own_names = {"", *self.input_names, *self._initialisers}.union(*(step.outputs for step in self._steps))
        self.outer_names = {*last_readers, *self._output_names} - own_names

    @classmethod
    def for_model(cls, model: onnx.ModelProto) -> Self:
        """Return an evaluator for a model's main graph."""
        functions = {(function.domain, function.name, function.overload): function for function in model.functions}
        return cls(model.graph, _versions(model.opset_import), functions)

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Return the graph's outputs. They may be views of the inputs or of stored tensors."""
        values = {**self._initialisers, **inputs}
        for step, finished in zip(self._steps, self._last_read_by, strict=True):
            step.run(values)
            for name in finished:
                values.pop(name, None)
        return [values[name] for name in self._output_names]


@dataclass(frozen=True)
class _Closure:
    """A subgraph with the values around it. This is the `Body` that a control-flow operator calls."""

    subgraph: Evaluator
    outer_values: Mapping[str, Any]

    def __call__(self, *inputs: Any) -> list[Any]:
        captured = {name: self.outer_values[name] for name in self.subgraph.outer_names}
        return self.subgraph.run(captured | dict(zip(self.subgraph.input_names, inputs, strict=False)))

    def empty_outputs(self, first: int) -> list[NDArray[Any]]:
        """Return the outputs from this one on, each stacked no times. An axis of unknown length is empty too."""
        results = []
        for output_type in self.subgraph.output_types[first:]:
            tensor = output_type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
            results.append(np.empty([0, *(axis.dim_value for axis in tensor.shape.dim)], dtype))
        return results


def _versions(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(spelling: str) -> str:
    """Return a domain's name, which is empty for both spellings of the standard one."""
    return "" if spelling == "ai.onnx" else spelling


def _prepare(node: onnx.NodeProto, opsets: Mapping[str, int], functions: _Functions) -> _Step:
    label = f"{node.op_type} node {node.name or ', '.join(node.output)!r}"
    function = functions.get((node.domain, node.op_type, node.overload))
    domain = _domain(node.domain)
    operator = find_operator(node.op_type, opsets.get(domain, 0), domain)
    subgraphs = {}
    if function is not None:
        body = Evaluator(bind_function(function, node), {**opsets, **_versions(function.opset_import)}, functions)
        compute: Callable[..., Any] = functools.partial(_call_function, body)
    elif operator is not None:
        attributes = read_attributes(node, opsets[domain], domain)
        for name in [name for name, value in attributes.items() if isinstance(value, onnx.GraphProto)]:
            subgraphs[name] = Evaluator(attributes.pop(name), opsets, functions)
        if "output_count" in _parameters(operator):
            attributes["output_count"] = _count_outputs(node)
        compute = functools.partial(operator, **attributes)
    else:
        compute = engine.load_node(node, opsets)
    return _Step(label, list(node.input), list(node.output), compute, subgraphs)


def _count_outputs(node: onnx.NodeProto) -> int:
    """Empty names at the end stand for outputs that are not wanted."""
    return max((index + 1 for index, name in enumerate(node.output) if name), default=1)


@functools.cache
def _parameters(operator: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(operator).parameters)


def _call_function(body: Evaluator, *inputs: Any) -> tuple[Any, ...]:
    absent = dict.fromkeys(body.input_names)
    return tuple(body.run(absent | dict(zip(body.input_names, inputs, strict=False))))
