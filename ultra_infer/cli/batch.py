"""`ultra-infer batch`."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.cli import flags
from ultra_infer.cli.console import say_json, status


def batch(
    source: flags.Source,
    inputs: Annotated[Path, typer.Argument(help="A folder, or rows in a .csv or .jsonl file.", metavar="INPUTS")],
    output: Annotated[Path, typer.Option(help="The JSON Lines file to write, or to go on with.")],
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on Ray Data; local starts a Ray.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="With --ray: how many; else as many as fit.")] = None,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    option: flags.Option = None,
    no_rebuild: flags.NoRebuild = False,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Run a model on many inputs. After an interruption, the same command goes on where it stopped."""
    from ultra_infer.tools.batch.job import run_job

    if workers and ray is None:
        raise ConfigError("--workers needs --ray. To run them on this machine, add --ray local.")
    start = time.perf_counter()
    given = flags.overrides(
        source, backend, device, precision, threads, backend_option, option, no_rebuild, trust_code=trust_code
    )
    summary = run_job(flags.or_fastest(source, given), inputs, output, ray, workers)
    if as_json:
        say_json(asdict(summary))
    status(
        f"{output} has {summary.inputs:,} rows, {summary.failed:,} of them errors. "
        f"This run added {summary.inputs - summary.resumed:,} in {time.perf_counter() - start:.1f} s."
    )
