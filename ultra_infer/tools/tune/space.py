"""The search space: a deployment's graphs, and the ways in which each could run on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ultra_infer.contract.option import FASTEST
from ultra_infer.deploy.deployment import Deployment
from ultra_infer.graph import float_precision, is_quantised
from ultra_infer.runtime.selection import Candidate
from ultra_infer.tasks.tuning import Switch
from ultra_infer.tools.bench import rival_backends
from ultra_infer.tools.tune.candidates import Configuration, GraphConfig


@dataclass(frozen=True)
class FixedSettings:
    """What the user's flags fix for every graph, so that it is not searched."""

    backend: str | None = None
    precision: str | None = None
    threads: int | None = None


class SearchSpace:
    """Answers what may be tried for each graph, by role. A pipeline's roles are those of the deployments it uses."""

    def __init__(self, deployment: Deployment, fixed: FixedSettings) -> None:
        self.fixed = replace(fixed, backend=None) if fixed.backend == FASTEST else fixed
        self.tuning = deployment.task.cls.tuning
        self.options = {role: option.snapshot() for role, option in deployment.all_graphs().items()}
        self._owners = deployment.owners()

    def backends(self, role: str) -> list[Candidate]:
        """Return the backends to try for a graph, best-ranked first."""
        return rival_backends(self.options[role], self.fixed.backend)

    def reference(self, switches: Sequence[Switch]) -> Configuration:
        """Return the most exact configuration: the best-ranked backend, at fp32, with every lossy option off."""
        graphs = {}
        for role, option in self.options.items():
            backend = self.backends(role)[0]
            if backend.support.rank is not None:  # A flag moves the reference only to a backend that has no rank.
                backend = rival_backends(option, None)[0]
            can_be_fp32 = self.stored_precision(role) == "fp32" and "fp32" in backend.support.precisions
            threads = self.fixed.threads or option.threads
            graphs[role] = GraphConfig(backend.name, "fp32" if can_be_fp32 else None, threads)
        return Configuration(graphs, switches={switch: False for switch in switches if switch.lossy})

    def allows(self, candidate: Configuration) -> bool:
        """Tell whether every graph has the backend and the precision that the flags ask for."""
        return all(
            self.fixed.backend in (None, graph.backend) and self.fixed.precision in (None, graph.precision)
            for graph in candidate.graphs.values()
        )

    def is_decoder(self, role: str) -> bool:
        """Tell whether a graph holds a KV cache. Its precision is then that of its weights."""
        owner, own_role = self._owners[role]
        return own_role == owner.decoder_role

    def is_rebuildable(self, role: str) -> bool:
        """Tell whether a graph can be built again from its checkpoint, with weights of another precision."""
        owner, own_role = self._owners[role]
        return own_role in owner.rebuildable_roles

    def stored_precision(self, role: str) -> str | None:
        """Return the most exact precision that a graph can have, or None for a file that is not ONNX."""
        if self.is_rebuildable(role):
            return "fp32"
        option = replace(self.options[role])  # The copy keeps the parsed weights out of the option.
        if option.model_format != ".onnx":
            return None
        return "int8" if is_quantised(option.graph()) else float_precision(option.graph())

    def can_calibrate(self, role: str) -> bool:
        """Tell whether an int8 graph may be made of this one."""
        if self.is_decoder(role) or self.is_rebuildable(role) or self.fixed.precision not in (None, "int8"):
            return False
        return self.stored_precision(role) == "fp32"
