"""One point of the search: how each graph runs, the batch size, and the task's options."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ultra_infer.tasks.tuning import Switch


@dataclass(frozen=True)
class GraphConfig:
    """How one graph runs."""

    backend: str
    precision: str | None = None
    threads: int | None = None
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    calibrated: Path | None = None
    """An int8 graph that takes the place of the model's own."""
    float_share: float = 0.0
    """The share of that graph's first layers that stay in floats."""

    def __str__(self) -> str:
        precision = self.precision or "as stored"
        if self.calibrated and precision != "int8":
            precision = f"int8+{precision}"

        words = [self.backend, precision]
        if self.float_share:
            words.append(f"from {self.float_share:.0%} on")
        if self.threads:
            words.append("1 thread" if self.threads == 1 else f"{self.threads} threads")
        if self.shapes:
            words.append("static")
        return " ".join(words)


@dataclass(frozen=True)
class Configuration:
    """A candidate deployment, as its differences from the user's."""

    graphs: Mapping[str, GraphConfig]
    """By role."""
    batch_size: int | None = None
    switches: Mapping[Switch, bool] = field(default_factory=dict)

    def with_graph(self, role: str, **changes: Any) -> Self:
        """Return a copy in which one graph has other settings."""
        return replace(self, graphs={**self.graphs, role: replace(self.graphs[role], **changes)})

    def with_switch_on(self, switch: Switch) -> Self:
        return replace(self, switches={**self.switches, switch: True})

    @property
    def is_lossy(self) -> bool:
        """Whether it gives up accuracy on purpose."""
        has_narrow_graph = any(graph.precision not in (None, "fp32") for graph in self.graphs.values())
        return has_narrow_graph or any(switch.lossy and is_on for switch, is_on in self.switches.items())

    def __str__(self) -> str:
        if len(self.graphs) > 1:
            parts = [f"{role}: {graph}" for role, graph in self.graphs.items()]
        else:
            parts = [str(graph) for graph in self.graphs.values()]
        if self.batch_size:
            parts.append(f"batch {self.batch_size}")
        parts += [switch.option for switch, is_on in self.switches.items() if is_on]
        return ", ".join(parts)
