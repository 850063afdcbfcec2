"""The digests of the files that a row names, by which a resumed job sees that its inputs are still the same."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ultra_infer.base.cache_folder import file_sha256
from ultra_infer.tasks.items import ItemReader, is_file


def file_digests(fields: Mapping[str, Any], reader: ItemReader, base: Path) -> dict[str, str]:
    """Return the SHA-256 of each file that a row names and that can be read, by its column."""
    digests = {}
    for column in {*reader.file_columns, "file"} & fields.keys():
        path = base / str(fields[column])
        if is_file(str(path)):
            with contextlib.suppress(OSError):  # Running the row reports that.
                digests[column] = _digest_of_version(path, path.stat().st_ctime_ns)
    return digests


@functools.lru_cache(maxsize=8)
def _digest_of_version(path: Path, change_time: int) -> str:
    """This is cached because each page of a document is a row."""
    return file_sha256(path)
