"""From INPUT arguments to a task's items."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import InputError
from ultra_infer.ir.arrays import read_arrays
from ultra_infer.media.image import SUFFIXES, list_images
from ultra_infer.tools.batch.rows import ROWS_SUFFIXES


@dataclass(frozen=True)
class Item:
    name: str
    """As it is shown."""
    value: Any
    stem: str
    """The base of an output file's name."""


def read_items(takes: str, arguments: Sequence[str]) -> list[Item]:
    """`takes` is the task's kind of item. A folder stands for the files of that kind in it."""
    for text in arguments:
        if text.lower().endswith(ROWS_SUFFIXES) and os.path.isfile(text):  # noqa: PTH113
            raise InputError(f"{text} is a file of rows. Those go through `ultra-infer batch`.")
    if takes == "prompt":
        if not "".join(arguments).strip():
            raise InputError("the prompt is empty")
        return [Item(" ".join(arguments), _prompt(arguments), "answer")]
    if takes == "text":
        return [Item(text, text, f"text-{index}") for index, text in enumerate(arguments or [""], 1)]
    paths: list[Path] = []
    for path in map(Path, arguments):
        if not path.is_dir():
            paths.append(path)
        elif found := list_images(path) if takes == "image" else sorted(path.glob("*.npz")):
            paths += found
        else:
            raise InputError(f"the folder {path} has no {'images' if takes == 'image' else '.npz files'}")
    return [Item(str(path), path if takes == "image" else read_arrays(path), path.stem) for path in paths]


def _prompt(arguments: Sequence[str]) -> list[str | Path]:
    """An argument that ends like an image's name is one, if it is a file or has no space. The rest are words."""
    parts: list[str | Path] = []
    for text in arguments:
        if text.lower().endswith(SUFFIXES) and (" " not in text or os.path.isfile(text)):  # noqa: PTH113
            parts.append(Path(text))
        else:
            parts.append(f" {text}" if parts and isinstance(parts[-1], str) else text)
    return parts
