"""`ultra-infer conformance`."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.files import replacing
from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json, say_table

if TYPE_CHECKING:
    from ultra_infer.conformance import Result


def conformance(
    backend: Annotated[str | None, typer.Option(help="The backend to judge.")] = None,
    operators: Annotated[bool, typer.Option("--operators", help="Add ONNX's own operator cases.")] = False,
    only: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Only this operator, or the cases with this in their names.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    defects: flags.Defects = None,
    as_json: flags.Json = False,
) -> None:
    """Judge a backend. With --operators and no --backend, judge automatic selection on the operator cases."""
    from ultra_infer.conformance import reports, run_contract, run_operators
    from ultra_infer.conformance.results import FAILURES
    from ultra_infer.contract.option import USUAL_DEVICE, RuntimeOption
    from ultra_infer.runtime.selection import probe

    if backend is None and not operators:
        raise ConfigError("name the backend to judge with --backend. `ultra-infer backends` lists them.")
    option = RuntimeOption(
        backend=backend,
        device=device or USUAL_DEVICE,
        precision=precision,
        threads=threads,
        backend_options=flags.by_backend(backend_option, backend),
        defects=defects or "apply",
    ).snapshot()
    notes = probe(str(option.backend), option).notes if backend and option.backend != "fastest" else ()
    suites = {}
    if backend and not (operators and only):
        suites["contract"] = run_contract(option, only)
    if operators:
        suites["operators"] = run_operators(option, only)
    if junit:
        with replacing(junit) as scratch:
            scratch.write_bytes(reports.as_junit(suites))
    if as_json:
        say_json({"backend": option.backend, "device": option.device, "notes": notes, **reports.as_json(suites)})
    else:
        for name, results in suites.items():
            _show(name, results, every_reason=bool(only))
        for note in notes:
            say(f"note: {note}")
    if any(result.outcome in FAILURES for results in suites.values() for result in results):
        raise typer.Exit(1)


def _show(suite: str, results: "list[Result]", every_reason: bool) -> None:
    from ultra_infer.conformance.reports import OUTCOMES, counts
    from ultra_infer.conformance.results import FAILURES, PASSES

    groups = [(group, list(found)) for group, found in groupby(results, lambda result: result.group)]
    if suite == "operators":  # Two hundred rows that are all right would hide the rest.
        groups = [(group, found) for group, found in groups if any(r.outcome not in PASSES for r in found)]
    rows = [[group, *counts(suite, found).values()] for group, found in [*groups, ("total", results)]]
    say_table([suite, *OUTCOMES[suite]], rows)
    for result in sorted(results, key=lambda result: result.outcome in FAILURES):
        if result.outcome in (*FAILURES, "unsupported") or (every_reason and result.outcome not in PASSES):
            say(f"{result.outcome}: {result.case}: {result.detail}")
    say()
