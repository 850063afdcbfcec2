"""Which backends could run an option here."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ultra_infer.base.errors import BackendUnavailableError, ModelError, UltraInferError, UnsupportedError
from ultra_infer.contract import registry
from ultra_infer.contract.backend import Backend, DeviceSupport, Probe
from ultra_infer.contract.option import FASTEST, FLOAT_PRECISIONS, RuntimeOption
from ultra_infer.graph import float_precision, is_quantised
from ultra_infer.ir.model_file import check_model_file
from ultra_infer.runtime.inputs import check_ranges

logger = logging.getLogger(__name__)

REFUSALS = (BackendUnavailableError, ModelError, UnsupportedError)


@dataclass(frozen=True)
class Candidate:
    name: str
    backend: type[Backend]
    version: str
    support: DeviceSupport


def probe(name: str, option: RuntimeOption) -> Probe:
    try:
        return registry.backend_class(name).probe(option)
    except UltraInferError:
        raise
    except Exception as error:
        raise BackendUnavailableError(f"the backend {name!r} failed while probing: {error!r}") from error


def candidate(name: str, option: RuntimeOption) -> Candidate:
    """Raises unless the backend has the option's device."""
    kind, possible = option.device_kind, registry.backend_class(name).devices
    if kind not in possible:
        raise BackendUnavailableError(f"{name} cannot use the {kind}: it runs only on {' and '.join(possible)}")
    found = probe(name, option)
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


def all_refused(refusals: Sequence[UltraInferError]) -> UltraInferError:
    kind = ModelError if any(isinstance(error, ModelError) for error in refusals) else UnsupportedError
    return kind(_listed("no backend accepts this model", [str(error) for error in refusals]))


def _listed(headline: str, reasons: Sequence[str]) -> str:
    return "\n  ".join([f"{headline}:", *reasons])
