"""A job's inputs, read one at a time from a folder, a CSV file or a JSON Lines file."""

import csv
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import pydantic

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.base.files import files_under
from ultra_infer.base.settings import SettingError, StrictModel, parse_settings
from ultra_infer.ir.arrays import read_arrays
from ultra_infer.media.image import SUFFIXES

MAX_LINE = 2**24
_TABLES, _LINES = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
ROWS_SUFFIXES = _TABLES + _LINES
_COLUMNS = {
    "generate": ("prompt", "file", "seed"),
    "diffuse": ("prompt", "seed", "noise", "steps"),
    "embed": ("prompt",),
}
"""By task, beside the key. Any other task takes a file."""


class Row(StrictModel):
    key: str
    prompt: str | list[dict[str, Any]] | None = None
    file: str | None = None
    seed: int | None = None
    noise: str | None = None
    steps: pydantic.PositiveInt | None = None

    @property
    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude={"key"}, exclude_none=True)

    def paths(self, base: Path) -> list[Path]:
        return [base / name for name in (self.file, self.noise) if name]


def base_of(inputs: Path) -> Path:
    """What the files in its rows are relative to."""
    return (inputs if inputs.is_dir() else inputs.parent).absolute()


def item_of(row: Row, takes: str, base: Path) -> Any:
    """`takes` is the task's kind of item."""
    files = [base / row.file] if row.file else []
    if takes in ("image", "arrays"):
        if not files:
            raise InputError("the row has no file")
        return files[0] if takes == "image" else read_arrays(files[0])
    if row.prompt is None:
        raise InputError("the row has no prompt")
    return [*files, row.prompt] if files else row.prompt


def read_rows(inputs: Path, task: str) -> Iterator[Row]:
    if inputs.is_dir():
        if task in _COLUMNS:
            raise InputError(f"the {task} task takes a rows file, and {inputs} is a folder")
        for path in files_under(inputs, (".npz",) if task in ("tensor", "chain") else SUFFIXES):
            name = path.relative_to(inputs).as_posix()
            yield Row.model_construct(key=name, file=name)
        return
    if inputs.exists() and inputs.suffix.lower() not in ROWS_SUFFIXES:
        raise InputError(f"the inputs are a folder, a .csv file or a .jsonl file; got {inputs}")
    columns = ("key", *_COLUMNS.get(task, ("file",)))
    with inputs.open(encoding="utf-8-sig", newline="") as file:
        read = _table if inputs.suffix.lower() in _TABLES else _objects
        lines = _Lines(file)
        try:
            for number, pairs in enumerate(read(lines), 1):
                yield _row(pairs, number, task, columns)
        except UnicodeDecodeError:
            raise InputError(f"{inputs} is not UTF-8 text. Save it as UTF-8.") from None
        except (InputError, SettingError, csv.Error) as error:
            raise InputError(f"{inputs}, line {lines.count}: {error}") from None


class _Lines(Iterator[str]):
    def __init__(self, file: TextIO) -> None:
        self._file, self.count = file, 0

    def __next__(self) -> str:
        if not (line := self._file.readline(MAX_LINE + 1)):
            raise StopIteration
        self.count += 1
        if len(line) > MAX_LINE:
            raise InputError(f"it is longer than the limit of {MAX_LINE:,} characters")
        return line


def _table(lines: _Lines) -> Iterator[Iterable[tuple[str, Any]]]:
    header = next((line for line in lines if line.strip(",; \t\r\n")), "")
    delimiter = max(",;\t", key=header.count)
    csv.field_size_limit(MAX_LINE)
    names = next(csv.reader([header], delimiter=delimiter), [])
    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(f"it has {len(cells)} cells for {len(names)} columns. Quote a text with {delimiter!r}.")
        if filled := [(name, cell) for name, cell in zip(names, cells, strict=False) if cell.strip()]:
            yield filled


def _objects(lines: _Lines) -> Iterator[Iterable[tuple[str, Any]]]:
    for line in (line for line in lines if line.strip()):
        try:
            values = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"each line must be one JSON object: {getattr(error, 'msg', error)}") from None
        if not isinstance(values, dict):
            raise InputError(f"each line must be one JSON object, got {line.strip()!r:.60}")
        yield values.items()


def _row(pairs: Iterable[tuple[str, Any]], number: int, task: str, columns: tuple[str, ...]) -> Row:
    values: dict[str, Any] = {}
    for spelt, value in (pair for pair in pairs if pair[1] is not None):
        if (name := spelt.strip().lower()) not in columns:
            raise InputError(f"the {task} task has no column {spelt!r:.60}. {suggest(name[:60], columns)}")
        if name in values:
            raise InputError(f"the column {name} is there twice")
        values[name] = value.strip() if isinstance(value, str) and name != "prompt" else value
    key = values.get("key", values.get("file") if "prompt" not in values else None)
    key = number if key is None else key
    return parse_settings(Row, values | {"key": str(key) if type(key) is int else key})
