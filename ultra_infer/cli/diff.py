"""The command `ultra-infer diff`, which compares two runs of a model, or two saved traces, node by node."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json, say_table, status
from ultra_infer.cli.overrides import overrides_from_flags

if TYPE_CHECKING:
    from ultra_infer.debug import Diff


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
    memory: flags.Memory = flags.DEFAULT_MEMORY_MIB,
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
    from ultra_infer.debug.report import write_report

    source_is_trace = (Path(source) / INDEX).is_file()
    if source_is_trace:
        result = debug.diff_traces(source, _other_trace(source, item, against), tolerance=tolerance)
        if output:
            write_report(result, output)
    else:
        if item is None:
            raise ConfigError("diff needs an INPUT to run the model on")
        overrides = overrides_from_flags(
            source,
            backend=backend,
            device=device,
            precision=precision,
            threads=threads,
            backend_options=backend_option,
            defects=defects,
            trust_code=trust_code,
        )
        result = debug.diff(
            source,
            item,
            against or "reference",
            output,
            tolerance=tolerance,
            memory_bytes=int(memory * flags.BYTES_PER_MIB),
            graph=graph,
            **overrides,
        )

    if as_json:
        say_json(result.to_dict())
    else:
        _print_layers(result)
        say(f"\n{result}")
    if output:
        _print_saved_files(result, output)
    if result.first_divergence:
        raise typer.Exit(1)


def _other_trace(source: str, item: str | None, against: str | None) -> str:
    """Return the trace to compare `source` with. It is given as INPUT or as --against, but not as both."""
    other_trace = item or against
    if other_trace is None or (item and against):
        raise ConfigError(f"{source} is a trace. Give one other trace to compare it with.")
    return other_trace


def _print_layers(result: "Diff") -> None:
    rows = []
    for layer in result.layers:
        own_error = "" if layer.own_error is None else f"{layer.own_error:.1e}"
        rows.append([layer.node, layer.op_type, f"{layer.error:.1e}", own_error, layer.verdict])
    say_table(["node", "operator", "error", "own error", "verdict"], rows)


def _print_saved_files(result: "Diff", output: Path) -> None:
    from ultra_infer.debug.report import REPORT

    if result.reproducer:
        status(f"saved {output / REPORT} and {result.reproducer}")
    else:
        status(f"saved {output / REPORT}")
