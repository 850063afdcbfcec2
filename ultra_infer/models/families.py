"""The installed model families, found through the entry-point group `ultra_infer.models`."""

import functools
import hashlib
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from ultra_infer import nn
from ultra_infer.base.errors import ConfigError
from ultra_infer.sources.huggingface import architecture_in

logger = logging.getLogger(__name__)

GROUP = "ultra_infer.models"
_THIS_DISTRIBUTION = "ultra-infer"


@dataclass(frozen=True)
class InstalledFamily:
    """A family, with the entry point that it came from."""

    family: nn.Family
    entry_point: EntryPoint

    def __str__(self) -> str:
        return _describe(self.entry_point)

    def fingerprint(self) -> list[str]:
        """Return what changes when a plugin is upgraded or its module is edited, for the keys of cached graphs.

        It is empty for a family of ultra-infer itself, whose cached graphs outlive a release that leaves them alone.
        """
        distribution = self.entry_point.dist
        if distribution is None or distribution.name == _THIS_DISTRIBUTION:
            return []
        fingerprint = [distribution.name, distribution.version]
        source = getattr(sys.modules.get(self.entry_point.module), "__file__", None)
        if source and Path(source).is_file():
            fingerprint.append(hashlib.sha256(Path(source).read_bytes()).hexdigest())
        return fingerprint


@dataclass(frozen=True)
class FamilyIndex:
    """All installed families, and the ways to find the one for a config.json."""

    families: tuple[InstalledFamily, ...]
    failures: tuple[str, ...]
    """One sentence for each entry point that could not be loaded."""

    def architectures(self) -> list[str]:
        """Return the name of every architecture that some family builds."""
        return sorted({name for installed in self.families for name in installed.family.architectures})

    def builder_of(self, architecture: str | None) -> InstalledFamily | None:
        """Return the family that builds an architecture, if any. It is an error if several claim to."""
        builders = [installed for installed in self.families if architecture in installed.family.architectures]
        if len(builders) > 1:
            raise ConfigError(
                f"the architecture {architecture} is claimed by more than one model family: "
                f"{' and '.join(map(str, builders))}. Uninstall all but one of them."
            )
        return builders[0] if builders else None

    def by_model_type(self, config: Mapping[str, Any]) -> dict[str, InstalledFamily]:
        """Return the family that stands for each `model_type` within this config.

        A plugin may add an architecture to a `model_type` that has a family already. So the family that builds the
        config's architecture has the first claim, and then one whose entry point is named after its `model_type`.
        """
        architecture = architecture_in(config)

        def claim(installed: InstalledFamily) -> tuple[bool, bool]:
            family = installed.family
            return architecture in family.architectures, installed.entry_point.name == family.model_type

        return {installed.family.model_type: installed for installed in sorted(self.families, key=claim)}


@functools.cache
def installed_families() -> FamilyIndex:
    """Import every family, once for each process. One that fails is logged and left out."""
    families = []
    failures = []
    for entry_point in sorted(entry_points(group=GROUP), key=lambda entry_point: entry_point.name):
        try:
            families.append(InstalledFamily(_load(entry_point), entry_point))
        except Exception as error:  # Someone else's broken plugin must not take the others down.
            failure = f"The model family {_describe(entry_point)} failed to load: {type(error).__name__}: {error}"
            logger.warning("%s", failure)
            logger.debug("Its traceback:", exc_info=True)
            failures.append(failure)
    return FamilyIndex(tuple(families), tuple(failures))


def _load(entry_point: EntryPoint) -> nn.Family:
    """Import the object that an entry point names, and check that it is a family."""
    family = entry_point.load()
    if not isinstance(family, nn.Family):
        raise TypeError(f"the entry point must name an ultra_infer.nn.Family, got {type(family).__name__}")
    return family


def _describe(entry_point: EntryPoint) -> str:
    """Return an entry point's name, with the object and the package that it comes from."""
    package = f", from {entry_point.dist.name}" if entry_point.dist else ""
    return f"{entry_point.name!r} ({entry_point.value}{package})"
