"""From a command's INPUT arguments to a task's items."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ultra_infer.base.errors import InputError
from ultra_infer.tasks.items import Item, ItemReader, is_file
from ultra_infer.tasks.registry import TaskType
from ultra_infer.tools.batch.rows import base_folder, is_rows_file_name, read_rows

_MAX_SAMPLE_ROWS = 10_000


def read_items(reader: ItemReader, arguments: Sequence[str]) -> list[Item]:
    """Return the items for `run` and `bench`, which take no rows file."""
    for argument in arguments:
        if is_rows_file_name(argument, reader) and is_file(argument):
            raise InputError(f"{argument} is a file of rows. Those go through `ultra-infer batch`.")
    return reader.from_arguments(arguments)


def read_samples(arguments: Sequence[str], task: TaskType) -> list[Item]:
    """Return the items for `tune`, which also takes rows files."""
    reader = task.cls.item_reader()
    if not arguments and not reader.needs_input:
        return reader.from_arguments([])

    samples: list[Item] = []
    for argument in arguments:
        # A sentence may end like a file's name too.
        if is_rows_file_name(argument, reader) and (" " not in argument or is_file(argument)):
            samples += _items_of_rows(Path(argument), task)
        else:
            samples += reader.samples(argument)
    return samples


def _items_of_rows(path: Path, task: TaskType) -> list[Item]:
    reader = task.cls.item_reader()
    items = []
    for row in itertools.islice(read_rows(path, task), _MAX_SAMPLE_ROWS):
        try:
            items.append(replace(reader.from_row(row.fields, base_folder(path)), name=row.key))
        except InputError as error:
            raise InputError(f"{path}, row {row.key}: {error}") from None
    return items
