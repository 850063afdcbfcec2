"""The installed backends, found through the entry-point group `ultra_infer.backends`."""

import contextlib
import functools
from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from ultra_infer.base.errors import BackendUnavailableError, ConfigError, suggest
from ultra_infer.compat.fastdeploy import BACKEND_ALIASES

if TYPE_CHECKING:
    from ultra_infer.contract.backend import Backend

GROUP = "ultra_infer.backends"


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name.lower(): point for point in entry_points(group=GROUP)}


def names() -> list[str]:
    return sorted(_entry_points())


def canonical(name: object, also: Sequence[str] = ()) -> str:
    """A backend's own name, from any letter case or alias. `also` adds words to suggest."""
    word = str(name).strip().lower()
    word = BACKEND_ALIASES.get(word, word)
    if word not in _entry_points():
        _entry_points.cache_clear()  # It may have been installed since the last look.
    if word not in _entry_points() and word not in BACKEND_ALIASES.values():
        raise ConfigError(f"unknown backend {name!r}. {suggest(name, [*names(), *also, *BACKEND_ALIASES])}")
    return word


def backend_class(name: str) -> "type[Backend]":
    if name not in _entry_points():
        raise BackendUnavailableError(f"the backend {name!r} is not installed. Installed: {', '.join(names())}.")
    point = _entry_points()[name]
    try:
        loaded: type[Backend] = point.load()
    except Exception as error:  # Someone else's broken plugin must not take the others down.
        raise BackendUnavailableError(f"the backend {name!r} ({point.value}) failed to import: {error}") from error
    return loaded


def formats() -> set[str]:
    """The file suffixes that some backend reads."""
    found: set[str] = set()
    for name in names():
        with contextlib.suppress(BackendUnavailableError, AttributeError):
            found.update(backend_class(name).formats)
    return found
