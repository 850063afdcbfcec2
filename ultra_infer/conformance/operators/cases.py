"""This module loads the operator test cases that come with the installed `onnx` package."""

import fnmatch
import functools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase

from ultra_infer.base.errors import ConfigError, suggest
from ultra_infer.ir.graph import Graph

_RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


@dataclass(frozen=True)
class OperatorCase:
    """A small model, its inputs, and the outputs that ONNX says it must give."""

    name: str
    operator: str
    """The operator under test. For a case that spells an operator out in simpler ones, it is still that operator."""
    model: bytes
    inputs: dict[str, Any]
    expected: list[Any]
    rtol: float = 1e-3
    atol: float = 1e-7
    is_random: bool = False
    """The outputs' values cannot be foreseen, so only their shapes and types are compared."""


def select_cases(pattern: str | None) -> list[OperatorCase]:
    """Return the cases of the operator named `pattern`. If there is none, return those with it in their name.

    Letter case does not matter, and a part of a name may have wildcards. With no pattern, all cases are returned.
    """
    cases = load_cases()
    if not pattern:
        return list(cases)
    wanted = pattern.strip().lower()
    selected = [case for case in cases if case.operator.lower() == wanted]
    if not selected:
        selected = [case for case in cases if fnmatch.fnmatchcase(case.name.lower(), f"*{wanted}*")]
    if not selected:
        operators = sorted({case.operator for case in cases})
        raise ConfigError(f"no operator case matches {pattern!r}. {suggest(pattern, operators)}")
    return selected


@functools.cache
def load_cases() -> tuple[OperatorCase, ...]:
    """Return all cases, sorted by operator and then by name."""
    onnx_cases = _collect_onnx_cases()
    last_operators = {case.name: case.model.graph.node[-1].op_type for case in onnx_cases if case.model}
    cases = []
    for onnx_case in onnx_cases:
        # The case "test_x_expanded" is the case "test_x" with its operator spelt out.
        unexpanded_name, _, _ = onnx_case.name.partition("_expanded")
        operator = last_operators.get(unexpanded_name, last_operators[onnx_case.name])
        cases.append(_convert_case(onnx_case, operator))
    return tuple(sorted(cases, key=lambda case: (case.operator, case.name)))


def _collect_onnx_cases() -> list[TestCase]:
    from onnx.backend.test.case.node import collect_testcases

    random_state = np.random.get_state()  # Making the cases seeds NumPy's global generator.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        onnx_cases = collect_testcases(None)
    np.random.set_state(random_state)
    return onnx_cases


def _convert_case(onnx_case: TestCase, operator: str) -> OperatorCase:
    model = onnx_case.model
    assert model is not None and onnx_case.data_sets
    input_values, output_values = onnx_case.data_sets[0]
    inputs = {info.name: _as_numpy(value) for info, value in zip(model.graph.input, input_values, strict=True)}
    return OperatorCase(
        name=onnx_case.name.removeprefix("test_"),
        operator=operator,
        model=model.SerializeToString(),
        inputs=inputs,
        expected=[_as_numpy(value) for value in output_values],
        rtol=onnx_case.rtol,
        atol=onnx_case.atol,
        is_random=any(_is_random(node, inputs) for node in Graph(model).nodes()),
    )


def _as_numpy(value: Any) -> Any:
    """Return a tensor or a scalar as an array. Anything else, such as a sequence, is returned as it is."""
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, np.generic):
        return np.asarray(value)
    return value


def _is_random(node: onnx.NodeProto, inputs: dict[str, Any]) -> bool:
    if node.op_type == "Dropout" and len(node.input) == 3:
        _, ratio, training_mode = node.input
        # One that is not among the case's inputs is taken to be set.
        return bool(inputs.get(ratio, True) and inputs.get(training_mode, True))
    return node.op_type in _RANDOM_OPERATORS
