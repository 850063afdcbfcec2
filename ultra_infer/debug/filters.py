"""Selects the tensors to trace, from the patterns of `trace --filter`."""

import fnmatch
from collections.abc import Sequence

from ultra_infer.base.errors import ConfigError, suggest
from ultra_infer.debug.traceable_graph import NodeOutput


def filter_tensors(tensors: Sequence[NodeOutput], patterns: Sequence[str]) -> list[NodeOutput]:
    """Return the tensors that match any pattern, in their own order. With no patterns, return them all.

    A pattern is an operator's type, a tensor's name or a node's name. If it is none of those, it is matched as a part
    of a name, or as a wildcard pattern if it has a `*`. A pattern that matches nothing is an error.
    """
    if not patterns:
        return list(tensors)
    selected_names: set[str] = set()
    for pattern in patterns:
        matches = [tensor for tensor in tensors if _matches_exactly(tensor, pattern)]
        if not matches:
            matches = [tensor for tensor in tensors if _matches_partly(tensor, pattern)]
        if not matches:
            op_types = sorted({tensor.node.op_type for tensor in tensors})
            raise ConfigError(f"no tensor matches {pattern!r}. {suggest(pattern, op_types)}")
        selected_names.update(tensor.name for tensor in matches)
    return [tensor for tensor in tensors if tensor.name in selected_names]


def _matches_exactly(tensor: NodeOutput, pattern: str) -> bool:
    return pattern in (tensor.name, tensor.node.name) or pattern.lower() == tensor.node.op_type.lower()


def _matches_partly(tensor: NodeOutput, pattern: str) -> bool:
    if "*" not in pattern:
        pattern = f"*{pattern}*"
    return fnmatch.fnmatchcase(tensor.name, pattern) or fnmatch.fnmatchcase(tensor.node.name, pattern)
