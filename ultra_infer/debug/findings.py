"""What a comparison finds, and making one of two saved traces."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.debug.records import INPUTS, Trace, TracedTensor
from ultra_infer.ir.arrays import read_arrays
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.runtime.agreement import TOLERANCES, relative_error

_JUMP = 10
"""A node whose error is this many times that of its inputs has made most of it."""


@dataclass(frozen=True)
class Layer:
    node: str
    op_type: str
    output: str
    error: float
    """With what the nodes before it have added."""
    own_error: float | None
    """When it is given the other side's inputs. None if that was not run."""
    verdict: str
    """agrees, causes or inherits."""


@dataclass(frozen=True)
class Divergence:
    node: str
    op_type: str
    output: str
    error: float
    kind: str
    """node: it is wrong by itself. fusion: only together with `nodes`. drift: small errors add up here."""
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Diff:
    backend: str
    """With its precision."""
    against: str
    tolerance: float
    output_error: float
    first_divergence: Divergence | None
    layers: list[Layer]
    reproducer: Path | None = None
    """A model that shows the fault. Its inputs and the expected outputs are beside it."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        sides, found = f"{self.backend} against {self.against}", self.first_divergence
        outputs = f"The outputs differ by {self.output_error:.1e}; the tolerance is {self.tolerance:g}."
        if found is None:
            return f"{sides}: no divergence. {outputs}"
        what = {
            "node": "causes an error",
            "fusion": f"is right alone, but run in one piece with {', '.join(found.nodes[:-1][-8:])} it has an error",
            "drift": "is where small errors have added up to one",
        }[found.kind]
        node = f"the node {found.node!r} ({found.op_type})"
        return f"{sides}: {node} {what} of {found.error:.1e} in {found.output!r}. {outputs}"


@dataclass(frozen=True)
class Measure:
    """Floats may differ by `tolerance`. Where both sides are in full precision, other values may not differ at all."""

    tolerance: float

    @classmethod
    def suiting(cls, *precisions: str, tolerance: float | None = None) -> "Measure":
        if tolerance is not None and not tolerance > 0:
            raise ConfigError(f"the tolerance must be above zero, got {tolerance}")
        return cls(tolerance or max(TOLERANCES.get(precision, TOLERANCES["fp16"]) for precision in precisions))

    def error(self, got: Array, expected: Array) -> float:
        error = relative_error([got], [expected])
        exact = self.tolerance <= TOLERANCES["fp32"] and dtype_kind(expected.dtype) != "float"
        return max(error, 2 * self.tolerance) if exact and error else error


def judge_layers(
    tensors: Sequence[TracedTensor], errors: Mapping[str, float], own: Mapping[str, float], tolerance: float
) -> list[Layer]:
    layers = []
    for tensor in tensors:
        error, alone = errors[tensor.name], own.get(tensor.name)
        before = max((errors.get(name, 0.0) for name in tensor.inputs), default=0.0)
        # A node can magnify what it is given. Once it has been seen to be right alone, only exact inputs convict it.
        jumps = error > tolerance >= before and (error > _JUMP * before if alone is None else not before)
        verdict = "causes" if jumps or (alone or 0) > tolerance else "inherits" if error > tolerance else "agrees"
        layers.append(Layer(tensor.node, tensor.op_type, tensor.name, error, alone, verdict))
    return layers


def first_cause(layers: Sequence[Layer], outputs_differ: bool) -> Divergence | None:
    for verdict, kind in (("causes", "node"), ("inherits", "drift")):
        layer = next((layer for layer in layers if layer.verdict == verdict), None)
        if layer and (kind == "node" or outputs_differ):
            error = layer.own_error if kind == "node" and layer.own_error else layer.error
            return Divergence(layer.node, layer.op_type, layer.output, max(error, layer.error), kind, (layer.node,))
    return None


def diff_traces(
    folder: str | os.PathLike[str], against: str | os.PathLike[str], *, tolerance: float | None = None
) -> Diff:
    """Compares the tensors that two saved traces of one model and one input share. Neither engine is needed."""
    got, expected = Trace.load(folder), Trace.load(against)
    measure = Measure.suiting(got.precision, expected.precision, tolerance=tolerance)
    one, other = (read_arrays(Path(side) / INPUTS) for side in (folder, against))
    if one.keys() != other.keys() or any(measure.error(one[name], other[name]) > measure.tolerance for name in one):
        raise InputError(f"the traces are of different inputs. Make one of them again from {Path(folder) / INPUTS}.")
    names = {tensor.name for tensor in expected.tensors}
    shared = [tensor for tensor in got.tensors if tensor.name in names]
    if not shared:
        raise InputError(f"{folder} and {against} have no tensor in common")
    errors = {tensor.name: measure.error(got.array(tensor.name), expected.array(tensor.name)) for tensor in shared}
    read = {name for tensor in shared for name in tensor.inputs}
    output_error = max(error for name, error in errors.items() if name not in read)
    layers = judge_layers(shared, errors, {}, measure.tolerance)
    sides = (f"{side.backend} {side.precision}" for side in (got, expected))
    return Diff(
        next(sides),
        next(sides),
        measure.tolerance,
        output_error,
        first_cause(layers, output_error > measure.tolerance),
        layers,
    )
