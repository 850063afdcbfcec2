"""`ultra-infer bench`."""

from dataclasses import asdict
from typing import Annotated

import typer

from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json, say_table


def bench(
    source: flags.Source,
    sample: Annotated[str | None, typer.Argument(help="What to time; else a made-up input.", metavar="[INPUT]")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each row.")] = 3.0,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    as_json: flags.Json = False,
) -> None:
    """Measure latency, throughput, memory and error for each backend and precision."""
    from ultra_infer.cli.items import read_items
    from ultra_infer.deploy.bench import bench as measure

    given = flags.overrides(source, backend, device, precision, threads, backend_option)
    rows = measure(source, given, (lambda takes: read_items(takes, [sample])[0].value) if sample else None, seconds)
    if as_json:
        say_json([asdict(row) for row in rows])
    else:
        say_table(
            ["backend", "precision", "latency ms", "quartiles", "items/s", "memory MB", "load s", "error"],
            (
                [
                    row.backend,
                    row.precision,
                    f"{row.latency_ms:.4g}",
                    "-".join(f"{ms:.4g}" for ms in row.latency_quartiles_ms or ()),
                    f"{row.items_per_second:,.1f}",
                    f"{(row.peak_memory_bytes or 0) / 1e6:,.0f}",
                    f"{row.load_seconds:.1f}",
                    f"{row.error:.1e}",
                ]
                for row in rows
                if not row.refused
            ),
        )
        for row in rows:
            if row.refused:
                say(f"{row.backend} {row.precision}: {row.refused}")
    if all(row.refused for row in rows):
        raise typer.Exit(2)
