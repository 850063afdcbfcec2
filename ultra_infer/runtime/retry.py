"""Another attempt at compiling a graph, without the operators that the engine's error names."""

import contextlib
import logging
import re
from collections.abc import Collection

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.graph import expand, inline_functions, lower_opset, nodes_of, replace_nodes
from ultra_infer.ir.graph import Graph
from ultra_infer.runtime.backend_handle import UNWRAPPED_ERRORS

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 8
_OLDEST_OPSET = 21
"""No graph is lowered past this operator set. The steps below it changed too much to be taken by restamping a model."""


def is_engine_limit(error: Exception) -> bool:
    """Return whether an error from compiling may mean that the engine lacks an operator, so that a retry can help."""
    return isinstance(error, UnsupportedError) or not isinstance(error, UNWRAPPED_ERRORS)


class CompileRetry:
    """Keeps the errors of one backend's failed attempts at a graph, and decides what to try next."""

    def __init__(self, backend_name: str) -> None:
        self._backend_name = backend_name
        self._errors: list[Exception] = []

    def record(self, error: Exception) -> None:
        """Note the error with which an attempt failed."""
        self._errors.append(error)

    def simplify(self, graph: Graph) -> Graph:
        """Return a simpler graph to try, after the attempt at `graph` has failed.

        If nothing is left to try, raise the first attempt's error, which is the one about the user's own graph.
        """
        first_error = self._errors[0]
        last_error = self._errors[-1]
        if len(self._errors) >= _MAX_ATTEMPTS:
            raise first_error
        simpler = _without_operators_named_in(graph, str(last_error))
        if simpler is None:
            raise first_error
        logger.info("trying %s again with simpler operators, after: %s", self._backend_name, last_error)
        return simpler


def _without_operators_named_in(graph: Graph, message: str) -> Graph | None:
    """Return the graph without the operators that an error message names, or None if nothing can be done about them.

    A function operator is expanded into simpler ones. Any other gets its previous version, for which the engine may
    have a kernel. Failing both, the model's own functions are inlined.
    """
    words = set(re.findall(r"[A-Za-z][A-Za-z0-9]*", message))
    inlined = inline_functions(graph)

    expanded = replace_nodes(inlined, lambda node: expand(node) if node.op_type in words else None)
    if expanded is not inlined:
        return expanded

    newest_version = _newest_version_of(inlined, words)
    if newest_version > _OLDEST_OPSET:
        with contextlib.suppress(UnsupportedError):
            return lower_opset(inlined, newest_version - 1)

    if inlined is not graph:
        return inlined
    return None


def _newest_version_of(graph: Graph, op_types: Collection[str]) -> int:
    """Return the newest version in which the graph uses any of these standard operators, or 0 if it uses none."""
    newest = 0
    for node in nodes_of(graph):
        if node.op_type in op_types and not node.domain and node.schema:
            newest = max(newest, node.schema.since_version)
    return newest
