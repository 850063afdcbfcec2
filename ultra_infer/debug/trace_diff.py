"""Compares two saved traces, which needs neither the model nor an engine."""

import os
from pathlib import Path

from ultra_infer.base.errors import InputError
from ultra_infer.debug.error_metric import ErrorMetric
from ultra_infer.debug.records import INPUTS, Trace
from ultra_infer.debug.results import Diff
from ultra_infer.debug.verdicts import find_first_divergence, judge_layers
from ultra_infer.ir.arrays import read_arrays


def diff_traces(
    folder: str | os.PathLike[str], against: str | os.PathLike[str], *, tolerance: float | None = None
) -> Diff:
    """Compare the tensors that two saved traces have in common. Both must be of one model and one input.

    The trace in `against` is taken to be right. No node can be run alone, so no layer has an `own_error`.
    """
    actual = Trace.load(folder)
    expected = Trace.load(against)
    metric = ErrorMetric.for_precisions(actual.precision, expected.precision, tolerance=tolerance)
    if not _have_same_inputs(Path(folder), Path(against), metric):
        raise InputError(f"the traces are of different inputs. Make one of them again from {Path(folder) / INPUTS}.")

    expected_names = {tensor.name for tensor in expected.tensors}
    shared = [tensor for tensor in actual.tensors if tensor.name in expected_names]
    if not shared:
        raise InputError(f"{folder} and {against} have no tensor in common")
    errors = {tensor.name: metric.error(actual.array(tensor.name), expected.array(tensor.name)) for tensor in shared}

    # A trace does not say which tensors are the model's outputs, so those that no traced node reads stand for them.
    consumed = {name for tensor in shared for name in tensor.inputs}
    output_error = max(error for name, error in errors.items() if name not in consumed)

    layers = judge_layers(shared, errors, own_errors={}, tolerance=metric.tolerance)
    return Diff(
        backend=f"{actual.backend} {actual.precision}",
        against=f"{expected.backend} {expected.precision}",
        tolerance=metric.tolerance,
        output_error=output_error,
        first_divergence=find_first_divergence(layers, outputs_differ=output_error > metric.tolerance),
        layers=layers,
    )


def _have_same_inputs(folder: Path, against: Path, metric: ErrorMetric) -> bool:
    """Say whether two traces have inputs of the same names, whose values agree within the tolerance."""
    actual = read_arrays(folder / INPUTS)
    expected = read_arrays(against / INPUTS)
    if actual.keys() != expected.keys():
        return False
    return not any(metric.error(actual[name], expected[name]) > metric.tolerance for name in actual)
