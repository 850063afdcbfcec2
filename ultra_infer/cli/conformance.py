"""The command `ultra-infer conformance`, which runs the suites that judge a backend and prints their results.

The suite 'contract' checks that a backend keeps the backend contract. The suite 'operators' runs ONNX's own cases.
The suite 'random' runs random graphs, and has other backends judge the answers.
"""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.files import replacing
from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json, say_table
from ultra_infer.cli.overrides import parse_backend_options

if TYPE_CHECKING:
    from ultra_infer.conformance import Result


def conformance(
    backend: Annotated[str | None, typer.Option(help="The backend to judge.")] = None,
    operators: Annotated[bool, typer.Option("--operators", help="Add ONNX's own operator cases.")] = False,
    random: Annotated[int | None, typer.Option(metavar="N", help="Run this many random graphs.")] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="The seed of the random graphs. The default is 0.")
    ] = None,
    failures: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Where shrunk random graphs go. The default is a temporary folder."),
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(
            metavar="PATTERN",
            help="Only this operator, the cases with this in their names, or the random graph of this number.",
        ),
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    defects: flags.Defects = None,
    as_json: flags.Json = False,
) -> None:
    """Judge a backend. With --operators or --random and no --backend, judge automatic selection."""
    from ultra_infer.conformance import reports, run_contract, run_operators, run_random
    from ultra_infer.conformance.results import FAILURES
    from ultra_infer.contract.option import FASTEST, USUAL_DEVICE, RuntimeOption
    from ultra_infer.runtime.selection import probe

    if random is None and (seed is not None or failures is not None):
        raise ConfigError("--seed and --failures belong to the random graphs. Add --random N.")
    if backend is None and not operators and random is None:
        raise ConfigError("name the backend to judge with --backend. `ultra-infer backends` lists them.")
    option = RuntimeOption(
        backend=backend,
        device=device or USUAL_DEVICE,
        precision=precision,
        threads=threads,
        backend_options=parse_backend_options(backend_option, backend),
        defects=defects or "apply",
    ).snapshot()
    notes = probe(str(option.backend), option).notes if backend and option.backend != FASTEST else ()

    suites = {}
    if random is not None:
        suites["random"] = run_random(option, random, seed or 0, pattern=only, folder=failures)
    wants_only_operators = operators and only
    if backend and not wants_only_operators and random is None:
        suites["contract"] = run_contract(option, only)
    if operators:
        suites["operators"] = run_operators(option, only)

    if junit:
        with replacing(junit) as scratch:
            scratch.write_bytes(reports.as_junit(suites))
    if as_json:
        say_json({"backend": option.backend, "device": option.device, "notes": notes, **reports.as_json(suites)})
    else:
        for suite, results in suites.items():
            _print_counts(suite, results)
            _print_reasons(results, for_every_case=bool(only))
            say()
        for note in notes:
            say(f"note: {note}")

    all_results = itertools.chain.from_iterable(suites.values())
    if any(result.outcome in FAILURES for result in all_results):
        raise typer.Exit(1)


def _print_counts(suite: str, results: "list[Result]") -> None:
    """Print a table of how often each outcome came, for each group of cases and in total."""
    from ultra_infer.conformance.reports import OUTCOMES, counts
    from ultra_infer.conformance.results import PASSES

    rows = []
    for group, members in itertools.groupby(results, lambda result: result.group):
        group_results = list(members)
        all_passed = all(result.outcome in PASSES for result in group_results)
        if suite == "random":
            continue  # Its one group is the total.
        if suite == "operators" and all_passed:
            continue  # Two hundred rows of operators that are right would hide the others.
        rows.append([group, *counts(suite, group_results).values()])
    rows.append(["total", *counts(suite, results).values()])
    say_table([suite, *OUTCOMES[suite]], rows)


def _print_reasons(results: "list[Result]", for_every_case: bool) -> None:
    """Print why cases were unsupported or undecided, and then why cases failed.

    `for_every_case` adds all that did not pass.
    """
    from ultra_infer.conformance.results import FAILURES, PASSES

    failures_last = sorted(results, key=lambda result: result.outcome in FAILURES)
    for result in failures_last:
        is_always_shown = result.outcome in FAILURES or result.outcome in ("unsupported", "undecided")
        if is_always_shown or (for_every_case and result.outcome not in PASSES):
            say(f"{result.outcome}: {result.case}: {result.detail}")
