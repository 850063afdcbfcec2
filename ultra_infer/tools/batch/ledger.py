"""The output file, which is also the record of what is done. Its keys are indexed on the disk, not in memory."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

import filelock

from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.base.files import replacing
from ultra_infer.base.json_text import json_text
from ultra_infer.tools.batch.rows import Row

VERSION = 1
_SECONDS_A_SYNC = 5


class Ledger:
    """`job` is whatever decides the results. It is kept beside the output, which only the same job may add to."""

    def __init__(self, output: Path, job: Mapping[str, Any]) -> None:
        self._output, self._job = output, {"version": VERSION, **json.loads(json_text(job))}
        self._job_file = output.with_name(f"{output.name}.job")
        self.total = self.resumed = self.failed = 0
        self._whole, self._synced = 0, time.monotonic()
        output.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(output.with_name(f".{output.name}.lock"), blocking=False))
            except filelock.Timeout:
                raise ConfigError(f"another run is writing {output}") from None
            self._index = stack.enter_context(closing(sqlite3.connect("")))  # A temporary file that has no name.
            self._index.execute("CREATE TABLE rows (key PRIMARY KEY, input, done, failed, wanted)")
            if output.exists() and output.stat().st_size:
                self._check_job()
                self._read_back()
            self._stack = stack.pop_all()

    def plan(self, rows: Iterable[Row]) -> None:
        for row in rows:
            key, given = json.dumps(row.key), json_text(row.fields)
            known = self._index.execute("SELECT input, failed, wanted FROM rows WHERE key = ?", [key]).fetchone()
            self.total += 1
            if known is None:
                self._index.execute("INSERT INTO rows VALUES (?, ?, 0, 0, ?)", [key, given, self.total])
                continue
            if known[2]:
                raise InputError(f"rows {known[2]} and {self.total} have the same key, {row.key!r:.80}")
            if known[0] != given:
                raise ConfigError(f"{self._output} has the key {row.key!r:.80} for another input. Give a new --output.")
            self._index.execute("UPDATE rows SET wanted = ? WHERE key = ?", [self.total, key])
            self.resumed, self.failed = self.resumed + 1, self.failed + known[1]

    def pending(self, by_key: bool) -> Iterator[Row]:
        """In the order of their keys, or as they were planned."""
        order = "key" if by_key else "rowid"
        for key, given in self._index.execute(f"SELECT key, input FROM rows WHERE NOT done ORDER BY {order}"):
            yield Row(json.loads(key), json.loads(given))

    def begin(self) -> None:
        """Nothing is changed before this."""
        with replacing(self._job_file) as scratch:
            scratch.write_text(json.dumps(self._job, indent=1), "utf-8")
        self._file = self._stack.enter_context(self._output.open("ab"))
        self._file.truncate(self._whole)

    def add(self, key: str, line: str, failed: bool) -> bool:
        """False for a key that is there already, as when a cluster has run a row twice."""
        if not self._index.execute("UPDATE rows SET done = 1 WHERE key = ? AND NOT done", [json.dumps(key)]).rowcount:
            return False
        self._file.write(f"{line}\n".encode())
        self._file.flush()
        self.failed += failed
        if time.monotonic() - self._synced > _SECONDS_A_SYNC:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()
        return True

    def _check_job(self) -> None:
        try:
            before = dict(json.loads(self._job_file.read_bytes()))
        except (OSError, ValueError, TypeError):
            problem = f"{self._output} exists, and without {self._job_file.name} it is not known what wrote it"
            raise ConfigError(f"{problem}. Give a new --output.") from None
        if differing := [name for name, value in self._job.items() if before.get(name) != value]:
            raise ConfigError(
                f"{self._output} was begun with a different {' and '.join(differing)}, so it cannot be resumed. "
                "Give a new --output."
            )

    def _read_back(self) -> None:
        with self._output.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n"):  # The run was killed as it wrote this.
                    break
                try:
                    if line.strip():
                        row = json.loads(line)
                        values = [json.dumps(row["key"]), json_text(row["input"]), "error" in row]
                        self._index.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, 1, ?, 0)", values)
                except (ValueError, KeyError, TypeError):
                    raise ConfigError(f"{self._output}, line {number}, is damaged. Delete that line.") from None
                self._whole += len(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()
