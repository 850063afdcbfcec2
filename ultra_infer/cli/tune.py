"""The command `ultra-infer tune`, which searches for the fastest deployment and prints what it has tried."""

import math
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.cli import flags
from ultra_infer.cli.console import complain, say, say_json, say_table, status
from ultra_infer.cli.overrides import overrides_from_flags

if TYPE_CHECKING:
    from ultra_infer.tools.tune.comparison import Verdict
    from ultra_infer.tools.tune.tuning import TuningReport

_FIGURE_TITLES = ("speed", "ms an item", "quartiles", "memory MB", "error")


class TuningGoal(StrEnum):
    """The values of --goal: whether a candidate is timed on one item at a time, or on many."""

    latency = "latency"
    throughput = "throughput"


def tune(
    source: flags.Source,
    output: Annotated[Path, typer.Option(help="The deployment file to write.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(help="Images, folders, .npz files, texts, or rows files as for batch.", metavar="INPUT..."),
    ] = None,
    goal: Annotated[
        TuningGoal, typer.Option(case_sensitive=False, help="One item at a time, or many.")
    ] = TuningGoal.latency,
    seconds: Annotated[float, typer.Option(min=0, help="No candidate is begun after about this long.")] = 300,
    max_error: Annotated[float | None, typer.Option(min=0, help="The gate, in the task's terms.")] = None,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    option: flags.Option = None,
    verify: flags.Verify = None,
    fallback: flags.Fallback = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Write the fastest deployment whose answers on your inputs stay within an error budget."""
    from ultra_infer.cli.inputs import read_samples
    from ultra_infer.tools.tune.tuning import tune as search_deployments

    # Typer refuses a negative number, but lets NaN pass.
    if math.isnan(seconds) or (max_error is not None and math.isnan(max_error)):
        raise ConfigError("--seconds and --max-error are numbers from 0")

    overrides = overrides_from_flags(
        source,
        backend=backend,
        device=device,
        precision=precision,
        threads=threads,
        backend_options=backend_option,
        options=option,
        verify=verify,
        fallback=fallback,
        trust_code=trust_code,
    )
    report = search_deployments(
        source,
        overrides,
        read_items=partial(read_samples, inputs or []),
        output=output,
        throughput=goal == TuningGoal.throughput,
        seconds=seconds,
        max_error=max_error,
    )

    if as_json:
        say_json({"output": output if report.chosen else None, **asdict(report)})
    else:
        _print_report(report)
    for note in report.notes:
        status(f"warning: {note}")

    if report.chosen is None:
        complain("no candidate that the flags allow has passed, so nothing is written")
        raise typer.Exit(1)
    status(f"Wrote {output}: {report.chosen.candidate}, {report.chosen.speedup:.2f} times as fast as the reference")


def _print_report(report: "TuningReport") -> None:
    rows = [[verdict.candidate, *_figures(verdict), verdict.verdict] for verdict in report.candidates]
    say_table(["candidate", *_FIGURE_TITLES, "verdict"], rows)
    say("Each speed comes from timing in turns with the best so far. The milliseconds drift with the machine.")

    error_line = f"The error is {report.gate}, at most {report.max_error:g}, on {report.judged_on} inputs"
    if report.calibrated_on:
        error_line += f"; {report.calibrated_on} others were set aside to calibrate"
    say(f"{error_line}.")
    if report.confidence:
        say(report.confidence.statement)
    if len(report.time_shares) > 1:
        shares = ", ".join(f"{role} {share:.0%}" for role, share in report.time_shares.items())
        say(f"The reference spent its time in {shares}.")


def _figures(verdict: "Verdict") -> list[str]:
    """Return a candidate's cells under `_FIGURE_TITLES`. They are empty if it was not timed."""
    if verdict.quartiles is None or verdict.peak_memory_bytes is None:
        return ["" for _ in _FIGURE_TITLES]
    lower_quartile, upper_quartile = verdict.quartiles
    return [
        f"{verdict.speedup:.2f}x",
        f"{verdict.milliseconds:.4g}",
        f"{lower_quartile:.4g}-{upper_quartile:.4g}",
        f"{verdict.peak_memory_bytes / 1e6:,.0f}",
        f"{verdict.error:.2g}",
    ]
