"""Runs a model on two backends or in two precisions, and finds the node at which the results first differ.

The run under test is called the suspect, and the run that it is compared against is trusted to be right.
"""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ultra_infer.contract.option import PRECISIONS, RuntimeOption, usual_device
from ultra_infer.debug.capture import capture
from ultra_infer.debug.error_metric import ErrorMetric
from ultra_infer.debug.graph_inputs import find_graph
from ultra_infer.debug.isolation import FailingPart, FaultIsolator
from ultra_infer.debug.records import Trace, TracedTensor
from ultra_infer.debug.report import write_report
from ultra_infer.debug.reproducer import save_reproducer
from ultra_infer.debug.results import Diff, Divergence
from ultra_infer.debug.traceable_graph import DEFAULT_MEMORY_BYTES, TraceableGraph
from ultra_infer.debug.verdicts import find_first_divergence, judge_layers
from ultra_infer.ir.tensor import Array


def diff(
    source: str | os.PathLike[str],
    item: Any,
    /,
    against: str = "reference",
    output: str | os.PathLike[str] | None = None,
    *,
    tolerance: float | None = None,
    memory_bytes: int = DEFAULT_MEMORY_BYTES,
    graph: str | None = None,
    **overrides: Any,
) -> Diff:
    """Run a model on one item in two ways, and compare every tensor.

    `source` and `overrides` are what `load` takes, and set up the run under test. `against` names the other run: a
    backend, a precision, or both, as in "ort:fp32". `graph` picks one graph of several by its role, and
    `memory_bytes` bounds the tensors that are held at once.

    The folder `output` gets an HTML report and, if the fault can be isolated, a small model that shows it.
    """
    option, inputs = find_graph(source, item, graph, overrides)
    suspect = TraceableGraph(option, inputs)
    trusted = TraceableGraph(_trusted_option(option, against, suspect.backend.name), inputs)
    metric = ErrorMetric.for_precisions(suspect.precision, trusted.precision, tolerance=tolerance)

    # The trusted run's tensors wait on disk, because together they may not fit in memory.
    with tempfile.TemporaryDirectory(prefix="ultra-infer-", ignore_cleanup_errors=True) as scratch:
        expected = capture(trusted, trusted.tensors, Path(scratch), memory_bytes)
        result, failing_part = _compare(suspect, trusted, expected, metric, memory_bytes)
        if output is not None:
            if failing_part is not None:
                reproducer = save_reproducer(failing_part, expected, Path(output))
                result = dataclasses.replace(result, reproducer=reproducer)
            write_report(result, Path(output))
    return result


def _trusted_option(option: RuntimeOption, against: str, suspect_backend: str) -> RuntimeOption:
    """Return the option for the run that `against` names. A precision alone keeps the suspect's backend."""
    words = [word.strip().lower() for word in against.split(":")]
    precision = None
    if words[-1] in PRECISIONS:
        precision = words.pop()
    backend = ":".join(words) or suspect_backend

    # The defect rules apply to this run even where the user has switched them off for the suspect.
    trusted = dataclasses.replace(option, backend=backend, precision=precision, defects="apply").snapshot()
    if trusted.backend != suspect_backend:
        trusted.device = usual_device(trusted.backend)
    return trusted


def _compare(
    suspect: TraceableGraph, trusted: TraceableGraph, expected: Trace, metric: ErrorMetric, memory_bytes: int
) -> tuple[Diff, FailingPart | None]:
    """Compare the suspect with `expected`, the trusted run's trace. Also return the smallest part that fails."""
    tensors, errors = _trace_errors(suspect, expected, metric, memory_bytes)
    isolator = FaultIsolator(suspect, expected, metric)
    layers = judge_layers(tensors, errors, isolator.measure_own_errors(memory_bytes), metric.tolerance)
    output_error = _untraced_output_error(suspect, trusted, metric)
    outputs_differ = output_error > metric.tolerance

    divergence = find_first_divergence(layers, outputs_differ)
    failing_part = None
    if divergence is not None and divergence.kind == "node":
        failing_part = isolator.find_smallest_failing_part(suspect.tensor_named(divergence.output))
    elif outputs_differ:
        if _traced_outputs_agree(suspect, errors, metric):
            failing_part = isolator.find_fusion_fault()
        if failing_part is not None:
            divergence = _divergence_of_part(failing_part)
        elif divergence is None:
            divergence = _divergence_of_whole_model(suspect, output_error)

    result = Diff(
        backend=f"{suspect.backend.name} {suspect.precision}",
        against=f"{trusted.backend.name} {trusted.precision}",
        tolerance=metric.tolerance,
        output_error=output_error,
        first_divergence=divergence,
        layers=layers,
    )
    return result, failing_part


def _trace_errors(
    suspect: TraceableGraph, expected: Trace, metric: ErrorMetric, memory_bytes: int
) -> tuple[list[TracedTensor], dict[str, float]]:
    """Trace the suspect without keeping any values. Return its tensors, and the error of each by its name."""
    errors: dict[str, float] = {}

    def record_error(tensor: TracedTensor, values: Array) -> None:
        errors[tensor.name] = metric.error(values, expected.array(tensor.name))

    traced = capture(suspect, suspect.tensors, folder=None, memory_bytes=memory_bytes, deliver=record_error)
    return traced.tensors, errors


def _untraced_output_error(suspect: TraceableGraph, trusted: TraceableGraph, metric: ErrorMetric) -> float:
    """Return the largest error among the model's outputs, from runs that trace nothing.

    Tracing keeps an engine from fusing nodes, so a traced run may not show a fault that a normal run has.
    """
    actual_outputs = suspect.run(suspect.graph)
    expected_outputs = trusted.run(trusted.graph)
    return max(map(metric.error, actual_outputs, expected_outputs))


def _traced_outputs_agree(suspect: TraceableGraph, errors: Mapping[str, float], metric: ErrorMetric) -> bool:
    return all(errors.get(info.name, 0) <= metric.tolerance for info in suspect.graph.outputs)


def _divergence_of_part(part: FailingPart) -> Divergence:
    nodes = part.graph.model.graph.node
    names = tuple(node.name or node.output[0] for node in nodes if node.op_type != "Constant")
    kind = "fusion" if len(names) > 1 else "node"
    tensor = part.wrong_tensor
    return Divergence(tensor.node.name, tensor.node.op_type, tensor.name, part.error, kind, names)


def _divergence_of_whole_model(suspect: TraceableGraph, output_error: float) -> Divergence:
    """Blame the last node, for a model that goes wrong only when it runs in one piece."""
    last = suspect.tensors[-1]
    # The summary takes the last entry to be the blamed node, and prints only the entries before it.
    nodes = ("the whole model", "")
    return Divergence(last.node.name, last.node.op_type, last.name, output_error, "fusion", nodes)
