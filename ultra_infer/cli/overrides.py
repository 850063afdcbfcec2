"""Turning the flags that commands share into overrides of a deployment's keys.

The loader is imported inside the functions, so that `--help` does not wait for it.
"""

import json
from typing import TYPE_CHECKING, Any

from ultra_infer.base.errors import ConfigError

if TYPE_CHECKING:
    from ultra_infer.deploy.description import Description


def overrides_from_flags(
    source: str,
    *,
    backend: str | None,
    device: str | None,
    precision: str | None,
    threads: int | None,
    backend_options: list[str] | None,
    trust_code: bool,
    options: list[str] | None = None,
    no_rebuild: bool = False,
    defects: str | None = None,
    verify: str | None = None,
    fallback: list[str] | None = None,
) -> dict[str, Any]:
    """Return the deployment keys that the flags set. A flag that was not given sets none, so the file's value stands.

    `source` is read only to learn which backend a --backend-option without a prefix is for.
    """
    from ultra_infer.deploy.description import describe

    values = {
        "backend": backend,
        "device": device,
        "precision": precision,
        "threads": threads,
        "defects": defects,
        "verify": verify,
        "fallback": fallback or None,
    }
    overrides: dict[str, Any] = {key: value for key, value in values.items() if value is not None}
    if trust_code:
        overrides["trust_code"] = True
    if backend_options:
        named_backend = describe(source, overrides).settings.backend
        overrides["backend_options"] = parse_backend_options(backend_options, named_backend)
    if options:
        overrides["options"] = _parse_assignments(options, "--option")
    if no_rebuild:
        overrides["rebuild"] = False
    return overrides


def parse_backend_options(assignments: list[str] | None, named_backend: str | None) -> dict[str, dict[str, Any]]:
    """Return the settings of --backend-option, by backend. A key without a `BACKEND.` prefix is `named_backend`'s."""
    settings_by_backend: dict[str, dict[str, Any]] = {}
    for key, value in _parse_assignments(assignments or [], "--backend-option").items():
        backend, _, setting = key.rpartition(".")
        if not backend:
            if named_backend is None or named_backend == "fastest":
                raise ConfigError(f"--backend-option {key} needs a backend. Add --backend, or write BACKEND.{key}=...")
            backend = named_backend
        settings_by_backend.setdefault(backend, {})[setting] = value
    return settings_by_backend


def describe_defaulting_to_fastest(source: str, overrides: dict[str, Any]) -> "Description":
    """Describe a deployment. If neither it nor the overrides name a backend, its backend is `fastest`."""
    from ultra_infer.deploy.description import describe

    description = describe(source, overrides)
    if description.settings.backend:
        return description
    return describe(source, overrides | {"backend": "fastest"})


def _parse_assignments(assignments: list[str], flag: str) -> dict[str, Any]:
    """Return the values of a flag that takes KEY=VALUE, by key."""
    values = {}
    for assignment in assignments:
        key, equals_sign, text = assignment.partition("=")
        key = key.strip()
        if not key or not equals_sign:
            raise ConfigError(f"{flag} takes KEY=VALUE, got {assignment!r}")
        values[key] = _parse_value(text)
    return values


def _parse_value(text: str) -> Any:
    """Return the value of a text that is valid JSON, and else the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return text
