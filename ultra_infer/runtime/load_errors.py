"""The wording of a failed load: which backend failed, and whether the model or the engine is at fault."""

import contextlib
from collections.abc import Iterator

import onnx

from ultra_infer.base.errors import ModelError, UltraInferError, UnsupportedError
from ultra_infer.ir.graph import Graph
from ultra_infer.runtime.backend_handle import UNWRAPPED_ERRORS, message_of
from ultra_infer.runtime.selection import REFUSALS


@contextlib.contextmanager
def explain_load_errors(backend_name: str, graph: Graph | None) -> Iterator[None]:
    """Put the backend's name on a refusal inside the block, and turn an engine's own exception into a refusal.

    `graph` is None for a model that is not ONNX.
    """
    try:
        yield
    except REFUSALS as refusal:
        raise type(refusal)(f"{backend_name} refuses the model: {refusal}") from refusal
    except UNWRAPPED_ERRORS:
        raise
    except Exception as error:
        raise _refusal_for(error, backend_name, graph) from error


def _refusal_for(error: Exception, backend_name: str, graph: Graph | None) -> UltraInferError:
    """Return a ModelError if the model is to blame for an engine's exception, and else an UnsupportedError."""
    message = f"{backend_name} cannot load the model: {message_of(error)}"
    if graph is None:
        return ModelError(message)  # The engine cannot read a file in its own format.
    fault = _fault_in(graph)
    if fault:
        return ModelError(f"{backend_name} refuses the model, which is not valid ONNX: {fault}")
    return UnsupportedError(message)


def _fault_in(graph: Graph) -> str | None:
    """Return what ONNX's checker finds wrong with the graph, on one line. None if it finds nothing, or cannot run."""
    if graph.path is None and graph.weight_files:
        return None  # The checker would look for the weights in the working directory.
    try:
        onnx.checker.check_model(graph.path or graph.model)
    except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
        return " ".join(str(error).split())
    return None
