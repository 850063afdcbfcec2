"""Finding files, and writing one so that no reader ever sees half of it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def files_under(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """At any depth, in no order, and without holding a listing. Hidden ones are passed over."""
    with os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not entry.name.startswith(".")):
            if entry.is_dir(follow_symlinks=False):
                yield from files_under(Path(entry.path), suffixes)
            elif entry.name.lower().endswith(suffixes) and entry.is_file():
                yield Path(entry.path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path with the same suffix, which becomes `path` if the block ends without error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
