"""From an option to a backend that is ready to run: lowered, protected, converted and compiled."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx

from ultra_infer.base.errors import ModelError, UltraInferError, UnsupportedError
from ultra_infer.base.machine import usable_cores
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.graph import float_precision, is_quantised
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import TensorInfo
from ultra_infer.runtime.gate import Gate
from ultra_infer.runtime.inputs import check_ranges
from ultra_infer.runtime.protection import apply_defects, work_around
from ultra_infer.runtime.selection import REFUSALS, Candidate, all_refused

logger = logging.getLogger(__name__)

_MOST_ATTEMPTS = 8


@dataclass(frozen=True)
class Loaded:
    name: str
    version: str
    gate: Gate
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    precision: str
    warnings: tuple[str, ...]
    memory_before: int | None


def load_first(ranked: Sequence[Candidate], option: RuntimeOption) -> Loaded:
    refusals: list[UltraInferError] = []
    for one in ranked:
        try:
            return load_on(one, option)
        except REFUSALS as error:
            if len(ranked) == 1:
                raise
            logger.info("%s", error)
            refusals.append(error)
    raise all_refused(refusals)


def load_on(one: Candidate, option: RuntimeOption) -> Loaded:
    graph = option.graph() if option.model_format == ".onnx" else None
    precision = option.precision or _stored_precision(graph)
    option = copy.copy(option)
    option.backend, option.threads = one.name, option.threads or usable_cores()
    with _refusing(one.name, graph), contextlib.ExitStack() as stack:
        _check_abilities(one, option, graph)
        memory = one.backend.device_memory(option)
        gate, warnings = _start(one, option, one.backend.lower(graph, option)) if graph else (_init(one, option), [])
        stack.callback(gate.close)
        with gate as backend:
            inputs, outputs = tuple(backend.get_input_infos()), tuple(backend.get_output_infos())
        check_ranges(option.shapes, inputs)
        stack.pop_all()
    return Loaded(
        one.name,
        one.version,
        gate,
        inputs,
        outputs,
        precision,
        tuple(f"{one.name} {text}" for text in warnings),
        memory,
    )


def _check_abilities(one: Candidate, option: RuntimeOption, graph: Graph | None) -> None:
    if option.precision and option.precision not in one.support.precisions:
        raise UnsupportedError(
            f"it cannot compute in {option.precision} on this {option.device_kind}, "
            f"only in {', '.join(one.support.precisions)}"
        )
    if graph is None and option.model_format not in one.backend.formats:
        raise UnsupportedError(f"it reads {', '.join(one.backend.formats)} files, not {option.model_format}")
    for info in (*graph.inputs, *graph.outputs) if graph else ():
        if info.dtype.name not in one.support.dtypes:
            raise UnsupportedError(f"it cannot pass {info.dtype} in or out, which {info.name!r} needs")


def _start(one: Candidate, option: RuntimeOption, graph: Graph) -> tuple[Gate, list[str]]:
    """Where the engine complains of an operator, tries again without it. Its first complaint is the one raised."""
    rules = [rule for rule in one.backend.defects if rule.holds_for(one.version, option.device_kind)]
    complaints: list[Exception] = []
    for _ in range(_MOST_ATTEMPTS):
        graph, warnings = apply_defects(graph, rules if option.defects == "apply" else ())
        try:
            return _init(one, _with_graph(one, option, graph)), warnings
        except Exception as error:
            if isinstance(error, UltraInferError | Warning | MemoryError) and not isinstance(error, UnsupportedError):
                raise
            complaints.append(error)
        if (simpler := work_around(graph, str(complaints[-1]))) is None:
            break
        logger.info("trying %s again with simpler operators, after: %s", one.name, complaints[-1])
        graph = simpler
    raise complaints[0]


def _with_graph(one: Candidate, option: RuntimeOption, graph: Graph) -> RuntimeOption:
    given = copy.copy(option)
    if graph is not option.graph():
        given.model = graph
    if ".onnx" not in one.backend.formats:
        folder = option.cache().folder(
            "converted",
            [one.name, one.version, one.support.hardware, given.cache_key()],
            lambda new: one.backend.convert(graph, new, given),
            repr(option.graph()),
        )
        given.model = next(path for path in folder.iterdir() if path.suffix in one.backend.formats)
    return given


def _init(one: Candidate, option: RuntimeOption) -> Gate:
    backend = one.backend()
    gate = Gate(one.name, backend)
    with contextlib.ExitStack() as stack:
        stack.callback(gate.close)
        backend.init(option)
        stack.pop_all()
    option.drop_parsed_graph()  # A backend may keep the option, but should not keep the weights twice.
    return gate


def _stored_precision(graph: Graph | None) -> str:
    if graph is None:
        return "as stored"
    narrow = (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
    if is_quantised(graph):
        return "int4" if any(tensor.data_type in narrow for tensor in graph.tensors()) else "int8"
    return float_precision(graph)


@contextlib.contextmanager
def _refusing(name: str, graph: Graph | None) -> Iterator[None]:
    """Puts the backend's name on a refusal, and tells a model's fault from an engine's limit."""
    try:
        yield
    except REFUSALS as error:
        raise type(error)(f"{name} refuses the model: {error}") from error
    except (UltraInferError, Warning, MemoryError):
        raise
    except Exception as error:
        if graph is not None and (fault := _fault_in(graph)):
            raise ModelError(f"{name} refuses the model, which is not valid ONNX: {fault}") from error
        kind = ModelError if graph is None else UnsupportedError
        raise kind(f"{name} cannot load the model: {str(error).strip() or repr(error)}") from error


def _fault_in(graph: Graph) -> str | None:
    if graph.path is None and graph.weight_files:
        return None  # The checker would look for the weights in the working directory.
    try:
        onnx.checker.check_model(graph.path or graph.model)
    except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
        return " ".join(str(error).split())
    return None
