"""This module compares two backends' outputs for one case."""

from collections.abc import Sequence

import numpy as np

from ultra_infer.conformance.random_graphs.engines import Outputs
from ultra_infer.conformance.random_graphs.rounding import Spread
from ultra_infer.ir.tensor import Array

_TOLERANCES = {"fp32": (1e-3, 1e-5), "fp16": (1e-2, 2e-3), "bf16": (8e-2, 2e-2)}
"""The relative and the absolute tolerance of each precision. A float64 has those of fp32."""
_SPREAD_MARGIN = 3
"""The spread comes from a few trials, so it is less than the worst case."""
_NOISE_SHARE_AT_A_POLE = 0.02


def describe_difference(
    actual: Outputs, expected: Outputs, precision: str | None, spreads: Sequence[Spread | None] | None = None
) -> str:
    """Return the first way in which the outputs differ, or "" if they do not.

    `spreads` widens the tolerance of each call. A call whose spread is None is not compared.
    """
    for call, (actual_arrays, expected_arrays) in enumerate(zip(actual, expected, strict=True)):
        spread = [np.zeros(())] * len(expected_arrays) if spreads is None else spreads[call]
        if spread is None:
            continue
        if len(actual_arrays) != len(expected_arrays):
            return f"there are {len(actual_arrays)} outputs, not {len(expected_arrays)}"
        for index, slack in enumerate(spread):
            if slack is None:
                continue
            difference = _array_difference(actual_arrays[index], expected_arrays[index], precision, slack)
            if difference:
                return f"in call {call}, output {index} {difference}"
    return ""


def _array_difference(actual: Array, expected: Array, precision: str | None, spread: Array) -> str:
    if actual.dtype != expected.dtype:
        return f"is {actual.dtype}, not {expected.dtype}"
    if actual.shape != expected.shape:
        return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
    if spread.shape != expected.shape:
        spread = np.zeros(())

    with np.errstate(all="ignore"):
        distance = np.abs(actual.astype(np.float64) - expected.astype(np.float64))
        matches = (actual == expected) | np.isinf(spread)
        if expected.dtype.kind == "f":
            own = _TOLERANCES["fp16" if expected.dtype == np.float16 else "fp32"]
            relative, absolute = max(own, _TOLERANCES.get(precision or "", own))
            allowed = absolute + relative * np.abs(expected.astype(np.float64)) + _SPREAD_MARGIN * spread
            matches |= (np.isfinite(distance) & (distance <= allowed)) | (np.isnan(actual) & np.isnan(expected))
            matches |= _is_at_a_pole(actual, expected, spread)
        else:
            matches |= (spread > 0) & (distance <= _SPREAD_MARGIN * spread)
    mismatches = np.flatnonzero(~matches)
    if not mismatches.size:
        return ""
    first = mismatches[0]
    example = f"first with {actual.flat[first]} for {expected.flat[first]}"
    return f"differs in {mismatches.size} of {actual.size} values, {example}"


def _is_at_a_pole(actual: Array, expected: Array, spread: Array) -> Array:
    """Return where one value is infinite and the other is mostly noise, as is the Log of a sum that cancels."""
    finite_value = np.minimum(np.abs(actual), np.abs(expected)).astype(np.float64)
    is_mostly_noise = spread > np.maximum(1, _NOISE_SHARE_AT_A_POLE * finite_value)
    return np.asarray((np.isinf(actual) | np.isinf(expected)) & is_mostly_noise)
