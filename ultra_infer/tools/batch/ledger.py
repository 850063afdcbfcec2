"""A batch job's output file, which is also the record of the rows that are done.

The file has one JSON line for each finished row. A job that is run again reads those lines back, and runs only the
rows that have none. The rows are indexed in a temporary SQLite database, so that their number is not bound by memory.

The digests of the rows' files are in a hidden file beside the output, in lines of `[key, digests]`. A later line
for a key replaces an earlier one, and a row that has no line is not checked.
"""

import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, Self

import filelock

from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.base.files import replacing
from ultra_infer.base.json_text import json_text
from ultra_infer.tools.batch.identity import OPTION_FILES
from ultra_infer.tools.batch.rows import Row

VERSION = 1
"""The version of the output's format. It is stored in the job file."""
_SECONDS_BETWEEN_SYNCS = 5

_KEY_WITHOUT_PAGE = "substr(key, 1, instr(key || '#page=', '#page='))"
"""The SQL for a key up to its `#page=`, or for all of it. Sorted as text, page 10 would come before page 2."""

_CREATE_ROWS_TABLE = """
    CREATE TABLE rows (
        key PRIMARY KEY,  -- The row's key, as JSON.
        input,            -- The row's fields, as JSON.
        digests,          -- Those of its files when an earlier run did it, as JSON.
        done,             -- Whether the output has a line for the row.
        failed,           -- Whether an earlier run wrote an error in that line.
        number            -- The row's place in this run's inputs, from 1. It is 0 if only the output has the row.
    )
"""


def model_of_job(output: Path) -> object:
    """Return the `model` in the identity of the job that began an output, or None if none is known to have."""
    try:
        return json.loads(_job_file_of(output).read_bytes())["model"] if output.stat().st_size else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _job_file_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.job")


class Ledger:
    """The output file of one job, locked against other runs until the `with` block ends.

    Call `plan` with all rows, run those that are `pending`, and call `begin` before the first `add`.

    `job_identity` holds whatever decides the results, such as the model's digest. It is stored beside the output, as
    OUTPUT.job, and only the same job may add to that output. `other_model` returns another value that the stored
    `model` may have.
    """

    def __init__(
        self, output: Path, job_identity: Mapping[str, Any], other_model: Callable[[], object] = lambda: None
    ) -> None:
        self._other_model = other_model
        self.total = 0
        """The number of rows that are planned."""
        self.resumed = 0
        """The number of planned rows that an earlier run had done."""
        self.failed = 0
        """The number of planned rows that failed, in this run or an earlier one."""

        self._output = output
        self._job_file = _job_file_of(output)
        self._digests_path = output.with_name(f".{output.name}.sha256")
        # The round trip through JSON makes the job comparable with one that is read from the job file.
        self._job = {"version": VERSION, **json.loads(json_text(job_identity))}
        self._complete_bytes = 0
        """The length of the existing output up to the end of its last complete line."""
        self._last_sync = time.monotonic()

        output.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            _lock_output(output, stack)
            # With an empty name, SQLite uses a temporary file that it deletes itself.
            self._index = stack.enter_context(closing(sqlite3.connect("")))
            self._index.execute(_CREATE_ROWS_TABLE)
            if output.exists() and output.stat().st_size > 0:
                self._check_same_job()
                self._index_existing_output()
                self._index_digests()
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def plan(self, rows: Iterable[Row]) -> None:
        """Register the job's rows, and count those that the output has already.

        It is an error if two rows have the same key, or if the output has a row's key for a different input.
        """
        for row in rows:
            self._plan_row(row)

    def _plan_row(self, row: Row) -> None:
        key = json.dumps(row.key)
        fields = json_text(row.fields)
        self.total += 1
        indexed = self._index.execute("SELECT input, failed, number FROM rows WHERE key = ?", [key]).fetchone()
        if indexed is None:
            self._index.execute(
                "INSERT INTO rows (key, input, done, failed, number) VALUES (?, ?, 0, 0, ?)", [key, fields, self.total]
            )
            return

        indexed_fields, has_failed, earlier_number = indexed
        if earlier_number > 0:  # An earlier row of this run has the key.
            raise InputError(f"rows {earlier_number} and {self.total} have the same key, {row.key!r:.80}")
        if indexed_fields != fields:
            raise ConfigError(f"{self._output} has the key {row.key!r:.80} for another input. Give a new --output.")
        self._index.execute("UPDATE rows SET number = ? WHERE key = ?", [self.total, key])
        self.resumed += 1
        if has_failed:
            self.failed += 1

    def recorded_digests(self) -> Iterator[tuple[Row, dict[str, str]]]:
        """Yield each planned row that an earlier run has done, with the digests that its files had then."""
        query = "SELECT key, input, digests FROM rows WHERE done AND number > 0 AND digests NOT NULL ORDER BY rowid"
        for key, fields, digests in self._index.execute(query):
            yield Row(json.loads(key), json.loads(fields)), json.loads(digests)

    def pending(self, sort_by_key: bool) -> Iterator[Row]:
        """Yield the rows that are not done, in the order of their keys or else in the order that they were planned.

        A folder is listed in no fixed order, so its rows are sorted by key. The pages of one file keep their order.
        """
        order = f"{_KEY_WITHOUT_PAGE}, rowid" if sort_by_key else "rowid"
        for key, fields in self._index.execute(f"SELECT key, input FROM rows WHERE NOT done ORDER BY {order}"):
            yield Row(json.loads(key), json.loads(fields))

    def begin(self) -> None:
        """Write the job file, drop any incomplete last line, and open the output for appending.

        Until this call, the files are untouched.
        """
        with replacing(self._job_file) as scratch:
            scratch.write_text(json.dumps(self._job, indent=1), "utf-8")
        self._file = self._stack.enter_context(self._output.open("ab"))
        self._file.truncate(self._complete_bytes)
        self._digests_file = self._stack.enter_context(self._digests_path.open("ab" if self._complete_bytes else "wb"))
        self._digests_file.write(b"\n")  # An earlier run may have been killed within a line.

    def add(self, key: str, line: str, failed: bool, digests: Mapping[str, str]) -> bool:
        """Append a row's line to the output, and return True.

        If the row is done already, as when a cluster has run it twice, write nothing and return False.
        """
        update = self._index.execute("UPDATE rows SET done = 1 WHERE key = ? AND NOT done", [json.dumps(key)])
        if update.rowcount == 0:
            return False
        if digests:
            self._digests_file.write(f"{json.dumps([key, digests])}\n".encode())
            self._digests_file.flush()
        self._file.write(f"{line}\n".encode())
        self._file.flush()
        if failed:
            self.failed += 1
        # The flush is enough if the process is killed. A sync also outlasts a power cut, but is too slow for each row.
        if time.monotonic() - self._last_sync > _SECONDS_BETWEEN_SYNCS:
            os.fsync(self._file.fileno())
            self._last_sync = time.monotonic()
        return True

    def _check_same_job(self) -> None:
        """Raise `ConfigError` unless the job file shows that this same job began the existing output."""
        try:
            earlier_job = dict(json.loads(self._job_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            problem = f"{self._output} exists, and without {self._job_file.name} it is not known what wrote it"
            raise ConfigError(f"{problem}. Give a new --output.") from None
        earlier_job.setdefault(OPTION_FILES, self._job.get(OPTION_FILES))
        differences = [name for name, value in self._job.items() if earlier_job.get(name) != value]
        if differences == ["model"] and earlier_job.get("model") == json.loads(json_text(self._other_model())):
            return
        if differences:
            raise ConfigError(
                f"{self._output} was begun with a different {' and '.join(differences)}, so it cannot be resumed. "
                "Give a new --output."
            )

    def _index_existing_output(self) -> None:
        """Mark each row that has a complete line in the output as done."""
        with self._output.open("rb") as lines:
            for line_number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):  # An earlier run was killed as it wrote this line.
                    break
                if line.strip():
                    self._index_line(line, line_number)
                self._complete_bytes += len(line)

    def _index_digests(self) -> None:
        if not self._digests_path.exists():
            return
        with self._digests_path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError):
                    key, digests = json.loads(line)
                    values = [json.dumps(dict(digests)), json.dumps(key)]
                    self._index.execute("UPDATE rows SET digests = ? WHERE key = ?", values)

    def _index_line(self, line: bytes, line_number: int) -> None:
        try:
            record = json.loads(line)
            self._index.execute(
                "INSERT OR IGNORE INTO rows (key, input, done, failed, number) VALUES (?, ?, 1, ?, 0)",
                [json.dumps(record["key"]), json_text(record["input"]), "error" in record],
            )
        except (ValueError, KeyError, TypeError):
            raise ConfigError(f"{self._output}, line {line_number}, is damaged. Delete that line.") from None


def _lock_output(output: Path, stack: ExitStack) -> None:
    """Hold the output's lock until `stack` is closed. Raise `ConfigError` if another run has it."""
    lock = filelock.FileLock(output.with_name(f".{output.name}.lock"), blocking=False)
    try:
        stack.enter_context(lock)
    except filelock.Timeout:
        raise ConfigError(f"another run is writing {output}") from None
