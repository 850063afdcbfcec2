"""The command `ultra-infer trace`, which runs a model once and saves or prints the tensors between its nodes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json, status
from ultra_infer.cli.overrides import overrides_from_flags

if TYPE_CHECKING:
    from ultra_infer.debug import TracedTensor
    from ultra_infer.ir.tensor import Array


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
    """Save or print a model's intermediate tensors."""
    from ultra_infer import debug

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
    prints_tensors = (show or output is None) and not as_json
    result = debug.trace(
        source,
        item,
        output,
        names=names or (),
        deliver=_print_tensor if prints_tensors else None,
        stop_on_nan=stop_on_nan,
        memory_bytes=int(memory * flags.BYTES_PER_MIB),
        graph=graph,
        **overrides,
    )

    if as_json:
        say_json(result.to_dict())
    summary = f"{result.backend} on {result.device}, {result.precision}: {len(result.tensors)} tensors"
    if output:
        summary += f", saved in {output}"
    status(summary)

    bad_tensor = result.stopped_at
    if bad_tensor and bad_tensor.statistics:
        message = (
            f"stopped at the node {bad_tensor.node!r} ({bad_tensor.op_type}): {bad_tensor.name!r} has "
            f"{bad_tensor.statistics.nan} NaN and {bad_tensor.statistics.inf} infinite values"
        )
        if as_json:  # Stdout must hold nothing but the JSON.
            status(message)
        else:
            say(message)
        raise typer.Exit(1)


def _print_tensor(tensor: "TracedTensor", values: "Array") -> None:
    say(tensor.format(values) + "\n")
