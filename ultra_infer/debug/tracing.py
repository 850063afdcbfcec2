"""Capturing a model's intermediate tensors."""

import fnmatch
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ultra_infer.base.errors import ConfigError, suggest
from ultra_infer.base.progress import progress
from ultra_infer.debug.graph_inputs import find_graph
from ultra_infer.debug.records import Statistics, Trace, TracedTensor, replacing_trace, save_index, save_tensor
from ultra_infer.debug.target import DEFAULT_MEMORY_BYTES, Place, Target, within
from ultra_infer.ir.tensor import Array, dtype_kind


def trace(
    source: str | os.PathLike[str],
    item: Any,
    /,
    output: str | os.PathLike[str] | None = None,
    *,
    names: str | Sequence[str] = (),
    ask: Callable[[TracedTensor], bool] | None = None,
    deliver: Callable[[TracedTensor, Array], bool | None] | None = None,
    stop_on_nan: bool = False,
    memory_bytes: int = DEFAULT_MEMORY_BYTES,
    graph: str | None = None,
    **overrides: Any,
) -> Trace:
    """Runs what `load` takes on one item, and captures the tensors that its nodes compute.

    `ask` is asked about each tensor whose name, node or operator matches `names`. Those that it wants go to
    `deliver`, which stops the run by returning False, and into the folder `output`.
    """
    target = Target(*find_graph(source, item, graph, overrides))
    places = _named(target.places, [names] if isinstance(names, str) else names)
    folder = None if output is None else Path(output)
    return capture(target, places, folder, memory_bytes, ask, deliver, stop_on_nan)


def capture(
    target: Target,
    places: Sequence[Place],
    folder: Path | None,
    memory_bytes: int,
    ask: Callable[[TracedTensor], bool] | None = None,
    deliver: Callable[[TracedTensor, Array], bool | None] | None = None,
    stop_on_nan: bool = False,
) -> Trace:
    with replacing_trace(folder) if folder else nullcontext() as scratch:
        shapes = target.shapes(target.places) | {name: array.shape for name, array in target.inputs.items()}
        wanted = {place.name for place in places if ask is None or ask(_describe(place, shapes))}
        # The first NaN may be in a tensor that nobody asked for.
        watched = [p for p in target.places if p.name in wanted or (stop_on_nan and dtype_kind(_dtype(p)) == "float")]
        sizes = {place.name: math.prod(shapes[place.name]) * _dtype(place).itemsize for place in watched}
        groups = list(within(memory_bytes // 2, watched, sizes))  # The engine has a copy of each output.
        tensors: list[TracedTensor] = []
        stopped_at = None
        for place, values in _values(target, groups):
            statistics = Statistics.of(values)
            tensor = replace(
                _describe(place, shapes), dtype=values.dtype.name, shape=values.shape, statistics=statistics
            )
            stops = stop_on_nan and bool(statistics.nan or statistics.inf)
            if place.name in wanted or stops:
                tensors.append(
                    replace(tensor, file=save_tensor(scratch, len(tensors), place.name, values) if scratch else None)
                )
                stopped_at = tensors[-1] if stops else None
                if (place.name in wanted and deliver and deliver(tensors[-1], values) is False) or stops:
                    break
        how = (target.candidate.name, target.candidate.version, target.option.device, target.precision)
        result = Trace(target.digest, *how, tensors, stopped_at, len(groups), folder=folder)
        if scratch:
            save_index(scratch, result, target.inputs)
    return result


def _values(target: Target, groups: Sequence[Sequence[Place]]) -> Iterator[tuple[Place, Array]]:
    with progress(f"Tracing on {target.candidate.name}", len(groups)) as advance:
        for group in groups:
            results = target.run(target.exposing(group))[::-1]
            for place in group:
                yield place, results.pop()
            advance(1)


def _dtype(place: Place) -> np.dtype[Any]:
    return np.dtype(np.float32) if place.dtype is None else place.dtype


def _describe(place: Place, shapes: Mapping[str, tuple[int, ...]]) -> TracedTensor:
    node = place.node
    inputs = {name: shapes.get(name, node.shape(index)) for index, name in enumerate(node.proto.input) if name}
    return TracedTensor(place.name, node.name, node.op_type, inputs, _dtype(place).name, shapes[place.name])


def _named(places: Sequence[Place], patterns: Sequence[str]) -> list[Place]:
    """A pattern is an operator, a tensor's or a node's name, or else a part of such a name, with wildcards."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = [p for p in places if pattern in (p.name, p.node.name) or pattern.lower() == p.node.op_type.lower()]
        wild = pattern if "*" in pattern else f"*{pattern}*"
        found = found or [p for p in places if any(fnmatch.fnmatchcase(name, wild) for name in (p.name, p.node.name))]
        if not found:
            raise ConfigError(f"no tensor matches {pattern!r}. {suggest(pattern, {p.node.op_type for p in places})}")
        chosen.update(place.name for place in found)
    return [place for place in places if place.name in chosen or not patterns]
