"""Running one case, and saying what came of it."""

import dataclasses
import time
import warnings
from collections.abc import Sequence

import numpy as np

from ultra_infer.base.errors import AccuracyWarning, UltraInferError
from ultra_infer.conformance.operators.cases import Case
from ultra_infer.conformance.results import Result
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.runtime.agreement import TOLERANCES
from ultra_infer.runtime.runtime import Runtime

_ATOL = 1e-5
"""The cases ask for 1e-7, which is less than float32's rounding of the terms of a sum near zero."""
_BFLOAT16_RTOL = 2**-6
"""Two steps of that type, as in ONNX's own runner."""


def judge(case: Case, option: RuntimeOption) -> Result:
    start, backend = time.perf_counter(), option.backend or ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AccuracyWarning)
        try:
            with Runtime(dataclasses.replace(option, model=case.model)) as runtime:
                backend = runtime.backend_name
                outputs = runtime.infer(case.inputs)
        except UltraInferError as error:
            outcome, detail = "refused", str(error)
        except Exception as error:
            outcome, detail = "crashed", repr(error)
        else:
            detail = difference(outputs, case, option.precision)
            outcome = "wrong" if detail else "right"
    said = [str(warning.message) for warning in caught if issubclass(warning.category, AccuracyWarning)]
    if said and outcome in ("right", "wrong"):
        outcome, detail = "warned", " ".join([*said, f"Here {detail or 'the values are right'}."])
    return Result(case.name, outcome, " ".join(detail.split()), time.perf_counter() - start, case.operator, backend)


def difference(outputs: Sequence[Array], case: Case, precision: str | None = None) -> str:
    """How the outputs miss the expected ones. Empty if they do not."""
    if len(outputs) != len(case.expected):
        return f"there are {len(outputs)} outputs, not {len(case.expected)}"
    for index, (got, expected) in enumerate(zip(outputs, case.expected, strict=True)):
        if not isinstance(got, np.ndarray):
            return f"output {index} is a {type(got).__name__}, not an array"
        if got.dtype != expected.dtype and {dtype_kind(got.dtype), dtype_kind(expected.dtype)} != {"string"}:
            return f"output {index} is {got.dtype}, not {expected.dtype}"
        if got.shape != expected.shape:
            return f"output {index} has shape {list(got.shape)}, not {list(expected.shape)}"
        if not case.random and (misses := np.flatnonzero(~_agrees(got, expected, case, precision))).size:
            return (
                f"output {index} differs in {misses.size} of {got.size} values, "
                f"first with {got.flat[misses[0]]} for {expected.flat[misses[0]]}"
            )
    return ""


def _agrees(got: Array, expected: Array, case: Case, precision: str | None) -> Array:
    if dtype_kind(got.dtype) not in ("float", "complex"):
        return np.asarray(got == expected)
    rtol, atol = max(case.rtol, _BFLOAT16_RTOL if got.dtype.name == "bfloat16" else 0), max(case.atol, _ATOL)
    got, expected = (
        array.astype(np.complex128 if array.dtype.kind == "c" else np.float64) for array in (got, expected)
    )
    if precision in ("fp16", "bf16"):
        atol = max(atol, TOLERANCES[precision] * np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.asarray(np.isclose(got, expected, rtol, atol, equal_nan=True))
