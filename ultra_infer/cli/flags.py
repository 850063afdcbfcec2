"""The arguments that commands share, and turning them into a deployment's overrides."""

import contextlib
import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ultra_infer.base.errors import ConfigError

if TYPE_CHECKING:
    from ultra_infer.deploy.description import Description

Source = Annotated[str, typer.Argument(help="A YAML file, a hub id, a folder or a model file.", metavar="SOURCE")]
Backend = Annotated[str | None, typer.Option("--backend", help="A backend's name, or fastest.")]
Device = Annotated[str | None, typer.Option("--device", help="cpu, gpu or npu, with an optional index: gpu:1.")]
Precision = Annotated[str | None, typer.Option("--precision", help="fp32, fp16, bf16, int8 or int4.")]
Threads = Annotated[int | None, typer.Option("--threads", help="How many CPU threads compute.")]
BackendOption = Annotated[
    list[str] | None,
    typer.Option(
        "--backend-option", metavar="KEY=VALUE", help="A setting of --backend's engine, or BACKEND.KEY=VALUE."
    ),
]
Option = Annotated[list[str] | None, typer.Option("--option", metavar="KEY=VALUE", help="A setting of the task.")]
NoRebuild = Annotated[bool, typer.Option("--no-rebuild", help="Fail on whatever `prepare` has not cached.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the Python code that a model folder's own deploy.yaml names.")
]
Defects = Annotated[str | None, typer.Option("--defects", help="apply, or ignore: the rules for known defects.")]
Memory = Annotated[
    float, typer.Option("--memory", metavar="MIB", min=0.001, max=2**24, help="The budget for tensors held at once.")
]
GraphRole = Annotated[str | None, typer.Option("--graph", metavar="ROLE", help="Which graph; else the first.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def overrides(
    source: str,
    backend: str | None,
    device: str | None,
    precision: str | None,
    threads: int | None,
    backend_options: list[str] | None,
    options: list[str] | None = None,
    no_rebuild: bool = False,
    defects: str | None = None,
    *,
    trust_code: bool,
) -> dict[str, Any]:
    from ultra_infer.deploy.description import describe

    given = {"backend": backend, "device": device, "precision": precision, "threads": threads, "defects": defects}
    found: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if trust_code:
        found["trust_code"] = True
    if backend_options:
        found["backend_options"] = by_backend(backend_options, describe(source, found).settings.backend)
    if options:
        found["options"] = _pairs(options, "--option")
    return found | {"rebuild": False} if no_rebuild else found


def by_backend(backend_options: list[str] | None, backend: str | None) -> dict[str, dict[str, Any]]:
    """`backend` is the one that a key without a prefix belongs to."""
    found: dict[str, dict[str, Any]] = {}
    for key, value in _pairs(backend_options or [], "--backend-option").items():
        owner, _, name = key.rpartition(".")
        if not owner and backend in (None, "fastest"):
            raise ConfigError(f"--backend-option {key} needs a backend. Add --backend, or write BACKEND.{key}=...")
        found.setdefault(owner or str(backend), {})[name] = value
    return found


def or_fastest(source: str, given: dict[str, Any]) -> "Description":
    """The deployment, on the fastest backend where nothing names one."""
    from ultra_infer.deploy.description import describe

    description = describe(source, given)
    return description if description.settings.backend else describe(source, given | {"backend": "fastest"})


def _pairs(texts: list[str], flag: str) -> dict[str, Any]:
    """A value is JSON if it reads as JSON, and otherwise text."""
    pairs: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key.strip() and equals):
            raise ConfigError(f"{flag} takes KEY=VALUE, got {text!r}")
        pairs[key.strip()] = value
        with contextlib.suppress(ValueError):
            pairs[key.strip()] = json.loads(value)
    return pairs
