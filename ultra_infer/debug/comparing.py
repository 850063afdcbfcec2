"""Finding the node at which one backend or precision first parts from another."""

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import Any

import onnx

from ultra_infer.base.files import replacing
from ultra_infer.contract.option import PRECISIONS, RuntimeOption, usual_device
from ultra_infer.debug.findings import Diff, Divergence, Measure, first_cause, judge_layers
from ultra_infer.debug.graph_inputs import find_graph
from ultra_infer.debug.isolating import Bench, Piece
from ultra_infer.debug.records import Trace, TracedTensor
from ultra_infer.debug.report import write_report
from ultra_infer.debug.target import DEFAULT_MEMORY_BYTES, Target
from ultra_infer.debug.tracing import capture
from ultra_infer.ir.arrays import write_arrays
from ultra_infer.ir.tensor import Array
from ultra_infer.ir.weights import is_external

REPRODUCER = "reproducer.onnx"
_ONE_FILE_BYTES = 2**28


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
    """Runs what `load` takes on one item, as `overrides` say and again on `against`, and compares every tensor.

    `against` is a backend, a precision, or both, as in 'ort:fp32'. The folder `output` gets a report, and
    a small model that shows the fault.
    """
    option, inputs = find_graph(source, item, graph, overrides)
    suspect = Target(option, inputs)
    trusted = Target(_other_side(option, against, suspect.candidate.name), inputs)
    measure = Measure.suiting(suspect.precision, trusted.precision, tolerance=tolerance)
    with tempfile.TemporaryDirectory(prefix="ultra-infer-", ignore_cleanup_errors=True) as scratch:
        expected = capture(trusted, trusted.places, Path(scratch), memory_bytes)
        result, piece = _compare(suspect, trusted, expected, measure, memory_bytes)
        if output is not None:
            if piece:
                result = dataclasses.replace(result, reproducer=_save(piece, expected, Path(output)))
            write_report(result, Path(output))
    return result


def _other_side(option: RuntimeOption, against: str, same: str) -> RuntimeOption:
    words = [word.strip().lower() for word in against.split(":")]
    precision = words.pop() if words[-1] in PRECISIONS else None
    backend = ":".join(words) or same
    other = dataclasses.replace(option, backend=backend, precision=precision, defects="apply").snapshot()
    if other.backend != same:
        other.device = usual_device(other.backend)
    return other


def _compare(
    suspect: Target, trusted: Target, expected: Trace, measure: Measure, memory_bytes: int
) -> tuple[Diff, Piece | None]:
    errors: dict[str, float] = {}

    def compare(tensor: TracedTensor, values: Array) -> None:
        errors[tensor.name] = measure.error(values, expected.array(tensor.name))

    traced = capture(suspect, suspect.places, None, memory_bytes, deliver=compare)
    bench = Bench(suspect, expected, measure)
    layers = judge_layers(traced.tensors, errors, bench.own_errors(memory_bytes), measure.tolerance)
    # Tracing keeps an engine from fusing nodes, so the outputs are taken from runs that trace nothing.
    output_error = max(map(measure.error, suspect.run(suspect.graph), trusted.run(trusted.graph)))
    outputs_differ = output_error > measure.tolerance
    found, piece = first_cause(layers, outputs_differ), None
    hidden = all(errors.get(info.name, 0) <= measure.tolerance for info in suspect.graph.outputs)
    if found and found.kind == "node":
        piece = bench.smallest_piece(next(place for place in suspect.places if place.name == found.output))
    elif (
        outputs_differ
        and hidden
        and (wrong := bench.first_wrong_when_fused())
        and (piece := bench.smallest_piece(wrong))
    ):
        names = tuple(
            node.name or node.output[0] for node in piece.graph.model.graph.node if node.op_type != "Constant"
        )
        kind = "fusion" if len(names) > 1 else "node"
        found = Divergence(wrong.node.name, wrong.node.op_type, wrong.name, piece.error, kind, names)
    elif outputs_differ and found is None:  # It goes wrong only as the whole model.
        last = suspect.places[-1]
        found = Divergence(
            last.node.name, last.node.op_type, last.name, output_error, "fusion", ("the whole model", "")
        )
    sides = [f"{side.candidate.name} {side.precision}" for side in (suspect, trusted)]
    return Diff(sides[0], sides[1], measure.tolerance, output_error, found, layers), piece


def _save(piece: Piece, expected: Trace, folder: Path) -> Path:
    graph, wanted = piece.graph.with_model(piece.graph.copy_model()), expected.array(piece.wrong.name)
    result = graph.model.graph.output[0]
    result.CopyFrom(
        onnx.helper.make_tensor_value_info(result.name, result.type.tensor_type.elem_type, [None] * wanted.ndim)
    )
    write_arrays(folder / "inputs.npz", piece.inputs)
    write_arrays(folder / "expected.npz", {result.name: wanted})
    if graph.size > _ONE_FILE_BYTES:
        return graph.save(folder / REPRODUCER).file()
    for tensor in filter(is_external, graph.tensors()):
        tensor.CopyFrom(onnx.numpy_helper.from_array(graph.array(tensor), tensor.name))
    with replacing(folder / REPRODUCER) as path:
        path.write_bytes(graph.serialize())
    return folder / REPRODUCER
