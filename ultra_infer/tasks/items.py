"""How a task's items are read from a command's arguments, a batch job's rows and a request's body."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from ultra_infer.base.errors import InputError
from ultra_infer.base.files import files_under
from ultra_infer.base.settings import StrictModel
from ultra_infer.media.documents import PageLimits


@dataclass(frozen=True)
class Item:
    """One input for a task, with what a command needs to report it."""

    value: Any
    """What `predict` takes."""
    name: str = ""
    """How it is shown."""
    stem: str = ""
    """The start of an output file's name."""
    files: tuple[Path, ...] = ()
    """The files that it is read from, which no output may overwrite."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Settings for this item alone, such as a seed. `Task.predict_items` applies them."""
    place: Mapping[str, Any] = field(default_factory=dict)
    """Where in its file it is, such as its page. JSON output has these keys beside the result's."""


@dataclass(frozen=True)
class Body:
    """The body of a request to the predict route."""

    data: bytes
    is_json: bool
    """Whether its Content-Type says that it is JSON."""
    max_tensor_bytes: int


class FileColumns(StrictModel):
    file: str | None = None


class ItemReader:
    """Reads items that are files. A subclass says which files, or overrides the methods for items of another kind."""

    noun = "files"
    """What messages call a folder's items."""
    suffixes: tuple[str, ...] = ()
    """The files in a folder that are items. With none, a folder is not an input."""
    columns: type[pydantic.BaseModel] | None = FileColumns
    """The columns of a row, beside `key`. With None, a row may have any."""
    file_columns: tuple[str, ...] = ("file",)
    """The columns that name a file. A batch job checks that those exist before it starts."""
    text_columns: tuple[str, ...] = ()
    """The columns whose surrounding whitespace is kept."""
    request_schema: type[pydantic.BaseModel] | None = None
    """The fields of a JSON request. With it, the server validates them and calls `from_request`."""
    needs_input = True
    """Whether a command must be given an INPUT."""
    mapping_is_graph_inputs = True
    """Whether `trace` and `diff` give a dict of arrays straight to the graph. Otherwise it goes through the task."""

    def from_file(self, path: Path) -> Any:
        """Return what `predict` takes for a file. By default that is the path, so that reading can wait."""
        return path

    def from_arguments(self, arguments: Sequence[str]) -> list[Item]:
        """Return the items that a command's INPUT arguments name. A folder stands for the items in it."""
        paths: list[Path] = []
        for argument in arguments:
            path = Path(argument)
            paths += self.list_folder(path) if path.is_dir() else [path]
        return [Item(self.from_file(path), str(path), path.stem, (path,)) for path in paths]

    def from_argument(self, argument: str) -> Any:
        """Return what `predict` takes for a single argument, as `trace` and `diff` get one."""
        if self.suffixes:
            return self.from_file(Path(argument))
        return argument

    def samples(self, argument: str) -> list[Item]:
        """Return the items that `tune` makes of one argument."""
        return self.from_arguments([argument])

    def pages_of(self, item: Item, options: object, limits: PageLimits | None = None) -> list[Item]:
        """Return an item for each page of an item that is a document. Any other has none. `options` are the task's."""
        return []

    def split_row(self, row: Mapping[str, Any], base: Path) -> dict[str, dict[str, Any]]:
        """Return the rows that a batch job runs in place of this one, by what is added to its key for each."""
        return {"": dict(row)}

    def list_folder(self, folder: Path) -> list[Path]:
        """Return a folder's items at any depth, in order."""
        paths = sorted(files_under(folder, self.suffixes))
        if not paths:
            raise InputError(f"the folder {folder} has no {self.noun}")
        return paths

    def from_row(self, row: Mapping[str, Any], base: Path) -> Item:
        """Return a row's item. Its files are relative to the folder `base`."""
        if not row.get("file"):
            raise InputError("the row has no file")
        return Item(self.from_file(base / row["file"]))

    def from_body(self, body: Body) -> Item:
        """Return a request's item. No request may make the server read a path, so the body is the file itself."""
        return Item(body.data)

    def from_request(self, fields: Mapping[str, Any]) -> Item:
        """Return the item of a JSON request whose fields fit `request_schema`."""
        return Item(dict(fields))

    def decode(self, value: Any, options: object) -> Any:
        """Bring an item into the one form that a user's code gets. `options` are the task's."""
        return value

    def example(self) -> Any:
        """Return a made-up item, for warming up and timing."""
        raise InputError("no example can be made up for this task. Give an INPUT, or define its method `example`.")


def is_file(argument: str) -> bool:
    """Tell whether an argument names a file. Unlike pathlib, this takes a text that is too long to be a name."""
    return os.path.isfile(argument)  # noqa: PTH113


def is_folder(argument: str) -> bool:
    """Tell whether an argument names a folder, however long it is."""
    return os.path.isdir(argument)  # noqa: PTH112
