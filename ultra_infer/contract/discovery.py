"""Finding the installed backends through the entry-point group `ultra_infer.backends`.

`RuntimeOption` needs the backends' names, file formats and devices, and `Backend` needs `RuntimeOption`. So this
module knows a backend's class only as a `BackendDeclaration`. Code that runs a backend gets it from `registry`.
"""

import contextlib
import functools
from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import Protocol

from ultra_infer.base.errors import BackendUnavailableError, ConfigError, suggest
from ultra_infer.compat.aliases import BACKEND_ALIASES

ENTRY_POINT_GROUP = "ultra_infer.backends"


class BackendDeclaration(Protocol):
    """What a backend's class declares about itself, before any engine is loaded."""

    formats: tuple[str, ...]
    devices: tuple[str, ...]


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    return {entry_point.name.lower(): entry_point for entry_point in entry_points(group=ENTRY_POINT_GROUP)}


def rescan() -> None:
    """Forget which backends are installed, so that the next look-up reads the entry points again."""
    _entry_points.cache_clear()


def names() -> list[str]:
    """Return the names of the installed backends, in alphabetical order."""
    return sorted(_entry_points())


def canonical(name: object, also: Sequence[str] = ()) -> str:
    """Return a backend's standard name, given that name or an alias in any letter case.

    An unknown name raises `ConfigError`, which may suggest a word of `also` as well as a backend.
    """
    spelling = str(name).strip().lower()
    standard_name = BACKEND_ALIASES.get(spelling, spelling)
    if standard_name not in _entry_points():
        rescan()  # The backend may have been installed since the last scan.
    # A backend that has an alias is known even where it is not installed. Loading it will report that.
    if standard_name in _entry_points() or standard_name in BACKEND_ALIASES.values():
        return standard_name
    choices = [*names(), *also, *BACKEND_ALIASES]
    raise ConfigError(f"unknown backend {name!r}. {suggest(name, choices)}")


def import_backend(name: str) -> BackendDeclaration:
    """Import and return the class of the backend with this standard name."""
    if name not in _entry_points():
        raise BackendUnavailableError(f"the backend {name!r} is not installed. Installed: {', '.join(names())}.")
    entry_point = _entry_points()[name]
    try:
        backend: BackendDeclaration = entry_point.load()
    except Exception as error:  # A broken plugin must not take the other backends down.
        raise BackendUnavailableError(
            f"the backend {name!r} ({entry_point.value}) failed to import: {error}"
        ) from error
    return backend


def formats() -> set[str]:
    """Return the file suffixes that the installed backends read. A broken plugin is passed over."""
    suffixes: set[str] = set()
    for name in names():
        with contextlib.suppress(BackendUnavailableError, AttributeError):
            suffixes.update(import_backend(name).formats)
    return suffixes
