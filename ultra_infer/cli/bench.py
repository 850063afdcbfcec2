"""`ultra-infer bench`."""

from typing import Annotated, Any

import typer

from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json, say_table

_COLUMNS = {
    "latency_ms": ("latency ms", "{:.4g}"),
    "latency_quartiles_ms": ("quartiles", "{0[0]:.4g}-{0[1]:.4g}"),
    "items_per_second": ("items/s", "{:,.1f}"),
    "first_token_seconds": ("first token s", "{:.3f}"),
    "prefill_tokens_per_second": ("prefill tokens/s", "{:,.0f}"),
    "decode_tokens_per_second": ("decode tokens/s", "{:.1f}"),
    "peak_memory_megabytes": ("memory MB", "{:,.0f}"),
    "load_seconds": ("load s", "{:.1f}"),
    "error": ("error", "{:.1e}"),
    "kl": ("KL", "{:.4f}"),
}


def bench(
    source: flags.Source,
    sample: Annotated[str | None, typer.Argument(help="What to time; else a made-up input.", metavar="[INPUT]")] = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to time each row.")] = 3.0,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    option: flags.Option = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Measure latency, throughput, memory and error for each backend and precision."""
    from ultra_infer.cli.inputs import read_items
    from ultra_infer.tools.bench import bench as measure

    given = flags.overrides(source, backend, device, precision, threads, backend_option, option, trust_code=trust_code)
    read_sample = (lambda reader: read_items(reader, [sample])[0].value) if sample else None
    rows = measure(source, given, read_sample, seconds)
    if as_json:
        say_json(rows)
    else:
        _show(rows)
    if all(row["refused"] for row in rows):
        raise typer.Exit(2)


def _show(rows: list[dict[str, Any]]) -> None:
    measured = [row | {"peak_memory_megabytes": row["peak_memory_bytes"] / 1e6} for row in rows if not row["refused"]]
    columns = {key: column for key, column in _COLUMNS.items() if measured and key in measured[0]}
    say_table(
        ["backend", "precision", *(title for title, _ in columns.values())],
        (
            [row["backend"], row["precision"], *(form.format(row[key]) for key, (_, form) in columns.items())]
            for row in measured
        ),
    )
    for row in rows:
        if row["refused"]:
            say(f"{row['backend']} {row['precision']}: {row['refused']}")
