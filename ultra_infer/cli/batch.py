"""The command `ultra-infer batch`, which runs a model on many inputs and can resume after an interruption."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.cli import flags
from ultra_infer.cli.console import say_json, status
from ultra_infer.cli.overrides import describe_defaulting_to_fastest, overrides_from_flags


def batch(
    source: flags.Source,
    inputs: Annotated[Path, typer.Argument(help="A folder, or rows in a .csv or .jsonl file.", metavar="INPUTS")],
    output: Annotated[Path, typer.Option(help="The JSON Lines file to write, or to go on with.")],
    also: Annotated[
        list[str] | None,
        typer.Option(metavar="FORMAT=PATH", help="Also write the results in a format such as coco or yolo."),
    ] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on Ray Data; local starts a Ray.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="With --ray: how many; else as many as fit.")] = None,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    option: flags.Option = None,
    no_rebuild: flags.NoRebuild = False,
    verify: flags.Verify = None,
    fallback: flags.Fallback = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Run a model on many inputs. After an interruption, the same command goes on where it stopped."""
    from ultra_infer.tools.batch.job import run_job

    if workers and ray is None:
        raise ConfigError("--workers needs --ray. To run them on this machine, add --ray local.")

    targets = _parse_formats(also or [])
    start = time.perf_counter()
    overrides = overrides_from_flags(
        source,
        backend=backend,
        device=device,
        precision=precision,
        threads=threads,
        backend_options=backend_option,
        options=option,
        no_rebuild=no_rebuild,
        verify=verify,
        fallback=fallback,
        trust_code=trust_code,
    )
    description = describe_defaulting_to_fastest(source, overrides)
    summary = run_job(description, inputs, output, ray, workers, targets)
    seconds = time.perf_counter() - start

    if as_json:
        say_json(asdict(summary))
    added_rows = summary.inputs - summary.resumed
    status(
        f"{output} has {summary.inputs:,} rows, {summary.failed:,} of them errors. "
        f"This run added {added_rows:,} in {seconds:.1f} s."
    )


def _parse_formats(assignments: list[str]) -> dict[str, Path]:
    """Return the paths of --also, by format."""
    targets = {}
    for assignment in assignments:
        name, _, path = assignment.partition("=")
        if not path:
            raise ConfigError(f"--also takes FORMAT=PATH, as in coco=results.json; got {assignment!r}")
        targets[name.strip().lower()] = Path(path).expanduser()
    return targets
