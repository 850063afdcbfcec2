"""`ultra-infer run`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.cli import flags
from ultra_infer.cli.console import status


def run(
    source: flags.Source,
    inputs: Annotated[
        list[str] | None, typer.Argument(help="Images, folders, .npz files, texts or a prompt.", metavar="INPUT...")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="A file or a folder for the results.")] = None,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    option: flags.Option = None,
    no_rebuild: flags.NoRebuild = False,
    defects: flags.Defects = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Run a model on inputs, on the fastest backend unless one is named."""
    from ultra_infer.cli.inputs import read_items
    from ultra_infer.cli.running import run_items, run_prompt
    from ultra_infer.deploy.loading import open_task
    from ultra_infer.deploy.resolving import resolve

    start = time.perf_counter()
    given = flags.overrides(
        source, backend, device, precision, threads, backend_option, option, no_rebuild, defects, trust_code=trust_code
    )
    deployment = resolve(flags.or_fastest(source, given))
    with open_task(deployment) as task:
        loaded = time.perf_counter()
        reader = task.item_reader()
        if task.gives == "image" and not output:
            raise ConfigError("this model makes a picture. Say where it goes, as in --output picture.png")
        if reader.needs_input and not inputs:
            raise ConfigError(f"the {task.task} task needs an INPUT")
        items = read_items(reader, inputs or [])

        if task.api == "chat":
            run_prompt(task, items[0], output, as_json)
            return
        failures = run_items(task, items, output, as_json, deployment.has_dumps)
        if len(items) > 1 or not failures:
            status(
                f"{task.backend_name} on {task.device}, {task.precision}: "
                f"loaded in {loaded - start:.1f} s, ran in {(time.perf_counter() - loaded) * 1e3:.0f} ms"
            )
    if failures:
        raise typer.Exit(2)
