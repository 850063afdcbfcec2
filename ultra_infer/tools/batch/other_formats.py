"""Writing a finished job's results in another tool's format, for `batch --also`."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from ultra_infer.base.errors import ConfigError, UltraInferError, suggest
from ultra_infer.tasks.registry import TaskType
from ultra_infer.tasks.result_formats import FinishedRow


def check_formats(targets: Mapping[str, Path], task: TaskType, inputs: Path, output: Path) -> None:
    """Raise a ConfigError unless the task has each of the formats, and each has a place of its own."""
    formats = task.cls.result_formats
    taken = {output.resolve(), output.with_name(f"{output.name}.job").resolve()}
    for name, target in targets.items():
        if name not in formats:
            raise ConfigError(f"--also: the {task.name} task has no format {name!r}. {suggest(name, formats)}")
        if target.exists() and target.is_dir() != formats[name].is_folder:
            kind = "a folder" if formats[name].is_folder else "a file"
            raise ConfigError(f"--also {name} writes {kind}, and {target} is not one")
        if target.resolve() in taken or (target.is_file() and target.samefile(inputs)):
            raise ConfigError(f"--also {name} would overwrite {target}. Choose another place.")
        taken.add(target.resolve())


def write_formats(targets: Mapping[str, Path], task: TaskType, base: Path, output: Path) -> None:
    """Write all the results in the job's output in each format. Its rows' files are relative to `base`."""
    for name, target in targets.items():
        try:
            task.cls.result_formats[name].write(partial(_finished_rows, task, base, output), target)
        except UltraInferError as error:
            error.add_note(f"That was for --also {name}. {output} is complete, so no row is run again.")
            raise


def _finished_rows(task: TaskType, base: Path, output: Path) -> Iterator[FinishedRow]:
    reader = task.cls.item_reader()
    with output.open("rb") as lines:
        for line in lines:
            record = json.loads(line) if line.strip() and line.endswith(b"\n") else {}
            if "result" in record:
                yield FinishedRow(record["key"], reader.from_row(record["input"], base).value, record["result"])
