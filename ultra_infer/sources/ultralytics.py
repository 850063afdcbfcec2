"""What Ultralytics' exporters write into an ONNX model's metadata."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.ir.graph import Graph

_TAIL_BYTES = 2**20


def is_detector(path: Path) -> bool:
    """The metadata ends the file, so a look at the end spares most models from being parsed."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        if path.suffix.lower() != ".onnx" or b"\n\x05names\x12" not in file.read():
            return False
    graph = Graph.load(path)
    if "task" in graph.metadata:
        return graph.metadata["task"] == "detect"
    return graph.metadata.keys() & {"stride", "imgsz"} != set() and [len(i.shape or ()) for i in graph.outputs] == [3]


def defaults(metadata: Mapping[str, str]) -> dict[str, Any]:
    """`labels`, `size` and `layout`, each where it is stated."""
    if metadata.get("task", "detect") != "detect" or metadata.get("head") == "RTDETRDecoder":
        kind = metadata.get("head") or metadata["task"]
        raise UnsupportedError(f"Ultralytics' {kind} models have no layout here. Use `task: tensor` for their outputs.")
    try:
        names, size, arguments = (ast.literal_eval(metadata.get(key, "None")) for key in ("names", "imgsz", "args"))
        found = {"labels": names and [str(names[index]) for index in range(len(names))], "size": size}
        if metadata.get("end2end") == "True" or (arguments or {}).get("nms"):
            found["layout"] = "end_to_end"
    except (ValueError, SyntaxError, TypeError, LookupError, AttributeError, RecursionError, MemoryError) as error:
        raise ModelError(f"the model's metadata is not as Ultralytics writes it: {error!r}") from error
    return {key: value for key, value in found.items() if value}
