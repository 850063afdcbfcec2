"""The node cases of the installed onnx package."""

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

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    """For a case that spells out an operator's function, that operator."""
    model: bytes
    inputs: dict[str, Any]
    expected: list[Any]
    rtol: float = 1e-3
    atol: float = 1e-7
    random: bool = False
    """Its values cannot be foreseen, so only their shapes and types are judged."""


def select_cases(pattern: str | None) -> list[Case]:
    """Those of the operator that `pattern` names, or else those whose name holds it. It may have wildcards."""
    cases = load_cases()
    if not pattern:
        return list(cases)
    word = pattern.strip().lower()
    chosen = [case for case in cases if case.operator.lower() == word]
    chosen = chosen or [case for case in cases if fnmatch.fnmatchcase(case.name.lower(), f"*{word}*")]
    if not chosen:
        operators = sorted({case.operator for case in cases})
        raise ConfigError(f"no operator case matches {pattern!r}. {suggest(pattern, operators)}")
    return chosen


@functools.cache
def load_cases() -> tuple[Case, ...]:
    from onnx.backend.test.case.node import collect_testcases

    state = np.random.get_state()  # Making the cases seeds NumPy's global generator.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found = collect_testcases(None)
    np.random.set_state(state)
    operators = {case.name: case.model.graph.node[-1].op_type for case in found if case.model}
    cases = [_case(one, operators.get(one.name.partition("_expanded")[0], operators[one.name])) for one in found]
    return tuple(sorted(cases, key=lambda case: (case.operator, case.name)))


def _case(found: TestCase, operator: str) -> Case:
    assert found.model is not None and found.data_sets
    inputs, outputs = ([_value(value) for value in side] for side in found.data_sets[0])
    feed = {info.name: value for info, value in zip(found.model.graph.input, inputs, strict=True)}
    random = any(_is_random(node, feed) for node in Graph(found.model).nodes())
    name = found.name.removeprefix("test_")
    return Case(name, operator, found.model.SerializeToString(), feed, outputs, found.rtol, found.atol, random)


def _value(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _is_random(node: onnx.NodeProto, feed: dict[str, Any]) -> bool:
    if node.op_type == "Dropout" and len(node.input) == 3:
        return all(feed.get(name, True) for name in node.input[1:])  # A ratio above 0, in training mode.
    return node.op_type in _RANDOM
