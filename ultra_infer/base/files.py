"""Helpers that list the files in a folder, and that write a file atomically."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def files_under(
    folder: Path, suffixes: tuple[str, ...], on_skipped: Callable[[Path], object] = lambda path: None
) -> Iterator[Path]:
    """Yield the files at any depth below `folder` that have one of the lower-case `suffixes`. Links are followed.

    They come in no particular order, so that the listing of a huge folder is never held in memory. `on_skipped` gets
    every other file, each broken link, and each link back to a folder above it. Hidden names are passed over.
    """

    def walk(current: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        with os.scandir(current) as entries:
            for entry in entries:
                path = Path(entry.path)
                if entry.name.startswith("."):
                    continue
                if entry.name.lower().endswith(suffixes) and path.is_file():
                    yield path
                elif path.is_dir() and not _leads_back(path, above):
                    yield from walk(path, (*above, path.resolve()))
                else:
                    on_skipped(path)

    return walk(folder, (folder.resolve(),))


def _leads_back(folder: Path, above: tuple[Path, ...]) -> bool:
    """Tell whether a folder is, or holds, one of those that are being listed."""
    target = folder.resolve()
    return any(listed.is_relative_to(target) for listed in above)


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
