"""One run of a batch job: check everything, and then run the rows that are not done."""

import itertools
import logging
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.base.files import replacing
from ultra_infer.base.progress import progress
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.resolving import resolve
from ultra_infer.tasks.items import ItemReader, is_file
from ultra_infer.tools.batch.identity import in_layout_of_job, job_identity, model_as_onnx_file
from ultra_infer.tools.batch.isolation import IsolatedWorker
from ultra_infer.tools.batch.ledger import Ledger, model_of_job
from ultra_infer.tools.batch.on_ray import run_on_ray
from ultra_infer.tools.batch.other_formats import check_formats, write_formats
from ultra_infer.tools.batch.row_files import file_digests
from ultra_infer.tools.batch.rows import Row, base_folder, read_rows
from ultra_infer.tools.batch.worker import Outcome

logger = logging.getLogger(__name__)

_MISSING_FILES_SHOWN = 50
_SKIPPED_FILES_SHOWN = 10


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

    deployment = in_layout_of_job(resolve(description), model_of_job(output))
    description = description.with_settings(weight_layout=deployment.settings.weight_layout)
    check_formats(also or {}, deployment.task, inputs, output)
    reader = deployment.task.cls.item_reader()
    base = base_folder(inputs)
    files_folder = f"{output.name}.files"

    with Ledger(output, job_identity(deployment), lambda: model_as_onnx_file(deployment)) as ledger:
        skipped = _SkippedFiles(inputs, own_paths=[output, *(also or {}).values()])
        rows = read_rows(inputs, deployment.task, skipped.add)
        if inputs.is_dir():  # The job's own pictures and dumps may lie in the folder too.
            rows = (row for row in rows if f"{files_folder}/" not in row.key)
        ledger.plan(rows)
        skipped.report(reader.noun)
        if not ledger.total:
            raise InputError(f"{inputs} has no inputs for the {deployment.task.name} task")
        _check_files(ledger.pending(sort_by_key=False), reader.file_columns, base)
        _check_files_are_unchanged(ledger, reader, base, output)

        remaining = ledger.total - ledger.resumed
        if remaining:
            rows = ledger.pending(sort_by_key=inputs.is_dir())
            if ray is None:
                outcomes = _run_here(description, base, files_folder, rows)
            else:
                outcomes = run_on_ray(description, base, files_folder, rows, remaining, ray, workers)
            with closing(outcomes):
                _record(outcomes, ledger, output.parent, remaining)
        write_formats(also or {}, deployment.task, base, output)
        return Summary(ledger.total, ledger.resumed, ledger.failed)


def _run_here(description: Description, base: Path, files_folder: str, rows: Iterable[Row]) -> Generator[Outcome]:
    with closing(IsolatedWorker(description, base, files_folder)) as worker:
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
            if ledger.add(outcome.key, outcome.line, outcome.failed, outcome.input_digests):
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


def _check_files_are_unchanged(ledger: Ledger, reader: ItemReader, base: Path, output: Path) -> None:
    """Refuse to keep a result that was made from another file of the same name."""
    if not ledger.resumed:
        return
    with progress(f"Checking the {ledger.resumed:,} inputs that are done", ledger.resumed) as advance:
        for row, recorded in ledger.recorded_digests():
            for column, digest in file_digests(row.fields, reader, base).items():
                if recorded.get(column, digest) != digest:
                    raise ConfigError(
                        f"{base / row.fields[column]} is not the file for which {output} has the key {row.key!r:.80}. "
                        "Give a new --output, or delete that line to have the row run again."
                    )
            advance(1)


class _SkippedFiles:
    """Counts the files in a folder that are not inputs, apart from those that the job itself writes."""

    def __init__(self, folder: Path, own_paths: Iterable[Path]) -> None:
        self._folder = folder
        self._own_prefixes = tuple(str(path.absolute()) for path in own_paths)
        self._count = 0
        self._first_names: list[str] = []

    def add(self, path: Path) -> None:
        if str(path.absolute()).startswith(self._own_prefixes):
            return
        self._count += 1
        self._first_names = sorted([*self._first_names, path.relative_to(self._folder).as_posix()])
        del self._first_names[_SKIPPED_FILES_SHOWN:]

    def report(self, noun: str) -> None:
        """Warn of the files, if there are any. `noun` is what the task's inputs are called."""
        if self._count:
            names = ", ".join(self._first_names) + (", ..." if self._count > _SKIPPED_FILES_SHOWN else "")
            logger.warning(
                "%s has files that are not %s, and are skipped (%d): %s", self._folder, noun, self._count, names
            )
