"""The part of `RuntimeOption` that FastDeploy's calls read and write."""

import os
from typing import Any, Protocol

from ultra_infer.ir.graph import Graph

AUTOMATIC = -1
"""FastDeploy's value for a number that is left to the engine, such as the thread count."""


class OptionFields(Protocol):
    """The fields of a `RuntimeOption`. That class inherits from this package, so it cannot be imported here."""

    model: str | os.PathLike[str] | bytes | Graph | None
    backend: str | None
    device: str
    precision: str | None
    threads: int | None
    shapes: dict[str, Any]
    backend_options: dict[str, dict[str, Any]]


def set_thread_count(option: OptionFields, count: int) -> None:
    """Store a thread count that is given in FastDeploy's way, where -1 stands for our None."""
    option.threads = None if count == AUTOMATIC else count


def set_backend_option(option: OptionFields, backend: str, key: str, value: object) -> None:
    """Store a setting in one backend's section of `backend_options`."""
    option.backend_options.setdefault(backend, {})[key] = value
