"""`ultra-infer trace`."""

from pathlib import Path
from typing import Annotated

import typer

from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json, status


def trace(
    source: flags.Source,
    item: Annotated[str, typer.Argument(help="What the task takes, or an .npz file.", metavar="INPUT")],
    output: Annotated[Path | None, typer.Option(help="A folder for the tensors. Without it, they are printed.")] = None,
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--filter", metavar="PATTERN", help="Only this operator, or the tensors with this in their names."
        ),
    ] = None,
    show: Annotated[bool, typer.Option("--print", help="Print the tensors as well as saving them.")] = False,
    stop_on_nan: Annotated[bool, typer.Option("--stop-on-nan", help="Fail at the first NaN or infinity.")] = False,
    memory: flags.Memory = 1024,
    graph: flags.GraphRole = None,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    defects: flags.Defects = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Save or print a model's intermediate tensors."""
    from ultra_infer import debug

    printing = (show or output is None) and not as_json
    result = debug.trace(
        source,
        item,
        output,
        names=names or (),
        deliver=(lambda tensor, values: say(tensor.format(values) + "\n")) if printing else None,
        stop_on_nan=stop_on_nan,
        memory_bytes=int(memory * 2**20),
        graph=graph,
        **flags.overrides(
            source, backend, device, precision, threads, backend_option, defects=defects, trust_code=trust_code
        ),
    )
    if as_json:
        say_json(result.to_dict())
    where = f", saved in {output}" if output else ""
    status(f"{result.backend} on {result.device}, {result.precision}: {len(result.tensors)} tensors{where}")
    if (bad := result.stopped_at) and bad.statistics:
        found = f"{bad.statistics.nan} NaN and {bad.statistics.inf} infinite values"
        (status if as_json else say)(f"stopped at the node {bad.node!r} ({bad.op_type}): {bad.name!r} has {found}")
        raise typer.Exit(1)
