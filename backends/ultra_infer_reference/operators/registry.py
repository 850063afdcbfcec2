"""This module keeps the table of operators, by domain, name and version of the operator set."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Operator: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Operator)

_OPERATORS: defaultdict[tuple[str, str], dict[int, Operator]] = defaultdict(dict)


def operator(name: str, since: int = 1, domain: str = "") -> Callable[[_Function], _Function]:
    """Return a decorator that registers a function as an operator, from this operator set to the next entry's.

    Beside the attributes, the function is given `output_count` if it has a parameter of that name.
    """

    def register(function: _Function) -> _Function:
        _OPERATORS[domain, name][since] = function
        return function

    return register


def find_operator(name: str, opset: int, domain: str = "") -> Operator | None:
    """Return the function that computes an operator in this operator set, or None if there is none."""
    versions = [since for since in _OPERATORS.get((domain, name), ()) if since <= opset]
    return _OPERATORS[domain, name][max(versions)] if versions else None
