"""This module makes the graph that a seed and a number stand for."""

import onnx

from ultra_infer.conformance.random_graphs.case import GraphCase
from ultra_infer.conformance.random_graphs.draft import Draft
from ultra_infer.conformance.random_graphs.recipes import OPERATORS, PATTERNS
from ultra_infer.conformance.random_graphs.recipes.registry import Recipe

_MAX_NODES = 6
"""No recipe is added to a graph of this many nodes. A pattern may take a graph past it."""
_SHARE_WITH_A_PATTERN = 0.45
_ATTEMPTS = 30


def make_case(seed: int, number: int) -> GraphCase:
    """Return one graph of a seed, with its inputs. It does not depend on the seed's other graphs."""
    attempt = 0
    while True:
        draft = Draft(f"{seed}/{number}/{attempt}")
        _add_nodes(draft)
        case = draft.finish()
        if case.feeds[0] and _is_valid(case):
            return case
        attempt += 1


def _add_nodes(draft: Draft) -> None:
    node_count = draft.between(2, _MAX_NODES)
    if draft.chance(_SHARE_WITH_A_PATTERN):
        if draft.chance(0.25):
            _add_one_of(draft, OPERATORS)
        _add_one_of(draft, PATTERNS)
        node_count = draft.between(1, _MAX_NODES)
    for _ in range(node_count):
        if len(draft.nodes) < node_count:
            _add_one_of(draft, OPERATORS)


def _add_one_of(draft: Draft, recipes: dict[Recipe, int]) -> None:
    """Add a recipe that fits. Each gets a few tries, or those that ask for much would be rare."""
    for _ in range(_ATTEMPTS):
        recipe = draft.weighted(recipes)
        for _ in range(4):
            with draft.attempt():
                recipe(draft)
                return


def _is_valid(case: GraphCase) -> bool:
    try:
        onnx.checker.check_model(case.model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True
