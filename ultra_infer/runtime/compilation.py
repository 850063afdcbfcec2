"""The last two stages of loading: converting a graph to a format that the engine reads, and compiling it."""

import contextlib
import copy
from pathlib import Path

from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.graph import Graph
from ultra_infer.runtime.backend_handle import BackendHandle
from ultra_infer.runtime.selection import Candidate


def convert_model(candidate: Candidate, option: RuntimeOption, graph: Graph) -> RuntimeOption:
    """Return a copy of the option whose model is `graph`, in a form that the backend reads.

    For a backend that reads no ONNX, that is a converted file in the cache.
    """
    converted = copy.copy(option)
    was_rewritten = graph is not option.graph()
    if was_rewritten:
        converted.model = graph
    if ".onnx" not in candidate.backend.formats:
        converted.model = _converted_file(candidate, converted, graph, label=repr(option.graph()))
    return converted


def _converted_file(candidate: Candidate, option: RuntimeOption, graph: Graph, label: str) -> Path:
    """Return the graph as a file in the backend's own format. The backend converts it only if it is not cached."""
    backend = candidate.backend
    key = [candidate.name, candidate.version, candidate.support.hardware, option.cache_key()]
    folder = option.cache().folder(
        "converted", key, lambda new_folder: backend.convert(graph, new_folder, option), label
    )
    return next(path for path in folder.iterdir() if path.suffix in backend.formats)


def compile_model(candidate: Candidate, option: RuntimeOption) -> BackendHandle:
    """Return a new instance of the backend that has compiled the option's model. The caller must close it."""
    backend = candidate.backend()
    handle = BackendHandle(candidate.name, backend)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(handle.close)
        backend.init(option)
        on_failure.pop_all()
    option.drop_parsed_graph()  # A backend may keep the option, but should not keep the weights twice.
    return handle
