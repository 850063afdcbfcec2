"""Which backends could run an option here, and loading on the first that accepts the model."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx

from ultra_infer.core import registry
from ultra_infer.core.backend import Backend, DeviceSupport, Probe
from ultra_infer.core.errors import BackendUnavailableError, ModelError, UltraInferError, UnsupportedError
from ultra_infer.core.graph import Graph
from ultra_infer.core.machine import usable_cores
from ultra_infer.core.model_file import check_model_file
from ultra_infer.core.option import FASTEST, FLOAT_PRECISIONS, RuntimeOption
from ultra_infer.core.tensor import TensorInfo
from ultra_infer.graph import float_precision, is_quantised
from ultra_infer.runtime.gate import Gate
from ultra_infer.runtime.inputs import check_ranges

logger = logging.getLogger(__name__)

REFUSALS = (BackendUnavailableError, ModelError, UnsupportedError)


@dataclass(frozen=True)
class Candidate:
    name: str
    backend: type[Backend]
    version: str
    support: DeviceSupport


@dataclass(frozen=True)
class Loaded:
    name: str
    gate: Gate
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    precision: str


def probe(name: str, option: RuntimeOption) -> Probe:
    try:
        return registry.backend_class(name).probe(option)
    except UltraInferError:
        raise
    except Exception as error:
        raise BackendUnavailableError(f"the backend {name!r} failed while probing: {error!r}") from error


def candidate(name: str, option: RuntimeOption) -> Candidate:
    """Raises unless the backend has the option's device."""
    found, kind = probe(name, option), option.device_kind
    if kind not in found.devices:
        reason = found.missing.get(kind) or f"it runs only on {' and '.join({**found.devices, **found.missing})}"
        raise BackendUnavailableError(f"{name} cannot use the {kind}: {reason}")
    support = found.devices[kind]
    if option.device_index >= support.count:
        raise BackendUnavailableError(f"{name} has no {option.device}: it finds {support.count}, counted from 0")
    return Candidate(name, registry.backend_class(name), found.version, support)


def candidates(option: RuntimeOption) -> list[Candidate]:
    """The named backend alone, or else all that have the device and a rank, the best first."""
    if option.backend not in (None, FASTEST):
        return [candidate(str(option.backend), option)]
    found, reasons = [], []
    for name in registry.names():
        try:
            found.append(candidate(name, option))
        except BackendUnavailableError as error:
            logger.debug("%s", error)
            reasons.append(str(error))
    ranked = sorted((c for c in found if c.support.rank is not None), key=lambda c: c.support.rank or 0)
    if not ranked:
        raise BackendUnavailableError(_listed(f"no backend can use the {option.device} here", reasons))
    return ranked


def check_model(option: RuntimeOption) -> None:
    """Raises for what is wrong whichever backend is asked."""
    if option.model_format != ".onnx":
        check_model_file(option.model)  # type: ignore[arg-type]
        return
    graph = option.graph()
    check_ranges(option.shapes, graph.inputs)
    if option.precision not in (None, *FLOAT_PRECISIONS) and not is_quantised(graph):
        raise UnsupportedError(
            f"precision {option.precision} needs a quantised graph, and this one is "
            f"{float_precision(graph)}. A runtime never quantises a model by itself."
        )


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


def all_refused(refusals: Sequence[UltraInferError]) -> UltraInferError:
    kind = ModelError if any(isinstance(error, ModelError) for error in refusals) else UnsupportedError
    return kind(_listed("no backend accepts this model", [str(error) for error in refusals]))


def prepare_for(one: Candidate, option: RuntimeOption) -> RuntimeOption:
    """The option as the backend's `init` gets it. Raises what can be known without compiling."""
    option = copy.copy(option)
    option.backend, option.threads = one.name, option.threads or usable_cores()
    if option.precision and option.precision not in one.support.precisions:
        raise UnsupportedError(
            f"it cannot compute in {option.precision} on this {option.device_kind}, "
            f"only in {', '.join(one.support.precisions)}"
        )
    if option.model_format != ".onnx":
        if option.model_format not in one.backend.formats:
            raise UnsupportedError(f"it reads {', '.join(one.backend.formats)} files, not {option.model_format}")
        return option
    graph = option.graph()
    for info in (*graph.inputs, *graph.outputs):
        if info.dtype.name not in one.support.dtypes:
            raise UnsupportedError(f"it cannot pass {info.dtype} in or out, which {info.name!r} needs")
    lowered = one.backend.lower(graph, option)
    if ".onnx" not in one.backend.formats:
        option.model = lowered
        converted = option.cache().folder(
            "converted",
            [one.name, one.version, one.support.hardware, option.cache_key()],
            lambda new: one.backend.convert(lowered, new, option),
            repr(graph),
        )
        option.model = next(path for path in converted.iterdir() if path.suffix in one.backend.formats)
    elif lowered is not graph:
        option.model = lowered
    return option


def load_on(one: Candidate, option: RuntimeOption) -> Loaded:
    graph = option.graph() if option.model_format == ".onnx" else None
    with _refusing(one.name, graph), contextlib.ExitStack() as stack:
        prepared = prepare_for(one, option)
        backend = one.backend()
        gate = Gate(one.name, backend)
        stack.callback(gate.close)
        backend.init(prepared)
        prepared._parsed = None  # A backend may keep the option, but should not keep the weights twice.
        inputs, outputs = tuple(backend.get_input_infos()), tuple(backend.get_output_infos())
        check_ranges(option.shapes, inputs)
        stack.pop_all()
    return Loaded(one.name, gate, inputs, outputs, option.precision or _stored_precision(graph))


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


def _listed(headline: str, reasons: Sequence[str]) -> str:
    return "\n  ".join([f"{headline}:", *reasons])
