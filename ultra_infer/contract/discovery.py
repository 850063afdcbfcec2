"""Finding the installed backends through the entry-point group `ultra_infer.backends`.

`RuntimeOption` needs the backends' names, file formats and devices, and `Backend` needs `RuntimeOption`. So this
module knows a backend's class only as a `BackendDeclaration`. Code that runs a backend gets it from `registry`.
"""

import contextlib
from collections.abc import Sequence
from typing import Protocol

from ultra_infer.base.entry_points import EntryPointGroup
from ultra_infer.base.errors import BackendUnavailableError, ConfigError, suggest
from ultra_infer.compat.aliases import BACKEND_ALIASES

ENTRY_POINT_GROUP = "ultra_infer.backends"
_INSTALLED_BACKENDS = EntryPointGroup(ENTRY_POINT_GROUP)


class BackendDeclaration(Protocol):
    """What a backend's class declares about itself, before any engine is loaded."""

    formats: tuple[str, ...]
    devices: tuple[str, ...]


def rescan() -> None:
    """Forget which backends are installed, so that the next look-up reads the entry points again."""
    _INSTALLED_BACKENDS.forget()


def names() -> list[str]:
    """Return the names of the installed backends, in alphabetical order."""
    return _INSTALLED_BACKENDS.names()


def canonical(name: object, also: Sequence[str] = ()) -> str:
    """Return a backend's standard name, given that name or an alias in any letter case.

    An unknown name raises `ConfigError`, which may suggest a word of `also` as well as a backend.
    """
    spelling = str(name).strip().lower()
    standard_name = BACKEND_ALIASES.get(spelling, spelling)
    # A backend that has an alias is known even where it is not installed. Loading it will report that.
    if standard_name in _INSTALLED_BACKENDS or standard_name in BACKEND_ALIASES.values():
        return standard_name
    choices = [*names(), *also, *BACKEND_ALIASES]
    raise ConfigError(f"unknown backend {name!r}. {suggest(name, choices)}")


def import_backend(name: str) -> BackendDeclaration:
    """Import and return the class of the backend with this standard name."""
    entry_points = _INSTALLED_BACKENDS.registered_as(name)
    if not entry_points:
        raise BackendUnavailableError(f"the backend {name!r} is not installed. Installed: {', '.join(names())}.")
    entry_point = entry_points[-1]  # If several packages register the name, the last one found is used.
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
