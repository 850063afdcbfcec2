"""A job's inputs, read one at a time from a folder, a CSV file or a JSON Lines file."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.base.files import files_under
from ultra_infer.base.settings import SettingError, parse_settings
from ultra_infer.tasks.items import ItemReader
from ultra_infer.tasks.options import value_types
from ultra_infer.tasks.registry import TaskType

MAX_LINE = 2**24
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
ROWS_SUFFIXES = _TABLE_SUFFIXES + _JSON_LINES_SUFFIXES
_DELIMITERS = ",;\t"
_GROUPED_DIGITS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")

Cells: TypeAlias = Iterable[tuple[str, Any]]
"""One row's values, each with its column as the file spells it."""


@dataclass(frozen=True)
class Row:
    """One input of a job."""

    key: str
    fields: dict[str, Any]
    """Its other columns, as the task's reader takes them."""


def base_folder(inputs: Path) -> Path:
    """Return the folder that the files in a job's rows are relative to."""
    return (inputs if inputs.is_dir() else inputs.parent).absolute()


def is_rows_file_name(name: str, reader: ItemReader) -> bool:
    """Tell whether a name is that of a rows file. A task that takes .json files claims that suffix for its items."""
    return name.lower().endswith(ROWS_SUFFIXES) and not name.lower().endswith(reader.suffixes)


def read_rows(inputs: Path, task: TaskType, on_skipped: Callable[[Path], object] = lambda path: None) -> Iterator[Row]:
    """Yield the rows of a file, or a row for each of the task's files in a folder. A document gives one a page.

    `on_skipped` gets each of a folder's other files.
    """
    reader = task.cls.item_reader()
    base = base_folder(inputs)
    for row in _folder_rows(inputs, task, on_skipped) if inputs.is_dir() else _file_rows(inputs, task):
        for key_ending, fields in reader.split_row(row.fields, base).items():
            yield Row(row.key + key_ending, fields)


def _file_rows(inputs: Path, task: TaskType) -> Iterator[Row]:
    if inputs.exists() and inputs.suffix.lower() not in ROWS_SUFFIXES:
        raise InputError(f"the inputs are a folder, a .csv file or a .jsonl file; got {inputs}")

    is_table = inputs.suffix.lower() in _TABLE_SUFFIXES
    with inputs.open(encoding="utf-8-sig", newline="") as file:
        lines = _CountedLines(file)
        try:
            rows = _table_cells(lines, _number_columns(task)) if is_table else _json_cells(lines)
            for number, cells in enumerate(rows, 1):
                yield _parse_row(cells, number, task)
        except UnicodeDecodeError:
            raise InputError(f"{inputs} is not UTF-8 text. Save it as UTF-8.") from None
        except (InputError, SettingError, csv.Error) as error:
            raise InputError(f"{inputs}, line {lines.count}: {error}") from None


def _folder_rows(folder: Path, task: TaskType, on_skipped: Callable[[Path], object]) -> Iterator[Row]:
    suffixes = task.cls.item_reader().suffixes
    if not suffixes:
        raise InputError(f"the {task.name} task takes a rows file, and {folder} is a folder")
    for path in files_under(folder, suffixes, on_skipped):
        name = path.relative_to(folder).as_posix()
        yield Row(name, {"file": name})


class _CountedLines(Iterator[str]):
    """A file's lines, each within the limit. `count` is the number of the last one that was read."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.count = 0

    def __next__(self) -> str:
        line = self._file.readline(MAX_LINE + 1)
        if not line:
            raise StopIteration
        self.count += 1
        if len(line) > MAX_LINE:
            raise InputError(f"it is longer than the limit of {MAX_LINE:,} characters")
        return line


def _table_cells(lines: _CountedLines, number_columns: Collection[str]) -> Iterator[Cells]:
    """Yield each row's cells that are not empty. The delimiter is the one that the header has most of."""
    # Excel's line `sep=;` above the header only names the delimiter.
    header = next((line for line in lines if line.strip(f"{_DELIMITERS} \r\n").lower() not in ("", "sep=")), "")
    delimiter = max(_DELIMITERS, key=header.count)
    csv.field_size_limit(MAX_LINE)
    columns = next(csv.reader([header], delimiter=delimiter), [])

    for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise InputError(
                f"it has {len(cells)} cells for {len(columns)} columns. "
                f"Quote a text with {delimiter!r}, and put the header in the first row."
            )
        filled = [(column, cell) for column, cell in zip(columns, cells, strict=False) if cell.strip()]
        if delimiter != ",":
            _refuse_grouped_digits(filled, number_columns)
        if filled:
            yield filled


def _number_columns(task: TaskType) -> list[str]:
    columns = task.cls.item_reader().columns
    fields = columns.model_fields if columns else {}
    return [name for name, field in fields.items() if value_types(field.annotation) <= {int, float}]


def _refuse_grouped_digits(cells: Cells, number_columns: Collection[str]) -> None:
    """Refuse a number such as 2.000. A spreadsheet that avoids the comma as its delimiter writes 2000 in that way."""
    for column, cell in cells:
        number = cell.strip()
        if column.strip().lower() in number_columns and _GROUPED_DIGITS.fullmatch(number):
            raise InputError(
                f"{column.strip()}: {number} may mean {float(number):g} or {number.replace('.', '')}. "
                "Save the numbers without a thousands separator."
            )


def _json_cells(lines: _CountedLines) -> Iterator[Cells]:
    for line in lines:
        if not line.strip():
            continue
        try:
            values = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"each line must be one JSON object: {getattr(error, 'msg', error)}") from None
        if not isinstance(values, dict):
            raise InputError(f"each line must be one JSON object, got {line.strip()!r:.60}")
        yield values.items()


def _parse_row(cells: Cells, number: int, task: TaskType) -> Row:
    """Check a row against the task's columns. Without a key, it goes by its file if it has no text, or its number."""
    reader = task.cls.item_reader()
    fields = _named_fields(cells, task)

    key = fields.pop("key", None)
    if key is None and "file" in reader.file_columns and not fields.keys() & set(reader.text_columns):
        key = fields.get("file")
        if key is not None and "page" in fields:
            key = f"{key}#page={fields['page']}"
    if key is None:
        key = number
    if type(key) not in (str, int):
        raise InputError(f"key: should be a text or a whole number, got {key!r:.80}")

    if reader.columns is not None:
        fields = parse_settings(reader.columns, fields).model_dump(mode="json", exclude_none=True)
    return Row(str(key), fields)


def _named_fields(cells: Cells, task: TaskType) -> dict[str, Any]:
    """Return a row's values under the task's own names for its columns, whatever their letter case in the file."""
    reader = task.cls.item_reader()
    known = ["key", *(reader.columns.model_fields if reader.columns else ())]

    fields: dict[str, Any] = {}
    for column, value in cells:
        name = column.strip().lower()
        if reader.columns is None and not name:
            raise InputError(
                f"the value {value!r:.60} is in a column that has no name. The header must be the first row."
            )
        if reader.columns is None and name != "key":  # Any column is taken, just as it is.
            name = column.strip()
        elif value is None:
            continue
        elif name not in known:
            raise InputError(f"the {task.name} task has no column {column!r:.60}. {suggest(name[:60], known)}")
        elif isinstance(value, str) and name not in reader.text_columns:
            value = value.strip()

        if name in fields:
            raise InputError(f"the column {name} is there twice")
        fields[name] = value
    return fields
