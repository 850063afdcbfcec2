"""`ultra-infer diff`."""

from pathlib import Path
from typing import Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json, say_table, status


def diff(
    source: Annotated[str, typer.Argument(help="What `run` takes, or a trace's folder.", metavar="SOURCE")],
    item: Annotated[
        str | None, typer.Argument(help="What the task takes, an .npz file, or the other trace.", metavar="INPUT")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A backend, a precision, BACKEND:PRECISION or a trace; else reference."),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="A folder for a report and a model that shows the fault.")] = None,
    tolerance: Annotated[float | None, typer.Option(help="The largest relative error; else by precision.")] = None,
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
    """Find the node where --backend first goes wrong, or compare two saved traces."""
    from ultra_infer import debug
    from ultra_infer.debug.records import INDEX
    from ultra_infer.debug.report import REPORT, write_report

    if (Path(source) / INDEX).is_file():
        if (other := item or against) is None or (item and against):
            raise ConfigError(f"{source} is a trace. Give one other trace to compare it with.")
        result = debug.diff_traces(source, other, tolerance=tolerance)
        if output:
            write_report(result, output)
    elif item is None:
        raise ConfigError("diff needs an INPUT to run the model on")
    else:
        given = flags.overrides(
            source, backend, device, precision, threads, backend_option, defects=defects, trust_code=trust_code
        )
        given |= {"tolerance": tolerance, "memory_bytes": int(memory * 2**20), "graph": graph}
        result = debug.diff(source, item, against or "reference", output, **given)
    if as_json:
        say_json(result.to_dict())
    else:
        own = ("" if layer.own_error is None else f"{layer.own_error:.1e}" for layer in result.layers)
        rows = ([one.node, one.op_type, f"{one.error:.1e}", next(own), one.verdict] for one in result.layers)
        say_table(["node", "operator", "error", "own error", "verdict"], rows)
        say(f"\n{result}")
    if output:
        status(f"saved {' and '.join(str(path) for path in (output / REPORT, result.reproducer) if path)}")
    if result.first_divergence:
        raise typer.Exit(1)
