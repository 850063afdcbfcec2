"""Captures a model's intermediate tensors, and hands them to a callback or saves them as a trace."""

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ultra_infer.base.progress import progress
from ultra_infer.debug.filters import filter_tensors
from ultra_infer.debug.graph_inputs import find_graph
from ultra_infer.debug.records import Statistics, Trace, TracedTensor
from ultra_infer.debug.trace_folder import replacing_trace, save_index, save_tensor
from ultra_infer.debug.traceable_graph import DEFAULT_MEMORY_BYTES, NodeOutput, TraceableGraph, split_into_passes
from ultra_infer.ir.tensor import Array, dtype_kind

Shapes = Mapping[str, tuple[int, ...]]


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
    """Run a model on one item, and capture the tensors that its nodes compute.

    `source` and `overrides` are what `load` takes, and `graph` picks one graph of several by its role.

    `names` selects tensors by their own name, their node's name or their operator. Before the run, `ask` is called
    for each of those, and returns whether it is wanted. Each wanted tensor is saved in the folder `output`, and
    passed to `deliver`, which can stop the run by returning False.

    With `stop_on_nan`, the run stops at the first tensor that holds a NaN or an infinity, even one that is not wanted.
    `memory_bytes` bounds the tensors that are held at once, by running the model several times.
    """
    option, inputs = find_graph(source, item, graph, overrides)
    traceable = TraceableGraph(option, inputs)
    patterns = [names] if isinstance(names, str) else names
    selected = filter_tensors(traceable.tensors, patterns)
    folder = None if output is None else Path(output)
    return capture(traceable, selected, folder, memory_bytes, ask, deliver, stop_on_nan)


def capture(
    traceable: TraceableGraph,
    selected: Sequence[NodeOutput],
    folder: Path | None,
    memory_bytes: int,
    ask: Callable[[TracedTensor], bool] | None = None,
    deliver: Callable[[TracedTensor, Array], bool | None] | None = None,
    stop_on_nan: bool = False,
) -> Trace:
    """Capture the selected tensors of a graph that is already set up. The other arguments are those of `trace`."""
    staging = nullcontext() if folder is None else replacing_trace(folder)
    with staging as scratch:
        shapes = traceable.find_shapes()
        wanted_names = {tensor.name for tensor in selected if ask is None or ask(_describe(tensor, shapes))}
        passes = _plan_passes(traceable, wanted_names, shapes, memory_bytes, stop_on_nan)

        records: list[TracedTensor] = []
        stopped_at = None
        for tensor, values in _compute_tensors(traceable, passes):
            statistics = Statistics.of(values)
            is_wanted = tensor.name in wanted_names
            must_stop = stop_on_nan and (statistics.nan > 0 or statistics.inf > 0)
            if not is_wanted and not must_stop:
                continue

            file = None if scratch is None else save_tensor(scratch, len(records), tensor.name, values)
            record = replace(
                _describe(tensor, shapes), dtype=values.dtype.name, shape=values.shape, statistics=statistics, file=file
            )
            records.append(record)
            if must_stop:
                stopped_at = record
            if is_wanted and deliver is not None and deliver(record, values) is False:
                break
            if must_stop:
                break

        result = Trace(
            model=traceable.digest,
            backend=traceable.backend.name,
            backend_version=traceable.backend.version,
            device=traceable.option.device,
            precision=traceable.precision,
            tensors=records,
            stopped_at=stopped_at,
            passes=len(passes),
            folder=folder,
        )
        if scratch is not None:
            save_index(scratch, result, traceable.inputs)
    return result


def _plan_passes(
    traceable: TraceableGraph, wanted_names: Collection[str], shapes: Shapes, memory_bytes: int, stop_on_nan: bool
) -> list[list[NodeOutput]]:
    """Return the tensors to compute, in groups that each take one run of the model."""
    tensors = []
    for tensor in traceable.tensors:
        # The first NaN may be in a tensor that nobody asked for.
        is_checked_for_nan = stop_on_nan and dtype_kind(_dtype_or_float32(tensor)) == "float"
        if tensor.name in wanted_names or is_checked_for_nan:
            tensors.append(tensor)
    sizes = {tensor.name: math.prod(shapes[tensor.name]) * _dtype_or_float32(tensor).itemsize for tensor in tensors}
    return split_into_passes(tensors, sizes, memory_bytes)


def _compute_tensors(
    traceable: TraceableGraph, passes: Sequence[Sequence[NodeOutput]]
) -> Iterator[tuple[NodeOutput, Array]]:
    """Run each pass in turn, and yield its tensors with their values."""
    with progress(f"Tracing on {traceable.backend.name}", len(passes)) as advance:
        for tensors in passes:
            results = traceable.run(traceable.cut_to_outputs(tensors))
            # Each array is taken out of the list as it is yielded, so that its memory is free before the next pass.
            results.reverse()
            for tensor in tensors:
                yield tensor, results.pop()
            advance(1)


def _dtype_or_float32(tensor: NodeOutput) -> np.dtype[Any]:
    """Return a tensor's type. One whose type is unknown is traced as float32."""
    if tensor.dtype is None:
        return np.dtype(np.float32)
    return tensor.dtype


def _describe(tensor: NodeOutput, shapes: Shapes) -> TracedTensor:
    """Return what is known about a tensor before it is computed."""
    node = tensor.node
    input_shapes = {}
    for index, name in enumerate(node.proto.input):
        if name:  # An optional input that is left out has an empty name.
            input_shapes[name] = shapes.get(name, node.shape(index))
    return TracedTensor(
        name=tensor.name,
        node=node.name,
        op_type=node.op_type,
        inputs=input_shapes,
        dtype=_dtype_or_float32(tensor).name,
        shape=shapes[tensor.name],
    )
