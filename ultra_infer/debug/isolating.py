"""Running parts of a graph on the other side's tensors, so that nothing before them is to blame."""

import bisect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx

from ultra_infer.base.errors import UltraInferError
from ultra_infer.debug.findings import Measure
from ultra_infer.debug.records import Trace
from ultra_infer.debug.target import Place, Target, within
from ultra_infer.graph.cutting import reading, reads
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array, TensorInfo, dtype_kind

logger = logging.getLogger(__name__)

_SHAPE_SIZE = 64
"""An integer tensor no larger than this is taken to be a shape, which some engines must know when they compile."""


@dataclass(frozen=True)
class Piece:
    """Consecutive nodes, as a model, that give a wrong tensor from right ones."""

    graph: Graph
    inputs: dict[str, Array]
    wrong: Place
    error: float


class Bench:
    """`expected` has every tensor of the other side."""

    def __init__(self, target: Target, expected: Trace, measure: Measure) -> None:
        self._target, self._expected, self._measure = target, expected, measure
        self._places = {place.name: place for place in target.places}

    def own_errors(self, memory_bytes: int) -> dict[str, float]:
        """Every node at once, with each edge cut. The outputs keep their names, and the nodes theirs."""
        target, errors = self._target, dict[str, float]()
        twins = {name: f"{name}/given" for name in self._places}
        nodes = [reading(node.proto, twins) for node in target.nodes]
        given = {name: [n for n in reads(place.node.proto) if n in twins] for name, place in self._places.items()}
        sizes = {name: self._value(name).nbytes for name in self._places}
        loads = {name: sum(sizes[part] for part in (name, *given[name])) for name in sizes}
        for group in within(memory_bytes // 2, target.places, loads):
            values = {twins[name]: self._value(name) for place in group for name in given[place.name]}
            try:
                results = target.run(self._part(group, nodes, values, store_shapes=True), values)
            except UltraInferError as error:
                logger.info("these nodes cannot be run apart: %s", error)
                continue
            errors.update(self._errors(group, results))
        return errors

    def failing_piece(self, start: int, end: int, only: Place | None = None) -> Piece | None:
        """The nodes from `start` to `end`, if they go wrong. Only what leaves them is an output, so they can fuse."""
        target = self._target
        later = {name for node in target.nodes[end + 1 :] for name in reads(node.proto)}
        later.update(info.name for info in target.graph.outputs)
        leaving = [only] if only else [p for p in target.places if start <= p.position <= end and p.name in later]
        read = {name for node in target.nodes[start : end + 1] for name in reads(node.proto)}
        values = {p.name: self._value(p.name) for p in target.places if p.position < start and p.name in read}
        for store_shapes in (False, True) if leaving else ():
            try:
                part = self._part(leaving, None, values, store_shapes)
                errors = self._errors(leaving, target.run(part, values))
            except UltraInferError as error:
                logger.debug("nodes %d to %d cannot be run apart: %s", start, end, error)
                continue
            if wrong := next((place for place in leaving if errors[place.name] > self._measure.tolerance), None):
                inputs = {info.name: (target.inputs | values)[info.name] for info in part.inputs}
                return Piece(part, inputs, wrong, errors[wrong.name])
            if not any(map(_is_shape, values.values())):
                break
        return None

    def first_wrong_when_fused(self) -> Place | None:
        count = len(self._target.nodes)
        end = bisect.bisect_left(range(count), True, key=lambda end: self.failing_piece(0, end) is not None)
        piece = self.failing_piece(0, end) if end < count else None
        return piece.wrong if piece else None

    def smallest_piece(self, wrong: Place) -> Piece | None:
        """Takes in ever more of the nodes before it, and then gives up those that it can do without."""
        end, step, fine = wrong.position, 1, wrong.position + 1
        while (piece := self.failing_piece(start := max(end + 1 - step, 0), end, wrong)) is None:
            if start == 0:
                return None
            step, fine = step * 2, start
        while fine - start > 1:
            middle = (start + fine) // 2
            if smaller := self.failing_piece(middle, end, wrong):
                piece, start = smaller, middle
            else:
                fine = middle
        return piece

    def _value(self, name: str) -> Array:
        """A file has bfloat16 and the like widened."""
        array, dtype = self._expected.array(name), self._places[name].dtype
        return array if dtype is None else array.astype(dtype, copy=False)

    def _part(
        self,
        outputs: Sequence[Place],
        nodes: Sequence[onnx.NodeProto] | None,
        values: Mapping[str, Array],
        store_shapes: bool,
    ) -> Graph:
        stored = {name: array for name, array in values.items() if store_shapes and _is_shape(array)}
        inputs = [TensorInfo(name, array.shape, array.dtype) for name, array in values.items() if name not in stored]
        return self._target.exposing(outputs, nodes, inputs=inputs, stored=stored)

    def _errors(self, places: Sequence[Place], results: Sequence[Array]) -> dict[str, float]:
        pairs = zip(places, results, strict=True)
        return {place.name: self._measure.error(got, self._expected.array(place.name)) for place, got in pairs}


def _is_shape(array: Array) -> bool:
    return dtype_kind(array.dtype) == "integer" and 0 < array.size <= _SHAPE_SIZE and array.ndim <= 1
