"""One cache entry on the disk: how its folder is named, built, checked and removed.

An entry may have three paths, side by side:

    NAME/          the finished entry, with a manifest that has each file's size, date and SHA-256
    NAME.partial/  the entry while it is being built; it is renamed once the manifest is written
    NAME.lock      held by the process that builds or removes the entry
"""

import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import filelock

from ultra_infer.base.files import replacing

logger = logging.getLogger(__name__)

MANIFEST = ".manifest.json"
PARTIAL_SUFFIX = ".partial"

_NAME_LENGTH = 32
_NAME_PATTERN = re.compile(f"[0-9a-f]{{{_NAME_LENGTH}}}")
_BACKDATE_SECONDS = 10
_WAIT_FOREVER = -1


class FileRecord(TypedDict):
    """What a manifest stores about one file."""

    size: int
    mtime: int
    sha256: str


def name_for_key(key: object) -> str:
    """Return the name of the folder for a key. Objects that JSON cannot hold count by their `repr`."""
    key_text = json.dumps(key, sort_keys=True, default=repr)
    return hashlib.sha256(key_text.encode()).hexdigest()[:_NAME_LENGTH]


def is_entry_name(name: str) -> bool:
    """Return whether `name_for_key` could have made this name. Other folders are the user's, and are left alone."""
    return _NAME_PATTERN.fullmatch(name) is not None


def file_sha256(path: Path) -> str:
    """Read a file and return its SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def lock(folder: Path, timeout: float = _WAIT_FOREVER) -> filelock.BaseFileLock:
    """Return the lock that keeps other processes and threads from building or removing this entry."""
    return filelock.FileLock(folder.with_suffix(".lock"), timeout=timeout)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return an entry's manifest, or an empty dict if it is missing or damaged.

    A manifest has a 'label', and under 'files' a `FileRecord` for each relative path.
    """
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def recorded_sha256(path: Path, stat: os.stat_result) -> str | None:
    """Return a file's SHA-256 from the manifest beside it, or None if it is not listed or has been modified."""
    record = read_manifest(path.parent).get("files", {}).get(path.name)
    if record and _is_unmodified(stat, record):
        return str(record["sha256"])
    return None


def is_intact(folder: Path) -> bool:
    """Return whether the entry exists, and every file in its manifest still has the content that was recorded."""
    try:
        for name, record in read_manifest(folder)["files"].items():
            path = folder / name
            if _is_unmodified(path.stat(), record):
                continue
            # Copying the cache may change the dates, so only the content can show damage.
            if file_sha256(path) != record["sha256"]:
                logger.warning("the cache entry %s is damaged", folder)
                return False
    except (OSError, KeyError):
        return False
    return True


def build_atomically(folder: Path, build: Callable[[Path], object], label: str) -> None:
    """Have `build` fill a new folder, and put that in the place of `folder`. The caller holds the entry's lock."""
    partial = folder.with_suffix(PARTIAL_SUFFIX)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        _write_manifest(partial, label)
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def try_remove(folder: Path) -> bool:
    """Remove a finished or partial entry, unless its lock is held. Return whether it was removed."""
    try:
        with lock(folder, timeout=0):
            shutil.rmtree(folder)
    except OSError:  # This includes the lock's timeout.
        return False
    return True


def _is_unmodified(stat: os.stat_result, record: FileRecord) -> bool:
    return stat.st_size == record["size"] and stat.st_mtime == record["mtime"]


def _write_manifest(folder: Path, label: str) -> None:
    """Flush every file in the folder to the disk, give them all one date, and list them in the manifest."""
    # A date in whole seconds survives a container's layers, and a date in the past makes any later write visible.
    mtime = int(time.time()) - _BACKDATE_SECONDS
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    records: dict[str, FileRecord] = {}
    for path in paths:
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        os.utime(path, (mtime, mtime))
        relative_path = path.relative_to(folder).as_posix()
        records[relative_path] = FileRecord(size=path.stat().st_size, mtime=mtime, sha256=file_sha256(path))
    with replacing(folder / MANIFEST) as manifest:
        manifest.write_text(json.dumps({"label": label, "files": records}))
