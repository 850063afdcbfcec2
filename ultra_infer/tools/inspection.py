"""The facts that `ultra-infer inspect` prints about a graph: what it is made of, and how backends take it."""

import contextlib
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ultra_infer.base.accuracy_warnings import collecting_accuracy_warnings
from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.contract import registry
from ultra_infer.contract.option import FASTEST, VERIFY_OFF, RuntimeOption, parse_backend
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.model_file import files_of
from ultra_infer.ir.shapes import ShapeRange
from ultra_infer.ir.tensor import DYNAMIC, Array, TensorInfo
from ultra_infer.runtime.inputs import sample_inputs
from ultra_infer.runtime.layout import Piece
from ultra_infer.runtime.loading import load
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.runtime.selection import REFUSALS
from ultra_infer.runtime.verifying.verdict import Verification
from ultra_infer.runtime.verifying.verifier import Verifier

_MADE_UP_SIZE = 32
"""The size of a dynamic dimension other than the batch, in an input that is made up for a check."""


@dataclass(frozen=True)
class GraphReport:
    """What is known about one model file. Only an ONNX file has an opset and operators."""

    path: Path
    size_bytes: int
    """The size of the file together with its weights files."""
    opset: int | None
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    operators: dict[str, int]
    """The number of nodes of each operator, the most common first."""
    objections: dict[str, list[str]]
    """For each backend, the reason why it refuses the graph, or else its accuracy warnings."""
    placement: list[Piece]
    """Where the nodes run with the deployment's own settings. It is empty if the graph is refused."""
    verification: Verification | None
    refusal: str | None
    """Why the graph does not run with the deployment's own settings."""

    def to_dict(self) -> dict[str, Any]:
        """Return the report as a dict, for printing as JSON."""
        return vars(self) | {
            "inputs": [_tensor_as_dict(info) for info in self.inputs],
            "outputs": [_tensor_as_dict(info) for info in self.outputs],
            "placement": [asdict(piece) for piece in self.placement],
            "verification": self.verification and asdict(self.verification),
        }


@dataclass(frozen=True)
class _LoadAttempt:
    """What came of loading a graph on one backend."""

    objections: list[str]
    signature: tuple[list[TensorInfo], list[TensorInfo]] | None = None
    """The inputs and the outputs as the backend reports them, or None if it refused the graph."""


def inspect_graph(option: RuntimeOption, only: str | None = None) -> GraphReport:
    """Report on a graph, with the objections of every installed backend, or of the backend `only`.

    The graph is really loaded on each backend, because nothing less shows all that an engine objects to.
    """
    path = Path(str(option.model))
    graph = option.graph() if option.model_format == ".onnx" else None
    inputs = graph.inputs if graph else []
    outputs = graph.outputs if graph else []

    objections = {}
    for backend in _backends_to_try(only):
        attempt = _try_loading(option, backend)
        objections[backend] = attempt.objections
        if attempt.signature is not None:
            inputs, outputs = attempt.signature

    placement: list[Piece] = []
    verification = refusal = None
    try:
        placement, verification = _place_and_verify(option)
    except REFUSALS as error:
        refusal = str(error)

    files = [path, *graph.weight_files] if graph else files_of(path)
    return GraphReport(
        path=path,
        size_bytes=sum(file.stat().st_size for file in files),
        opset=graph.opset if graph else None,
        inputs=inputs,
        outputs=outputs,
        operators=_count_operators(graph) if graph else {},
        objections=objections,
        placement=placement,
        verification=verification,
        refusal=refusal,
    )


def _place_and_verify(option: RuntimeOption) -> tuple[list[Piece], Verification | None]:
    """Load the graph with its own settings, and return its pieces and its verdict. `fastest` goes by rank here.

    Without a cached verdict, a made-up input is checked. That verdict is not stored, since a real input shows more.
    """
    option = option.snapshot()
    with contextlib.closing(Verifier(load(option), option, stores_verdict=False)) as verifier:
        is_unchecked = verifier.verification is None and verifier.watches_calls
        inputs = _made_up_inputs(verifier.loaded.inputs, option) if is_unchecked else None
        if inputs is not None:
            with contextlib.suppress(InferenceError, InputError):  # Made-up values may not suit the model.
                verifier.checked_call(lambda loaded: loaded.run(inputs), lambda outputs: (inputs, outputs))
        return list(verifier.loaded.placement), verifier.verification


def _made_up_inputs(infos: tuple[TensorInfo, ...], option: RuntimeOption) -> dict[str, Array] | None:
    ranges = dict(option.shapes)
    for info in infos:
        if info.shape and info.name not in ranges:
            batch, *sizes = info.shape
            shape = [1 if batch == DYNAMIC else batch, *(_MADE_UP_SIZE if size == DYNAMIC else size for size in sizes)]
            ranges[info.name] = ShapeRange.parse(shape)
    return sample_inputs(infos, ranges)


def _backends_to_try(only: str | None) -> list[str]:
    if only is None or parse_backend(only) == FASTEST:
        return registry.names()
    return [parse_backend(only)]


def _try_loading(option: RuntimeOption, backend: str) -> _LoadAttempt:
    """Load the graph on a backend and close it again, catching the backend's refusal or its warnings."""
    backend_option = replace(option, backend=backend, fallback=(), verify=VERIFY_OFF)
    with collecting_accuracy_warnings() as messages:
        try:
            with Runtime(backend_option) as runtime:
                signature = (runtime.inputs, runtime.outputs)
        except REFUSALS as error:
            return _LoadAttempt([str(error)])
    return _LoadAttempt(messages, signature)


def _count_operators(graph: Graph) -> dict[str, int]:
    """Return how often each operator occurs, the most common first. One outside ONNX's own domain has it in front."""
    counts = Counter(f"{node.domain}.{node.op_type}" if node.domain else node.op_type for node in graph.nodes())
    return dict(counts.most_common())


def _tensor_as_dict(info: TensorInfo) -> dict[str, Any]:
    return vars(info) | {"dtype": info.dtype.name}
