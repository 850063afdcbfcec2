"""`ultra-infer tune`."""

import itertools
import os
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.cli import flags
from ultra_infer.cli.console import complain, say, say_json, say_table, status

if TYPE_CHECKING:
    from ultra_infer.tools.tune.comparison import Row

_MOST_ROWS = 10_000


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
    as_json: flags.Json = False,
) -> None:
    """Write the fastest deployment whose answers on your inputs stay within an error budget."""
    from ultra_infer.tools.tune.tuning import tune as search

    if not seconds >= 0 or not (max_error or 0) >= 0:
        raise ConfigError("--seconds and --max-error are numbers from 0")
    given = flags.overrides(source, backend, device, precision, threads, backend_option, option)
    found = search(source, given, partial(_items, inputs or []), output, goal == Goal.throughput, seconds, max_error)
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


def _cells(row: "Row") -> list[str]:
    if row.quartiles is None or row.peak_memory_bytes is None:
        return [row.candidate, *[""] * 5, row.verdict]
    times = [f"{row.speedup:.2f}x", f"{row.milliseconds:.4g}", "{:.4g}-{:.4g}".format(*row.quartiles)]
    return [row.candidate, *times, f"{row.peak_memory_bytes / 1e6:,.0f}", f"{row.error:.2g}", row.verdict]


def _items(arguments: list[str], task: str) -> list[tuple[str, Any]]:
    """Unlike in `run`, each text is a prompt of its own. A language model is asked to describe an image."""
    from ultra_infer.cli.items import read_items
    from ultra_infer.media.image import SUFFIXES
    from ultra_infer.tools.batch.rows import ROWS_SUFFIXES, base_of, item_of, read_rows

    takes = {"tensor": "arrays", "chain": "arrays", "embed": "text", "diffuse": "text", "generate": "prompt"}
    found: list[tuple[str, Any]] = []
    for text in arguments:
        if text.lower().endswith(ROWS_SUFFIXES) and (" " not in text or _exists(text)):
            for row in itertools.islice(read_rows(Path(text), task), _MOST_ROWS):
                try:
                    found.append((row.key, item_of(row, takes.get(task, "image"), base_of(Path(text)))))
                except InputError as error:
                    raise InputError(f"{text}, row {row.key}: {error}") from None
        elif task == "generate" and _exists(text) and (Path(text).is_dir() or text.lower().endswith(SUFFIXES)):
            found += [(one.name, [one.value, "Describe this picture."]) for one in read_items("image", [text])]
        else:
            found += [(one.name, one.value) for one in read_items(takes.get(task, "image"), [text])]
    return found or [("", None)] * (task == "diffuse")


def _exists(text: str) -> bool:
    return os.path.exists(text)  # noqa: PTH110 - It takes a text that is too long to be a name.
