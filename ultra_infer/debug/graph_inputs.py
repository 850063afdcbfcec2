"""Finding one graph of a deployment, and what its task gives it for an item."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ultra_infer.base.accuracy_warnings import collecting_accuracy_warnings
from ultra_infer.base.errors import InputError
from ultra_infer.contract.option import VERIFY_OFF, RuntimeOption
from ultra_infer.deploy.description import describe
from ultra_infer.deploy.loading import open_task
from ultra_infer.deploy.resolving import resolve
from ultra_infer.ir.arrays import read_arrays
from ultra_infer.tasks.items import ItemReader


def find_graph(
    source: str | os.PathLike[str], item: Any, role: str | None, overrides: Mapping[str, Any]
) -> tuple[RuntimeOption, Mapping[str, Any]]:
    """Return a graph's option, and the inputs that the task first gives it for `item`. The default is the first graph.

    Arrays, or an .npz file, go to the graph as they are, unless they are what the task itself takes.
    """
    deployment = resolve(describe(source, {**overrides, "verify": VERIFY_OFF}))  # A refusal would end the search.
    graphs = deployment.all_graphs()
    role = deployment.find_role(role) if role else next(iter(graphs))
    reader = deployment.task.cls.item_reader()

    if _is_foreign_npz(item, reader):
        return graphs[role], read_arrays(Path(item))
    if isinstance(item, str | os.PathLike):
        item = reader.from_argument(os.fspath(item)) if isinstance(item, str) else reader.from_file(Path(item))
    if isinstance(item, Mapping) and reader.mapping_is_graph_inputs:
        return graphs[role], item

    with collecting_accuracy_warnings(), open_task(deployment) as task:
        inputs = task.graph_inputs(item)
    if role not in inputs:
        raise InputError(f"this input never reaches the graph {role!r}")
    return graphs[role], inputs[role]


def _is_foreign_npz(item: Any, reader: ItemReader) -> bool:
    is_npz = isinstance(item, str | os.PathLike) and os.fspath(item).lower().endswith(".npz")
    return is_npz and ".npz" not in reader.suffixes
