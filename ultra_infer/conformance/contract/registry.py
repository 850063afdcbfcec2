"""This module keeps the list of the contract's cases, which the decorator `case` adds to."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ultra_infer.conformance.contract.backend_under_test import BackendUnderTest

CaseFunction: TypeAlias = Callable[[BackendUnderTest], None]


@dataclass(frozen=True)
class ContractCase:
    """One test of the contract."""

    name: str
    """The full name, such as "calls.inputs_are_bound_by_name"."""
    group: str
    """The name of the module that defines the case."""
    function: CaseFunction
    required: bool
    """No backend may declare this case unsupported."""
    own_process: bool
    """The case needs a process in which nothing has run, and no other case should use that process afterwards."""


CASES: dict[str, ContractCase] = {}
"""The cases by their full names, in the order in which they run."""


def case(
    *, name: str = "", required: bool = False, own_process: bool = False
) -> Callable[[CaseFunction], CaseFunction]:
    """Return a decorator that adds a function to `CASES`. Without `name`, the case is named after the function."""

    def register(function: CaseFunction) -> CaseFunction:
        definition = function.func if isinstance(function, functools.partial) else function
        _, _, group = definition.__module__.rpartition(".")
        full_name = f"{group}.{name or function.__name__}"
        CASES[full_name] = ContractCase(full_name, group, function, required, own_process)
        return function

    return register
