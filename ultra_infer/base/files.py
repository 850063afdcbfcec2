"""Helpers that list the files in a folder, and that write a file atomically."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def files_under(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Yield the files at any depth below `folder` that have one of the lower-case `suffixes`.

    They come in no particular order, so that the listing of a huge folder is never held in memory. Hidden files,
    hidden folders and links to folders are skipped.
    """
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from files_under(Path(entry.path), suffixes)
            elif entry.name.lower().endswith(suffixes) and entry.is_file():
                yield Path(entry.path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically, so that no reader ever sees half of it.

    The block writes to the scratch path that is yielded, which has the same folder and suffix as `path`. It is renamed
    to `path` if the block ends without an error, and deleted otherwise.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
