"""Reading the metadata that Ultralytics' exporters write into the ONNX file of a YOLO model."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.ir.graph import Graph

_DETECTION = "detect"
"""What Ultralytics writes under `task` for a model that finds boxes."""

_NAMES_ENTRY = b"\n\x05names\x12"
"""How protobuf encodes the start of a metadata entry whose key is `names`."""
_TAIL_BYTES = 2**20

_MALFORMED_VALUE_ERRORS = (ValueError, SyntaxError, TypeError, LookupError, AttributeError, RecursionError, MemoryError)


def is_detector(path: Path) -> bool:
    """Tell whether a model file is a detector that Ultralytics exported."""
    if not _may_have_class_names(path):
        return False
    graph = Graph.load(path)
    if "task" in graph.metadata:
        return graph.metadata["task"] == _DETECTION

    # Older exporters write no task. Their detectors have one output, whose axes are the batch, boxes and values.
    has_ultralytics_keys = "stride" in graph.metadata or "imgsz" in graph.metadata
    output_ranks = [len(output.shape or ()) for output in graph.outputs]
    return has_ultralytics_keys and output_ranks == [3]


def _may_have_class_names(path: Path) -> bool:
    """Tell whether a file is ONNX and seems to have `names` in its metadata.

    The metadata comes last in the file, so a look at the end spares most models from being parsed.
    """
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return path.suffix.lower() == ".onnx" and _NAMES_ENTRY in file.read()


def defaults(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Return those of a detector's `labels`, input `size` and output `layout` that its metadata states.

    Raise `UnsupportedError` for an Ultralytics model of another kind, whose outputs would be misread.
    """
    _check_is_yolo_detector(metadata)
    settings: dict[str, Any] = {}
    try:
        name_by_id = _python_value(metadata, "names")
        size = _python_value(metadata, "imgsz")
        export_arguments = _python_value(metadata, "args") or {}
        if name_by_id:
            settings["labels"] = [str(name_by_id[index]) for index in range(len(name_by_id))]
        if size:
            settings["size"] = size
        if metadata.get("end2end") == "True" or export_arguments.get("nms"):
            settings["layout"] = "end_to_end"
    except _MALFORMED_VALUE_ERRORS as error:
        raise ModelError(f"the model's metadata is not as Ultralytics writes it: {error!r}") from error
    return settings


def _check_is_yolo_detector(metadata: Mapping[str, str]) -> None:
    head = metadata.get("head")
    task = metadata.get("task", _DETECTION)
    if task != _DETECTION or head == "RTDETRDecoder":
        raise UnsupportedError(
            f"Ultralytics' {head or task} models have no layout here. Use `task: tensor` for their outputs."
        )


def _python_value(metadata: Mapping[str, str], key: str) -> Any:
    """Return a value that is written as a Python literal, or None if the key is missing. No code is run."""
    return ast.literal_eval(metadata.get(key, "None"))
