"""One run of a batch job: check everything, and then run the rows that are not done."""

import itertools
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.base.files import replacing
from ultra_infer.base.progress import progress
from ultra_infer.deploy.deployment import Deployment
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.resolving import resolve
from ultra_infer.tasks.items import is_file
from ultra_infer.tools.batch.identity import job_identity, model_as_onnx_file
from ultra_infer.tools.batch.ledger import Ledger
from ultra_infer.tools.batch.on_ray import run_on_ray
from ultra_infer.tools.batch.other_formats import check_formats, write_formats
from ultra_infer.tools.batch.rows import Row, base_folder, read_rows
from ultra_infer.tools.batch.worker import BatchWorker, Outcome

_MISSING_FILES_SHOWN = 50


@dataclass(frozen=True)
class Summary:
    """The counts of a job's rows after a run."""

    inputs: int
    resumed: int
    """Those that an earlier run had done."""
    failed: int


def run_job(
    description: Description,
    inputs: Path,
    output: Path,
    ray: str | None = None,
    workers: int | None = None,
    also: Mapping[str, Path] | None = None,
) -> Summary:
    """Add a line to `output` for each input that it lacks. `ray` is a cluster's address, or 'local'.

    `also` says where all the results are then written in other formats, by their names.
    """
    if output.is_dir() or output.resolve() == inputs.resolve():
        raise ConfigError(f"--output must be a file of its own, such as results.jsonl; got {output}")
    inputs.stat()  # This reports a missing input before a model is fetched.

    deployment = resolve(description)
    check_formats(also or {}, deployment.task, inputs, output)
    base = base_folder(inputs)
    files_folder = f"{output.name}.files"

    with Ledger(output, job_identity(deployment), lambda: model_as_onnx_file(deployment)) as ledger:
        rows = read_rows(inputs, deployment.task)
        if inputs.is_dir():  # The job's own pictures and dumps may lie in the folder too.
            rows = (row for row in rows if f"{files_folder}/" not in row.key)
        ledger.plan(rows)
        if not ledger.total:
            raise InputError(f"{inputs} has no inputs for the {deployment.task.name} task")
        _check_files(ledger.pending(sort_by_key=False), deployment.task.cls.item_reader().file_columns, base)

        remaining = ledger.total - ledger.resumed
        if remaining:
            rows = ledger.pending(sort_by_key=inputs.is_dir())
            if ray is None:
                outcomes = _run_here(deployment, base, files_folder, rows)
            else:
                outcomes = run_on_ray(description, base, files_folder, rows, remaining, ray, workers)
            with closing(outcomes):
                _record(outcomes, ledger, output.parent, remaining)
        write_formats(also or {}, deployment.task, base, output)
        return Summary(ledger.total, ledger.resumed, ledger.failed)


def _run_here(deployment: Deployment, base: Path, files_folder: str, rows: Iterable[Row]) -> Generator[Outcome]:
    worker = BatchWorker(deployment, base, files_folder)
    with worker.task:
        yield from worker.run(rows)


def _record(outcomes: Generator[Outcome], ledger: Ledger, folder: Path, count: int) -> None:
    """Write the outcomes. Nothing is written until the first has come, so a model that fails to load leaves none."""
    first = next(outcomes)
    ledger.begin()
    with progress(f"Running {count:,} inputs", count) as advance:
        for outcome in itertools.chain([first], outcomes):
            # The files come first, so that no line names a file that is not there.
            for name, content in outcome.files.items():
                with replacing(folder / name) as scratch:
                    scratch.write_bytes(content)
            if ledger.add(outcome.key, outcome.line, outcome.failed):
                advance(1)


def _check_files(rows: Iterable[Row], file_columns: tuple[str, ...], base: Path) -> None:
    """Report all the files that the rows name and that do not exist."""
    paths = (base / row.fields[column] for row in rows for column in file_columns if row.fields.get(column))
    missing = (str(path) for path in paths if not is_file(str(path)))
    shown = list(itertools.islice(missing, _MISSING_FILES_SHOWN))
    if not shown:
        return

    not_shown = sum(1 for _ in missing)
    lines = [f"the rows name files that do not exist ({len(shown) + not_shown:,}):", *shown]
    if not_shown:
        lines.append(f"and {not_shown:,} more")
    raise InputError("\n  ".join(lines))
