"""From rows to their lines of output, with one loaded task."""

import hashlib
import io
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image

from ultra_infer.base.json_text import json_text
from ultra_infer.base.machine import peak_memory
from ultra_infer.base.user_code import failing_the_item
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.loading import open_task
from ultra_infer.deploy.resolving import resolve
from ultra_infer.ir.arrays import pack_arrays
from ultra_infer.ir.tensor import Array
from ultra_infer.tasks.items import Item
from ultra_infer.tasks.results import as_png
from ultra_infer.tasks.task import ItemError
from ultra_infer.tools.batch.row_files import file_digests
from ultra_infer.tools.batch.rows import Row

_LONGEST_STEM = 100


@dataclass(frozen=True)
class Outcome:
    """What one row adds to the output."""

    key: str
    line: str
    failed: bool
    files: dict[str, bytes] = field(default_factory=dict)
    """Its picture and its dumps, by their paths from the output's folder."""
    input_digests: dict[str, str] = field(default_factory=dict)
    """Those of the files that the row names, as they were just before it ran."""


class BatchWorker:
    """Runs rows. Their files are relative to `base`, and pictures and dumps go into the folder `files_folder`."""

    def __init__(self, description: Description, base: Path, files_folder: str) -> None:
        deployment = resolve(description)
        self.task = open_task(deployment)
        self._base = base
        self._files_folder = files_folder
        self._has_dumps = deployment.has_dumps

    def group_size(self) -> int:
        """Return how many rows to run at a time. With dumps, each runs alone, so that it is known whose they are."""
        return 1 if self._has_dumps else self.task.items_at_once

    def run(self, rows: Sequence[Row]) -> list[Outcome]:
        """Return each row's outcome, in order."""
        digests = [self.digests_of(row) for row in rows]
        dumping = self.task.dumping() if self._has_dumps else nullcontext({})
        start = time.perf_counter()
        with peak_memory() as peak, dumping as dumps:
            results = self._predict(rows)
        seconds = (time.perf_counter() - start) / len(rows)

        cost = {"seconds": round(seconds, 6), "peak_memory_bytes": peak[0]}
        return [
            replace(self._outcome(row, result, dumps, cost), input_digests=row_digests)
            for row, result, row_digests in zip(rows, results, digests, strict=True)
        ]

    def digests_of(self, row: Row) -> dict[str, str]:
        """Return the digest of each file that a row names, by its column."""
        return file_digests(row.fields, self.task.item_reader(), self._base)

    def close(self) -> None:
        self.task.close()

    def _predict(self, rows: Sequence[Row]) -> list[Any]:
        """Return each row's result, or the error that reading or running it gave."""
        items = [self._read(row) for row in rows]
        results = iter(self.task.predict_items([item for item in items if isinstance(item, Item)]))
        return [next(results) if isinstance(item, Item) else item for item in items]

    def _read(self, row: Row) -> Item | Exception:
        try:
            with failing_the_item("reading the row"):
                return self.task.item_reader().from_row(row.fields, self._base)
        except ItemError as error:
            return error

    def _outcome(self, row: Row, result: Any, dumps: Mapping[str, Array], cost: dict[str, Any]) -> Outcome:
        head = {"key": row.key, "input": row.fields}
        error = result if isinstance(result, Exception) else None
        if error is None:
            try:
                fields, files = self._result_fields(row.key, result, dumps)
                return Outcome(row.key, json_text(head | fields | cost), failed=False, files=files)
            except ItemError as conversion_error:
                error = conversion_error
        return Outcome(row.key, json_text(head | {"error": str(error)} | cost), failed=True)

    def _result_fields(
        self, key: str, result: Any, dumps: Mapping[str, Array]
    ) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Return what a row's line says of its result, and the files that it names."""
        with failing_the_item(f"converting the result of {self.task.task}"):
            plain = self.task.result_as_json(result)
            fields = {"result": plain}
            for name in self.task.measurement_keys:
                fields[name] = plain.pop(name)

        stem = f"{self._files_folder}/{_file_stem(key)}"
        files = {}
        if isinstance(result, Image.Image):
            with failing_the_item("writing the result as a PNG"):
                files[f"{stem}.png"] = as_png(result)
                plain["file"] = f"{stem}.png"
        if dumps:
            packed = io.BytesIO()
            pack_arrays(packed, dumps)
            files[f"{stem}.npz"] = packed.getvalue()
            fields["dumps"] = f"{stem}.npz"
        return fields, files


def _file_stem(key: str) -> str:
    """Return a key as a file's name. One that would not be distinct on every file system gets a digest after it."""
    plain = re.sub(r"[^a-z0-9_-]", "_", key.lower())[:_LONGEST_STEM]
    if plain == key:
        return plain
    return f"{plain}.{hashlib.sha256(ascii(key).encode()).hexdigest()[:16]}"
