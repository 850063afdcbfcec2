"""`ultra-infer tune`."""

from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.cli import flags
from ultra_infer.cli.console import complain, say, say_json, say_table, status

if TYPE_CHECKING:
    from ultra_infer.tools.tune.comparison import Verdict


class Goal(StrEnum):
    latency = "latency"
    throughput = "throughput"


def tune(
    source: flags.Source,
    output: Annotated[Path, typer.Option(help="The deployment file to write.")],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(help="Images, folders, .npz files, texts, or rows files as for batch.", metavar="INPUT..."),
    ] = None,
    goal: Annotated[Goal, typer.Option(case_sensitive=False, help="One item at a time, or many.")] = Goal.latency,
    seconds: Annotated[float, typer.Option(min=0, help="No candidate is begun after about this long.")] = 300,
    max_error: Annotated[float | None, typer.Option(min=0, help="The gate, in the task's terms.")] = None,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    option: flags.Option = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Write the fastest deployment whose answers on your inputs stay within an error budget."""
    from ultra_infer.cli.inputs import read_samples
    from ultra_infer.tools.tune.tuning import tune as search

    if not seconds >= 0 or not (max_error or 0) >= 0:
        raise ConfigError("--seconds and --max-error are numbers from 0")
    given = flags.overrides(source, backend, device, precision, threads, backend_option, option, trust_code=trust_code)
    found = search(
        source, given, partial(read_samples, inputs or []), output, goal == Goal.throughput, seconds, max_error
    )
    if as_json:
        say_json({"output": output if found.chosen else None, **asdict(found)})
    else:
        header = ["candidate", "speed", "ms an item", "quartiles", "memory MB", "error", "verdict"]
        say_table(header, map(_cells, found.candidates))
        say("Each speed comes from timing in turns with the best so far. The milliseconds drift with the machine.")
        apart = f"; {found.calibrated_on} others were set aside to calibrate" if found.calibrated_on else ""
        say(f"The error is {found.gate}, at most {found.max_error:g}, on {found.judged_on} inputs{apart}.")
    for note in found.notes:
        status(f"warning: {note}")
    if found.chosen is None:
        complain("no candidate that the flags allow has passed, so nothing is written")
        raise typer.Exit(1)
    status(f"Wrote {output}: {found.chosen.candidate}, {found.chosen.speedup:.2f} times as fast as the reference")


def _cells(row: "Verdict") -> list[str]:
    if row.quartiles is None or row.peak_memory_bytes is None:
        return [row.candidate, *[""] * 5, row.verdict]
    times = [f"{row.speedup:.2f}x", f"{row.milliseconds:.4g}", "{:.4g}-{:.4g}".format(*row.quartiles)]
    return [row.candidate, *times, f"{row.peak_memory_bytes / 1e6:,.0f}", f"{row.error:.2g}", row.verdict]
