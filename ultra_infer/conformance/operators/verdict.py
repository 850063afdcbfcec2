"""This module runs one operator case in the present process, and decides its outcome."""

import dataclasses
import time
import warnings
from collections.abc import Sequence

import numpy as np

from ultra_infer.base.errors import AccuracyWarning, UltraInferError
from ultra_infer.conformance.operators.cases import OperatorCase
from ultra_infer.conformance.results import Result, as_one_line, join_backends
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.runtime.agreement import TOLERANCES
from ultra_infer.runtime.runtime import Runtime

_MIN_ATOL = 1e-5
"""The cases ask for 1e-7, which is less than float32's rounding of the terms of a sum near zero."""

_BFLOAT16_RTOL = 2**-6
"""This is two steps of bfloat16, as in ONNX's own runner."""


def run_case(case: OperatorCase, option: RuntimeOption) -> Result:
    """Run the case with the option's settings, and return whether it was right, warned, refused, wrong or crashed."""
    start = time.perf_counter()
    backend = option.backend or ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AccuracyWarning)
        try:
            with Runtime(dataclasses.replace(option, model=case.model)) as runtime:
                backend = join_backends(piece.backend for piece in runtime.placement)
                outputs = runtime.infer(case.inputs)
        except UltraInferError as error:
            outcome, detail = "refused", str(error)
        except Exception as error:
            outcome, detail = "crashed", repr(error)
        else:
            detail = _describe_difference(outputs, case, option.precision)
            outcome = "wrong" if detail else "right"

    accuracy_warnings = [str(warning.message) for warning in caught if issubclass(warning.category, AccuracyWarning)]
    if accuracy_warnings and outcome in ("right", "wrong"):
        outcome = "warned"
        finding = detail or "the values are right"
        detail = " ".join([*accuracy_warnings, f"Here {finding}."])
    seconds = time.perf_counter() - start
    return Result(case.name, outcome, as_one_line(detail), seconds, group=case.operator, backend=backend)


def _describe_difference(outputs: Sequence[Array], case: OperatorCase, precision: str | None) -> str:
    """Return the first way in which the outputs differ from the expected ones, or "" if they do not."""
    if len(outputs) != len(case.expected):
        return f"there are {len(outputs)} outputs, not {len(case.expected)}"
    for index, (actual, expected) in enumerate(zip(outputs, case.expected, strict=True)):
        if not isinstance(actual, np.ndarray):
            return f"output {index} is a {type(actual).__name__}, not an array"
        if not _have_same_type(actual, expected):
            return f"output {index} is {actual.dtype}, not {expected.dtype}"
        if actual.shape != expected.shape:
            return f"output {index} has shape {list(actual.shape)}, not {list(expected.shape)}"
        if case.is_random:
            continue
        mismatches = np.flatnonzero(~_matching_values(actual, expected, case, precision))
        if mismatches.size:
            first = mismatches[0]
            return (
                f"output {index} differs in {mismatches.size} of {actual.size} values, "
                f"first with {actual.flat[first]} for {expected.flat[first]}"
            )
    return ""


def _have_same_type(actual: Array, expected: Array) -> bool:
    """NumPy has several types for text, and any of them will do."""
    both_are_text = dtype_kind(actual.dtype) == dtype_kind(expected.dtype) == "string"
    return both_are_text or actual.dtype == expected.dtype


def _matching_values(actual: Array, expected: Array, case: OperatorCase, precision: str | None) -> Array:
    """Return a mask of the values that match. Floats match within a tolerance, and other types only exactly."""
    if dtype_kind(actual.dtype) not in ("float", "complex"):
        return np.asarray(actual == expected)

    rtol = case.rtol
    if actual.dtype.name == "bfloat16":
        rtol = max(rtol, _BFLOAT16_RTOL)
    widest_type = np.complex128 if actual.dtype.kind == "c" else np.float64
    actual = actual.astype(widest_type)
    expected = expected.astype(widest_type)

    atol = max(case.atol, _MIN_ATOL)
    if precision in ("fp16", "bf16"):
        largest_expected = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        atol = max(atol, TOLERANCES[precision] * largest_expected)
    return np.asarray(np.isclose(actual, expected, rtol, atol, equal_nan=True))
