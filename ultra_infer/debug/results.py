"""The result of comparing two runs of one model: the run under test, and the run that it is compared against."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_FUSED_NODES_SHOWN = 8


@dataclass(frozen=True)
class Layer:
    """How one tensor, the `output` of a node, compares between the two runs."""

    node: str
    op_type: str
    output: str
    error: float
    """The error in a run of the whole model, which includes what the earlier nodes have added."""
    own_error: float | None
    """The error when the node gets its inputs from the other run. This is None if the node was not run that way."""
    verdict: str
    """This is "agrees", "causes" (the node makes the error) or "inherits" (the error came with its inputs)."""


@dataclass(frozen=True)
class Divergence:
    """The node, and the output of it, at which the two runs first differ."""

    node: str
    op_type: str
    output: str
    error: float
    kind: str
    """This is one of:

    "node": the node is wrong by itself.
    "fusion": the node is wrong only when it runs together with the others in `nodes`.
    "drift": no node is wrong by itself, but small errors have added up to more than the tolerance here.
    """
    nodes: tuple[str, ...] = ()
    """The nodes that go wrong together, in execution order."""


@dataclass(frozen=True)
class Diff:
    """What `diff` or `diff_traces` has found. `str` gives a summary of it."""

    backend: str
    """The backend under test and its precision, as in "openvino bf16"."""
    against: str
    """The backend and precision that it was compared against."""
    tolerance: float
    output_error: float
    """The largest error among the model's outputs."""
    first_divergence: Divergence | None
    """This is None if the two runs agree."""
    layers: list[Layer]
    """Every compared tensor, in execution order."""
    reproducer: Path | None = None
    """A small model that shows the fault. Its inputs and the expected outputs are in the same folder."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as nested dictionaries, which is what `ultra-infer diff --json` prints."""
        return asdict(self)

    def __str__(self) -> str:
        sides = f"{self.backend} against {self.against}"
        outputs = f"The outputs differ by {self.output_error:.1e}; the tolerance is {self.tolerance:g}."
        if self.first_divergence is None:
            return f"{sides}: no divergence. {outputs}"
        return f"{sides}: {_describe(self.first_divergence)}. {outputs}"


def _describe(divergence: Divergence) -> str:
    earlier_nodes = divergence.nodes[:-1]
    fused_with = ", ".join(earlier_nodes[-_FUSED_NODES_SHOWN:])
    phrases = {
        "node": "causes an error",
        "fusion": f"is right alone, but run in one piece with {fused_with} it has an error",
        "drift": "is where small errors have added up to one",
    }
    node = f"the node {divergence.node!r} ({divergence.op_type})"
    return f"{node} {phrases[divergence.kind]} of {divergence.error:.1e} in {divergence.output!r}"
