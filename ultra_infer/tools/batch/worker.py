"""From rows to their lines of output, with one loaded model."""

import hashlib
import io
import itertools
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ultra_infer.base.json_text import json_text
from ultra_infer.base.machine import peak_memory
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.loading import open_task
from ultra_infer.deploy.reporting import as_dict
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.ir.arrays import pack_arrays, read_array
from ultra_infer.tasks.task import ItemError
from ultra_infer.tools.batch.rows import Row, item_of

_BATCHES_AT_ONCE = 4
"""So that the next one is decoded, or begun, while one runs."""


@dataclass(frozen=True)
class Outcome:
    key: str
    line: str
    failed: bool
    files: dict[str, bytes]
    """By their paths from the output's folder."""


class Worker:
    """`base` is what the rows' files are relative to, and `files` the name of the folder for pictures and dumps."""

    def __init__(self, description: Description, base: Path, files: str) -> None:
        self.task: Any = open_task(description)
        self._base, self._files, self._dumps = base, files, bool(description.settings.dumps)
        self._together = 1 if self._dumps or self.task.task == "diffuse" else self.task.batch_size * _BATCHES_AT_ONCE

    def run(self, rows: Iterable[Row]) -> Iterator[Outcome]:
        remaining = iter(rows)
        while group := list(itertools.islice(remaining, self._together)):
            start = time.perf_counter()
            with peak_memory() as peak, self.task.dumping() if self._dumps else nullcontext({}) as dumps:
                results = self._results(group)
            cost = {"seconds": round((time.perf_counter() - start) / len(group), 6), "peak_memory_bytes": peak[0]}
            for row, result in zip(group, results, strict=True):
                yield self._outcome(row, result, dumps, cost)

    def _results(self, rows: Sequence[Row]) -> list[Any]:
        results: list[Any] = []
        for row in rows:
            try:
                paints = self.task.task == "diffuse"
                results.append(self._paint(row) if paints else item_of(row, self.task.takes, self._base))
            except ItemError as error:
                results.append(error)
        if self.task.task == "diffuse":
            return results
        good = [index for index, item in enumerate(results) if not isinstance(item, Exception)]
        seeds = [[GenerationConfig(seed=rows[index].seed) for index in good]] if self.task.task == "generate" else []
        answers = self.task.batch_predict([results[index] for index in good], *seeds, errors="return")
        for index, answer in zip(good, answers, strict=True):
            results[index] = answer.__cause__ if isinstance(answer, Exception) else answer
        return results

    def _paint(self, row: Row) -> Any:
        noise = read_array(self._base / row.noise) if row.noise else None
        return self.task.predict(row.prompt, seed=row.seed, noise=noise, steps=row.steps)

    def _outcome(self, row: Row, result: Any, dumps: dict[str, Any], cost: dict[str, Any]) -> Outcome:
        head, files = {"key": row.key, "input": row.given}, dict[str, bytes]()
        if isinstance(result, Exception):
            return Outcome(row.key, json_text(head | {"error": str(result)} | cost), True, files)
        stem, values = f"{self._files}/{_file_stem(row.key)}", as_dict(result)
        if isinstance(result, Image.Image):
            result.save(picture := io.BytesIO(), "PNG")
            values["file"], files[f"{stem}.png"] = f"{stem}.png", picture.getvalue()
        more = {"stats": values.pop("stats")} if self.task.task == "generate" else {}
        if dumps:
            pack_arrays(packed := io.BytesIO(), dumps)
            more["dumps"], files[f"{stem}.npz"] = f"{stem}.npz", packed.getvalue()
        return Outcome(row.key, json_text(head | {"result": values} | more | cost), False, files)


def _file_stem(key: str) -> str:
    """A key that would not be a name of its own on every file system gets a digest after it."""
    plain = re.sub(r"[^a-z0-9_-]", "_", key.lower())[:100]
    return plain if plain == key else f"{plain}.{hashlib.sha256(ascii(key).encode()).hexdigest()[:16]}"
