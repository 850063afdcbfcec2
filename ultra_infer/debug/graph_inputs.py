"""Finding one graph of a deployment, and what its task gives it for an item."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import AccuracyWarning, ConfigError, InputError, suggest
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.deploy.description import describe
from ultra_infer.deploy.loading import load
from ultra_infer.deploy.plan import make_plan
from ultra_infer.ir.arrays import read_arrays


def find_graph(
    source: str | os.PathLike[str], item: Any, role: str | None, overrides: Mapping[str, Any]
) -> tuple[RuntimeOption, Mapping[str, Any]]:
    """A graph's option, and what the task gives it for `item`. Arrays, or an .npz file, are given to it as they are."""
    plan = make_plan(describe(source, overrides))
    role = role or next(iter(plan.graphs))
    if role not in plan.graphs:
        raise ConfigError(f"there is no graph {role!r}. {suggest(role, plan.graphs)}")
    is_path = isinstance(item, str | os.PathLike)
    if is_path and (plan.task in ("tensor", "chain") or os.fspath(item).lower().endswith(".npz")):
        item = read_arrays(Path(item))
    if not isinstance(item, Mapping):
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning), load(source, **overrides) as task:
            given = task.graph_inputs(item)
        if role not in given:
            raise InputError(f"this input never reaches the graph {role!r}")
        item = given[role]
    return plan.graphs[role], item
