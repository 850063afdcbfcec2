"""`Opinion`, which is one backend's outputs for a graph, together with what decides whether it has a vote."""

from collections.abc import Mapping
from dataclasses import dataclass

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.layout import NodeLayout
from ultra_infer.runtime.selection import REFUSALS
from ultra_infer.runtime.sharing.pieces import load_layout
from ultra_infer.runtime.single_backend import LoadedBackend

RUN_FAILURES = (InferenceError, InputError)
FAILURES = (*REFUSALS, *RUN_FAILURES)
"""The errors after which a backend simply has no opinion."""


@dataclass(frozen=True)
class Opinion:
    """What the backends of one layout computed."""

    layout: NodeLayout
    outputs: Mapping[str, Array]
    backends: tuple[str, ...]
    """The backends that ran at least one node."""
    has_known_defect: bool

    @property
    def name(self) -> str:
        """The backends' names, for messages."""
        return " with ".join(self.backends)


def opinion_of(loaded: LoadedBackend, outputs: Mapping[str, Array]) -> Opinion:
    """Return a loaded backend's outputs as its opinion."""
    backends = tuple(dict.fromkeys(piece.backend for piece in loaded.placement))
    return Opinion(loaded.layout, outputs, backends, has_known_defect=bool(loaded.warnings))


def run_once(graph: Graph, inputs: Mapping[str, Array], layout: NodeLayout, option: RuntimeOption) -> Opinion:
    """Load a graph, run it on those of `inputs` that it takes, and close it. This may raise one of `FAILURES`."""
    loaded = load_layout(graph, layout, option)
    try:
        return opinion_of(loaded, loaded.run(inputs))
    finally:
        loaded.handle.close()
