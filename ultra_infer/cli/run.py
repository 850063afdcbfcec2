"""`ultra-infer run`."""

import contextlib
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.files import replacing
from ultra_infer.cli import flags
from ultra_infer.cli.console import complain, say, say_json, status

if TYPE_CHECKING:
    from ultra_infer.cli.items import Item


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
    as_json: flags.Json = False,
) -> None:
    """Run a model on inputs, on the fastest backend unless one is named."""
    from ultra_infer.cli import results
    from ultra_infer.cli.items import read_items
    from ultra_infer.deploy.loading import open_task
    from ultra_infer.deploy.reporting import as_dict
    from ultra_infer.ir.arrays import write_arrays

    start = time.perf_counter()
    given = flags.overrides(source, backend, device, precision, threads, backend_option, option, no_rebuild, defects)
    description = flags.or_fastest(source, given)
    failed = False
    with open_task(description) as task:
        loaded = time.perf_counter()
        if task.task == "diffuse" and not output:
            raise ConfigError("this model makes a picture. Say where it goes, as in --output picture.png")
        if not inputs and task.task != "diffuse":
            raise ConfigError(f"the {task.task} task needs an INPUT")
        items = read_items(task.takes, inputs or [])
        if task.takes == "prompt":
            _generate(task, items[0], output, as_json)
            return
        paths = results.output_paths(output, items, task.takes == "image" or task.task == "diffuse") if output else None
        dumping = paths and description.settings.dumps
        # Several batches at a time, so that the next one is decoded meanwhile.
        step = 1 if dumping or task.task == "diffuse" else task.batch_size * 4
        for first in range(0, len(items), step):
            batch = items[first : first + step]
            with task.dumping() if dumping else contextlib.nullcontext({}) as dumps:
                answers = task.batch_predict([item.value for item in batch], errors="return")
            if paths and dumps:
                write_arrays(paths[first].with_suffix(".dumps.npz"), dumps)
            for index, (item, result) in enumerate(zip(batch, answers, strict=True), first):
                if isinstance(result, Exception):
                    failed, cause = True, str(result.__cause__)
                    complain(cause if item.name in cause else f"{item.name}: {cause}")
                    continue
                if as_json:
                    how = {"backend": task.backend_name, "precision": task.precision}
                    say_json({"input": item.name, **how, **as_dict(result)})
                else:
                    say(f"{item.name}\n" * (len(items) > 1) + results.as_lines(result))
                if paths:
                    results.save(result, item, paths[index])
        if len(items) > 1 or not failed:
            status(
                f"{task.backend_name} on {task.device}, {task.precision}: "
                f"loaded in {loaded - start:.1f} s, ran in {(time.perf_counter() - loaded) * 1e3:.0f} ms"
            )
    if failed:
        raise typer.Exit(2)


def _generate(model: Any, item: "Item", output: Path | None, as_json: bool) -> None:
    from ultra_infer.cli.answers import answer

    if output and output.resolve() in {part.resolve() for part in item.value if isinstance(part, Path)}:
        raise ConfigError(f"--output would overwrite the input {output}. Choose another place.")
    result = answer(model, item.value, show=not as_json)
    if as_json:
        say_json({"input": item.name, "backend": model.backend_name, "precision": model.precision, **result.to_dict()})
    if output:
        with replacing(output / f"{item.stem}.txt" if output.is_dir() else output) as scratch:
            scratch.write_text(result.text, "utf-8")
