"""Writes the folder of a trace: a .npy file for each tensor, the graph's inputs, and the index."""

import json
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ultra_infer.base.errors import ConfigError
from ultra_infer.debug.records import INDEX, INPUTS, Trace
from ultra_infer.ir.arrays import storable, write_arrays
from ultra_infer.ir.tensor import Array

_UNSAFE_IN_FILE_NAME = re.compile(r'[/\\:*?"<>|\x00-\x1f\x7f]')
_LONGEST_NAME_BYTES = 120
_TRACE_FILE_NAME = re.compile(r"[0-9]{4,}_.*\.npy|index\.json|inputs\.npz|\.DS_Store", re.DOTALL)
"""This matches the files that a trace's folder may hold. macOS adds .DS_Store to a folder that has been viewed."""


def save_tensor(folder: Path, number: int, name: str, values: Array) -> str:
    """Save a tensor under its number and a safe form of its name, and return the file's name."""
    safe_name = _UNSAFE_IN_FILE_NAME.sub("_", name)
    # The cut may fall inside a character, whose remaining bytes are then dropped.
    short_name = safe_name.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore")
    file_name = f"{number:04d}_{short_name or 'unnamed'}.npy"
    np.save(folder / file_name, storable(values))
    return file_name


def save_index(folder: Path, trace: Trace, inputs: Mapping[str, Array]) -> None:
    """Save the graph's inputs, and the index that describes the trace."""
    write_arrays(folder / INPUTS, inputs)
    (folder / INDEX).write_text(json.dumps(trace.to_dict(), indent=1), encoding="utf-8")


@contextmanager
def replacing_trace(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files replace any earlier trace in `folder` if the block ends without an error.

    A folder that holds anything but a trace is refused, so that no other file is ever deleted.
    """
    old_files = list(folder.iterdir()) if folder.is_dir() else []
    if folder.is_file() or not _is_empty_or_trace(folder, old_files):
        raise ConfigError(f"{folder} holds something other than a trace. Give a new or empty folder.")

    scratch = folder / f".{uuid.uuid4().hex}"
    scratch.mkdir(parents=True)
    try:
        yield scratch
        # The old index is deleted first and the new one arrives last, so no index ever lists a missing file.
        for path in sorted(old_files, key=_is_index, reverse=True):
            path.unlink()
        for path in sorted(scratch.iterdir(), key=_is_index):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(scratch)


def _is_empty_or_trace(folder: Path, files: Sequence[Path]) -> bool:
    if not files:
        return True
    return all(_TRACE_FILE_NAME.fullmatch(path.name) for path in files) and (folder / INDEX).exists()


def _is_index(path: Path) -> bool:
    return path.name == INDEX
