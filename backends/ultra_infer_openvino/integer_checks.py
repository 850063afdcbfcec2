"""This module checks, at each call, that a model's integer inputs are small enough for OpenVINO to get right.

The engine computes wide integers as int32, and some operators on integers through float32. What is small enough
depends on what the graph does with an input, and that is worked out once, at load.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import inline_functions, nodes_of
from ultra_infer_openvino.integers import (
    ACCUMULATIONS,
    ADDITIONS,
    COMPUTED_IN_FLOAT32,
    EXACT_IN_FLOAT32,
    NARROWED_DTYPES,
    Use,
    integer_nodes_downstream,
    is_only_a_bound,
    magnitude,
)

_INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class IntegerCheck:
    """The check of one integer input. Its fields say what the graph does with that input."""

    input_name: str
    is_narrowed: bool
    """Its type is one that the engine computes as int32."""
    is_only_a_bound: bool = False
    """It only serves as a bound, such as the end of a Slice, so clipping it to 32 bits changes nothing."""
    addition_count: int = 0
    """The number of additions that it goes through. Each is taken to add as much again as its largest value."""
    reaches_float32: bool = False
    """It goes through an operator that the engine computes in float32."""
    is_accumulated: bool = False
    """It goes through an operator that sums many of its values."""
    reaches_an_extreme: bool = False
    """It goes through ReduceMax or ReduceMin, which for no values give the limit of their type."""

    def apply(self, array: NDArray[Any]) -> NDArray[Any]:
        """Return the array to give to the engine. Raise if a value does not fit, and warn if a result may not."""
        largest = magnitude(array)
        if largest > _INT32.max:
            return self._clip_or_refuse(array)
        if self.is_accumulated and largest * array.size >= EXACT_IN_FLOAT32:
            largest = int(np.abs(array.astype(np.int64)).sum())
        largest_result = largest * (self.addition_count + 1)
        if self.reaches_float32 and largest_result >= EXACT_IN_FLOAT32:
            self._warn("it computes some operators on integers as float32, which is exact only up to 2**24")
        elif self.is_narrowed and largest_result > _INT32.max:
            self._warn("it adds integers in 32 bits, and the sum may not fit")
        elif self.is_narrowed and self.reaches_an_extreme and not array.size:
            self._warn("the extreme of no values is the limit of int32 to it", values="empty input")
        return array

    def _clip_or_refuse(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.is_only_a_bound:
            lowest = _INT32.min if array.dtype.kind == "i" else 0
            return np.asarray(array.clip(lowest, _INT32.max))
        extreme = max(int(array.min()), int(array.max()), key=abs)
        raise ui.InputError(
            f"the input {self.input_name!r} holds {extreme}, and OpenVINO computes integers in 32 bits. "
            "Use another backend for such values."
        )

    def _warn(self, reason: str, values: str = "large values of") -> None:
        message = f"openvino may differ from ONNX on the {values} {self.input_name!r}: {reason}"
        warnings.warn(message, ui.AccuracyWarning, stacklevel=2)


def apply_checks(checks: Iterable[IntegerCheck], inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Check one call's inputs, and return them as the engine should get them."""
    checked = dict(inputs)
    for check in checks:
        checked[check.input_name] = check.apply(inputs[check.input_name])
    return checked


def checks_for_inputs(inputs: Iterable[ui.TensorInfo], graph: ui.Graph | None) -> list[IntegerCheck]:
    """Return a check for each input that needs one. With no graph (an IR file), only the 32-bit limit is checked."""
    wide_inputs = [info for info in inputs if info.dtype.name in (*NARROWED_DTYPES, "int32")]
    if graph is None or not wide_inputs:
        return [IntegerCheck(info.name, is_narrowed=True) for info in wide_inputs if info.dtype.name in NARROWED_DTYPES]

    uses_by_input: dict[str, list[Use]] = {info.name: [] for info in wide_inputs}
    for node in nodes_of(inline_functions(graph)):
        for position, name in enumerate(node.proto.input):
            if name in uses_by_input:
                uses_by_input[name].append((node, position))
    output_names = {info.name for info in graph.outputs}

    checks = [_check_for(info, uses_by_input[info.name], info.name in output_names) for info in wide_inputs]
    return [check for check in checks if check.is_narrowed or check.reaches_float32]


def _check_for(info: ui.TensorInfo, uses: list[Use], is_also_an_output: bool) -> IntegerCheck:
    operators = [node.op_type for node in integer_nodes_downstream(uses)]
    return IntegerCheck(
        info.name,
        is_narrowed=info.dtype.name in NARROWED_DTYPES,
        is_only_a_bound=not is_also_an_output and is_only_a_bound(uses),
        addition_count=sum(operator in ADDITIONS for operator in operators),
        reaches_float32=any(operator in COMPUTED_IN_FLOAT32 for operator in operators),
        is_accumulated=any(operator in ACCUMULATIONS for operator in operators),
        reaches_an_extreme=any(operator in ("ReduceMax", "ReduceMin") for operator in operators),
    )
