"""An engine's known defect, as data."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

import onnx
from packaging.specifiers import SpecifierSet

from ultra_infer.base.errors import ConfigError
from ultra_infer.ir.node import Node

Repair: TypeAlias = Callable[[Node], Sequence[onnx.NodeProto] | None]
"""Nodes that make the same outputs from the same inputs, or None if it has none for this node."""


@dataclass(frozen=True, eq=False)
class Defect:
    """A node that matches is repaired if `repair` can do it, else warned about if `warn`, else refused."""

    operator: str
    """One name, several with spaces between them, or '*'."""
    reason: str
    """What the engine does wrong, as a clause: 'it ignores the window'."""
    _: KW_ONLY
    when: Callable[[Node], object] | None = None
    """Tests the node's attributes, types and stored values. Without it, every such node matches."""
    repair: Repair | None = None
    warn: bool = False
    versions: str = ""
    """The engine's versions that have it, as pip would write them: '<2027'. Without it, all."""
    devices: tuple[str, ...] = ("cpu", "gpu", "npu")

    def __post_init__(self) -> None:
        try:
            SpecifierSet(self.versions)
        except ValueError as error:
            raise ConfigError(f"a defect's versions are written as '>=1.2,<2', got {self.versions!r}") from error

    def holds_for(self, version: str, device: str) -> bool:
        """An engine that states no version is given no benefit of the doubt."""
        known = not (self.versions and version) or SpecifierSet(self.versions).contains(version, prereleases=True)
        return known and device in self.devices
