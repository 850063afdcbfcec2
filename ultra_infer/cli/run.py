"""The command `ultra-infer run`, which loads a model and reads its inputs. `running.py` then runs and prints them."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ultra_infer.base.errors import ConfigError
from ultra_infer.cli import flags
from ultra_infer.cli.console import status
from ultra_infer.cli.overrides import describe_defaulting_to_fastest, overrides_from_flags

if TYPE_CHECKING:
    from ultra_infer.tasks.items import Item
    from ultra_infer.tasks.task import Task


def run(
    source: flags.Source,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(help="Images, documents, videos, recordings, folders, texts or a prompt.", metavar="INPUT..."),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="A file or a folder for the results.")] = None,
    every: Annotated[int, typer.Option(min=1, metavar="N", help="Run on each Nth frame of a video.")] = 1,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    option: flags.Option = None,
    no_rebuild: flags.NoRebuild = False,
    defects: flags.Defects = None,
    verify: flags.Verify = None,
    fallback: flags.Fallback = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Run a model on inputs, on the fastest backend unless one is named."""
    from ultra_infer.cli.running import run_items, run_prompt
    from ultra_infer.cli.videos import is_video_input, output_files, run_video
    from ultra_infer.deploy.loading import open_task
    from ultra_infer.deploy.resolving import resolve
    from ultra_infer.runtime.verifying.verdict import with_verdict
    from ultra_infer.tasks.readers import ImageReader

    load_start = time.perf_counter()
    overrides = overrides_from_flags(
        source,
        backend=backend,
        device=device,
        precision=precision,
        threads=threads,
        backend_options=backend_option,
        options=option,
        no_rebuild=no_rebuild,
        defects=defects,
        verify=verify,
        fallback=fallback,
        trust_code=trust_code,
    )
    deployment = resolve(describe_defaulting_to_fastest(source, overrides))
    with open_task(deployment) as task:
        run_start = time.perf_counter()
        arguments = inputs or []
        takes_images = isinstance(task.item_reader(), ImageReader)
        videos = [argument for argument in arguments if takes_images and is_video_input(argument, output)]
        if every > 1 and not videos:
            raise ConfigError("--every skips frames of a video, and no INPUT is one")
        others = [argument for argument in arguments if argument not in videos]
        has_only_videos = bool(videos) and not others
        items = [] if has_only_videos else _check_and_read_inputs(task, others, output)
        video_outputs = output_files(videos, output, len(videos) + len(items))
        if task.api == "chat":
            run_prompt(task, items[0], output, as_json)
            return

        failures = 0 if has_only_videos else run_items(task, items, output, as_json, deployment.has_dumps)
        for video, video_output in zip(videos, video_outputs, strict=True):
            if not run_video(task, video, video_output, as_json, every):
                failures += 1
        # If the only item has failed, its error stays the last line.
        if len(items) + len(videos) > 1 or not failures:
            load_seconds = run_start - load_start
            run_milliseconds = (time.perf_counter() - run_start) * 1000
            line = (
                f"{task.backend_name} on {task.device}, {task.precision}: "
                f"loaded in {load_seconds:.1f} s, ran in {run_milliseconds:.0f} ms"
            )
            status(with_verdict(line, task.verification))
    if failures:
        raise typer.Exit(2)


def _check_and_read_inputs(task: "Task[Any, Any]", inputs: list[str], output: Path | None) -> "list[Item]":
    """Return the items that the INPUT arguments name, after checking that the command has all that the task needs."""
    from ultra_infer.cli.inputs import read_items

    reader = task.item_reader()
    if task.gives == "image" and not output:
        raise ConfigError("this model makes a picture. Say where it goes, as in --output picture.png")
    if reader.needs_input and not inputs:
        raise ConfigError(f"the {task.task} task needs an INPUT")
    return read_items(reader, inputs)
