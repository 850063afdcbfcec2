"""The kinds of item that a task can name in `takes`, each with its reader."""

import io
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pydantic
from PIL import Image

from ultra_infer.base.errors import InputError
from ultra_infer.base.settings import StrictModel
from ultra_infer.ir.arrays import read_arrays
from ultra_infer.ir.tensor import Array
from ultra_infer.media import audio, documents, image
from ultra_infer.tasks.items import Body, FileColumns, Item, ItemReader, is_file, is_folder
from ultra_infer.tasks.text_files import TEXT_SUFFIXES, names_a_file, read_text_file

RowPrompt: TypeAlias = str | list[dict[str, Any]]
"""A row's `prompt`: a text, or in JSON Lines also chat messages."""

MAX_JSON_BYTES = 2**26
_USUAL_SAMPLE_RATE = 16_000


class ImageColumns(FileColumns):
    page: pydantic.PositiveInt | None = None


class ImageReader(ItemReader):
    """An item is an image, or a page of a document. A user's code gets it as an upright RGB picture in PIL."""

    noun = "images"
    suffixes: tuple[str, ...] = (*image.SUFFIXES, ".pdf")
    columns: type[pydantic.BaseModel] | None = ImageColumns

    def from_arguments(self, arguments: Sequence[str]) -> list[Item]:
        items = []
        for item in super().from_arguments(arguments):
            items += self._pages_if_readable(item) or [item]
        return items

    def pages_of(self, item: Item, options: object, limits: documents.PageLimits | None = None) -> list[Item]:
        """Return the pages of a PDF, or of a TIFF that has several."""
        if not isinstance(item.value, Path | bytes):
            return []
        count = documents.page_count(item.value, limits, _dpi_in(options))
        if count == 1 and documents.is_tiff(item.value):
            return []
        digits = len(str(count))
        return [
            replace(
                item,
                value=documents.DocumentPage(item.value, number),
                stem=f"{item.stem}-page-{number:0{digits}}",
                place={"page": number},
            )
            for number in range(1, count + 1)
        ]

    def split_row(self, row: Mapping[str, Any], base: Path) -> dict[str, dict[str, Any]]:
        """Return a row for each page of a document, unless the row names one."""
        pages = []
        if row.get("file") and "page" not in row:
            pages = self._pages_if_readable(Item(base / row["file"]))
        if not pages:
            return super().split_row(row, base)
        return {f"#page={page.place['page']}": {**row, **page.place} for page in pages}

    def from_row(self, row: Mapping[str, Any], base: Path) -> Item:
        item = super().from_row(row, base)
        if "page" in row:
            return replace(item, value=documents.DocumentPage(item.value, row["page"]))
        return item

    def decode(self, value: Any, options: object) -> Image.Image:
        picture = image.read_image(value, getattr(options, "channel_order", "bgr"), dpi=_dpi_in(options))
        return picture.copy() if picture is value else picture  # User code may draw on it.

    def _pages_if_readable(self, item: Item) -> list[Item]:
        """Return a file's pages. Only its name tells that it may have some, so that no other file is opened yet."""
        if not isinstance(item.value, Path) or item.value.suffix.lower() not in documents.SUFFIXES:
            return []
        try:
            return self.pages_of(item, options=None)
        except InputError:  # The error comes again when the item is run, and then fails only that.
            return []

    def example(self) -> Image.Image:
        """Return smooth patches of colour, which move a network's outputs as a photo would."""
        patches = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
        return Image.fromarray(patches).resize((640, 480), Image.Resampling.BICUBIC)


class AudioReader(ItemReader):
    """An item is a recording. A user's code gets `(samples, rate)`, at the option `sample_rate` if it has one."""

    noun = "recordings"
    suffixes: tuple[str, ...] = audio.SUFFIXES

    def decode(self, value: Any, options: object) -> audio.Audio:
        return audio.read_audio(value, getattr(options, "sample_rate", None))

    def example(self) -> audio.Audio:
        """Return one second of a tone."""
        seconds = np.arange(_USUAL_SAMPLE_RATE, dtype=np.float32) / _USUAL_SAMPLE_RATE
        return audio.Audio(0.5 * np.sin(2 * np.pi * 440 * seconds), _USUAL_SAMPLE_RATE)


class TextColumns(StrictModel):
    prompt: RowPrompt | None = None
    text: str | None = None
    file: str | None = None


class TextReader(ItemReader):
    """An item is a text. Each argument of a command is one, or names a file or a folder of files that hold one."""

    noun = "text files"
    suffixes = TEXT_SUFFIXES
    columns: type[pydantic.BaseModel] = TextColumns
    text_columns: tuple[str, ...] = ("prompt", "text")

    def from_file(self, path: Path) -> str:
        return read_text_file(path)

    def from_arguments(self, arguments: Sequence[str]) -> list[Item]:
        items = []
        for number, argument in enumerate(arguments, 1):
            is_folder_name = is_folder(argument) and os.sep in argument  # A word may be a folder's name by chance.
            if names_a_file(argument) or is_folder_name:
                items += super().from_arguments([argument])
            else:
                items.append(Item(argument, argument, f"text-{number}"))
        return items

    def from_argument(self, argument: str) -> Any:
        return self.from_arguments([argument])[0].value

    def from_row(self, row: Mapping[str, Any], base: Path) -> Item:
        columns = [column for column in ("prompt", "text", "file") if column in row]
        if not columns:
            raise InputError("the row has no prompt")
        if len(columns) > 1:
            raise InputError(f"the row has both a {columns[0]} and a {columns[1]}. They mean the same, so give one.")
        return super().from_row(row, base) if columns == ["file"] else Item(row[columns[0]])

    def from_body(self, body: Body) -> Item:
        """Read the body as the text itself, or as JSON: a string, or an object with only `text`."""
        if not body.is_json:
            try:
                return Item(body.data.decode("utf-8-sig"))
            except UnicodeDecodeError:
                raise InputError("the body is not UTF-8 text") from None
        value = parse_json(body.data, "the body")
        if isinstance(value, dict) and list(value) == ["text"]:
            value = value["text"]
        if not isinstance(value, str):
            raise InputError('a JSON body must be a string, or {"text": "..."}')
        return Item(value)

    def decode(self, value: Any, options: object) -> str:
        if not isinstance(value, str):
            raise InputError(f"this task takes a text, got {type(value).__name__}")
        return value

    def example(self) -> str:
        return "A short sentence about rivers, railways and the town that lies between them."


class ArraysReader(ItemReader):
    """An item is a dict of arrays by name. Its file is an .npz."""

    noun = ".npz files"
    suffixes = (".npz",)
    mapping_is_graph_inputs = False

    def from_file(self, path: Path) -> dict[str, Array]:
        return read_arrays(path)

    def list_folder(self, folder: Path) -> list[Path]:
        """Return only the files at the top: unlike pictures, they are all read at once."""
        paths = sorted(folder.glob("*.npz"))
        if not paths:
            raise InputError(f"the folder {folder} has no {self.noun}")
        return paths

    def from_body(self, body: Body) -> Item:
        """Read the body as an .npz file, or as a JSON object of nested lists."""
        if body.data.startswith(b"PK"):
            return Item(_unpack_arrays(body))
        value = parse_json(body.data, "the body, which is not an .npz file,")
        if not isinstance(value, dict):
            raise InputError("a JSON body must be an object with a nested list of numbers for each array")
        return Item({name: _array_from_json(name, values) for name, values in value.items()})

    def decode(self, value: Any, options: object) -> dict[str, Array]:
        if isinstance(value, str | os.PathLike):
            return read_arrays(Path(value))
        if not isinstance(value, Mapping):
            raise InputError(f"this task takes a dict of arrays by name, got {type(value).__name__}")
        try:
            return {name: np.asarray(array) for name, array in value.items()}
        except ValueError as error:
            raise InputError(f"this task takes a dict of arrays by name: {error}") from None


class JsonReader(ItemReader):
    """An item is any JSON value. A row is an object of its columns, and an argument is a file or the JSON itself."""

    noun = ".json files"
    suffixes = (".json",)
    columns = None
    file_columns = ()
    mapping_is_graph_inputs = False

    def from_file(self, path: Path) -> Any:
        try:
            if path.stat().st_size > MAX_JSON_BYTES:
                raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES:,} bytes")
            return parse_json(path.read_bytes(), str(path))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error

    def from_arguments(self, arguments: Sequence[str]) -> list[Item]:
        items: list[Item] = []
        for number, argument in enumerate(arguments, 1):
            if is_file(argument) or is_folder(argument) or argument.lower().endswith(self.suffixes):
                items += super().from_arguments([argument])
            else:
                value = parse_json(argument, f"the argument {argument!r:.60}, which is not a file,")
                items.append(Item(value, argument, f"item-{number}"))
        return items

    def from_argument(self, argument: str) -> Any:
        return self.from_arguments([argument])[0].value

    def from_row(self, row: Mapping[str, Any], base: Path) -> Item:
        """Return the row itself. A row with only a `file` that ends in .json stands for that file's content."""
        if list(row) == ["file"] and str(row["file"]).lower().endswith(self.suffixes):
            return super().from_row(row, base)
        return Item(dict(row))

    def from_body(self, body: Body) -> Item:
        return Item(parse_json(body.data, "the body"))


READERS: Mapping[str, ItemReader] = {
    "image": ImageReader(),
    "text": TextReader(),
    "audio": AudioReader(),
    "arrays": ArraysReader(),
    "json": JsonReader(),
}


def parse_json(data: str | bytes, name: str) -> Any:
    """Return the value of some JSON. `name` is what an error calls it."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None


def _dpi_in(options: object) -> float:
    """Return the resolution at which a task with these options renders a PDF."""
    return getattr(options, "dpi", None) or documents.USUAL_DPI


def _array_from_json(name: str, values: object) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"the lists of {name!r:.60} differ in length") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name!r:.60} must hold only numbers")
    return array


def _unpack_arrays(body: Body) -> dict[str, Array]:
    """Read an .npz file, after checking how large its arrays are once they are decompressed."""
    try:
        with zipfile.ZipFile(io.BytesIO(body.data)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size <= body.max_tensor_bytes:
            with np.load(io.BytesIO(body.data), allow_pickle=False) as arrays:
                return dict(arrays)
    except Exception as error:  # zipfile, zlib and NumPy raise many types for a damaged file.
        raise InputError(f"the body is not a valid .npz file: {error}") from None
    raise InputError(
        f"the arrays are larger than the limit of {body.max_tensor_bytes:,} bytes (serve.max_tensor_bytes)"
    )
