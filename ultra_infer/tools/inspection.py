"""What a graph is, and what each backend says to it."""

import copy
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import AccuracyWarning
from ultra_infer.contract import registry
from ultra_infer.contract.option import FASTEST, RuntimeOption, parse_backend
from ultra_infer.ir.model_file import files_of
from ultra_infer.ir.tensor import TensorInfo
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.runtime.selection import REFUSALS


@dataclass(frozen=True)
class GraphReport:
    path: Path
    size_bytes: int
    opset: int | None
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    operators: dict[str, int]
    objections: dict[str, list[str]]
    """By backend: its refusal, or its warnings."""

    def to_dict(self) -> dict[str, Any]:
        sides = {"inputs": self.inputs, "outputs": self.outputs}
        return vars(self) | {side: [vars(i) | {"dtype": i.dtype.name} for i in infos] for side, infos in sides.items()}


def inspect_graph(option: RuntimeOption, only: str | None = None) -> GraphReport:
    """Loads the graph on every backend, or on `only`: nothing less shows all that an engine objects to."""
    path = Path(str(option.model))
    graph = option.graph() if option.model_format == ".onnx" else None
    inputs, outputs = (graph.inputs, graph.outputs) if graph else ([], [])
    objections = {}
    for name in registry.names() if only is None or parse_backend(only) == FASTEST else [parse_backend(only)]:
        named = copy.copy(option)
        named.backend = name
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AccuracyWarning)
            try:
                with Runtime(named) as runtime:
                    inputs, outputs = runtime.inputs, runtime.outputs
                objections[name] = [str(w.message) for w in caught if issubclass(w.category, AccuracyWarning)]
            except REFUSALS as error:
                objections[name] = [str(error)]
    if graph is None:
        size = sum(file.stat().st_size for file in files_of(path))
        return GraphReport(path, size, None, inputs, outputs, {}, objections)
    operators = Counter(f"{node.domain}.{node.op_type}".removeprefix(".") for node in graph.nodes())
    size = sum(file.stat().st_size for file in (path, *graph.weight_files))
    return GraphReport(path, size, graph.opset, inputs, outputs, dict(operators.most_common()), objections)
