"""The tables of recipes, and the decorators that fill them."""

from collections.abc import Callable
from typing import TypeVar

from ultra_infer.conformance.random_graphs.draft import Draft

Recipe = Callable[[Draft], object]
Function = TypeVar("Function", bound=Recipe)

OPERATORS: dict[Recipe, int] = {}
"""The recipes for single operators, each with a weight that says how often it is drawn."""
PATTERNS: dict[Recipe, int] = {}
"""The recipes for what optimisers fuse or remove. They often miss the pattern by one detail."""


def operator(weight: int) -> Callable[[Function], Function]:
    """Register a recipe in `OPERATORS`."""
    return _register(OPERATORS, weight)


def pattern(weight: int) -> Callable[[Function], Function]:
    """Register a recipe in `PATTERNS`."""
    return _register(PATTERNS, weight)


def _register(table: dict[Recipe, int], weight: int) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        table[function] = weight
        return function

    return add
