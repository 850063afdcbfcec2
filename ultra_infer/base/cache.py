"""The cache: folders that are keyed by content, appear atomically, and are evicted by last use.

An entry is `ROOT/KIND/KEY/`. Its manifest, written last, has each file's size, date and SHA-256.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import logging
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from ultra_infer.base.errors import ConfigError, ModelError
from ultra_infer.base.files import replacing

logger = logging.getLogger(__name__)

MANIFEST = ".manifest.json"
DEFAULT_LIMIT_GB = 20.0
_KEY = re.compile(r"[0-9a-f]{32}")
_QUICK_TO_HASH = 2**20


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    path: Path
    label: str
    size: int
    last_used: float


class Cache:
    """`ULTRA_INFER_CACHE` moves it, and `ULTRA_INFER_CACHE_LIMIT` bounds it, in gigabytes.

    A key is any value that JSON can hold; other objects in it count by their `repr`.
    With `rebuild=False`, a missing entry is an error where it would have been built.
    """

    def __init__(self, *, rebuild: bool = True) -> None:
        root = os.environ.get("ULTRA_INFER_CACHE") or platformdirs.user_cache_dir("ultra-infer")
        self.root = Path(root).expanduser().absolute()
        self.limit = _limit_in_bytes()
        self.rebuild = rebuild

    def find(self, kind: str, key: object) -> Path | None:
        """The entry's folder, if it is there and whole."""
        for root in (self.root, *_spare_roots):
            folder = root / kind / _name(key)
            if _is_whole(folder):
                with contextlib.suppress(OSError):
                    os.utime(folder / MANIFEST)
                return folder
        return None

    def folder(self, kind: str, key: object, build: Callable[[Path], object], label: str = "") -> Path:
        """The entry's folder. If it is missing or damaged, one process has `build` fill it; others wait."""
        if found := self.find(kind, key):
            return found
        self.refuse_if_prepared(f"what these settings need for {label or 'this model'}")
        root = self.root if self.writable else _spare_root(self.root)
        folder = root / kind / _name(key)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _lock(folder):
            if not _is_whole(folder):
                _fill(folder, build, label)
        self._evict(keep=folder)
        return folder

    def read(self, kind: str, key: object) -> Any:
        """A small value stored by `write`, or None."""
        folder = self.find(kind, key)
        with contextlib.suppress(OSError):  # Another process may be evicting it.
            return folder and json.loads((folder / "value.json").read_bytes())
        return None

    def write(self, kind: str, key: object, value: object, label: str = "") -> None:
        """Stores a small value, replacing the last. Does nothing where the cache cannot be written."""
        folder = self.root / kind / _name(key)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _lock(folder):
                _fill(folder, lambda new: (new / "value.json").write_text(json.dumps(value)), label)
        except OSError as error:
            logger.debug("could not write %s: %s", folder, error)

    def discard(self, kind: str, key: object) -> None:
        """Drops an entry that is whole, but that its reader cannot use."""
        _remove(self.root / kind / _name(key))

    def digest(self, path: Path) -> str:
        """The SHA-256 of a file. A large file is read again only after it has changed."""
        stat = path.stat()
        if path.parent.parent.parent == self.root:
            listed = _manifest(path.parent).get("files", {}).get(path.name)
            if listed and _is_untouched(stat, listed):
                return str(listed["sha256"])
        if stat.st_size < _QUICK_TO_HASH:
            return _sha256(path)
        # The change time cannot be set back, so it gives away a file replaced under its old size and date.
        identity = [stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        where = str(path.resolve())
        known = self.read("digests", where)
        if known and known["identity"] == identity:
            return str(known["sha256"])
        # A write within one tick of the file system's clock would leave the identity as it is.
        tick = 2 * 10**9 if stat.st_ctime_ns % 10**9 == 0 else 2 * 10**7
        settled = time.time_ns() - stat.st_ctime_ns > tick
        digest = _sha256(path)
        if settled:
            self.write("digests", where, {"identity": identity, "sha256": digest}, path.name)
        return digest

    def refuse_if_prepared(self, what: str) -> None:
        if not self.rebuild:
            raise ModelError(
                f"{what} is not in the cache at {self.root}, and rebuilding is switched off. "
                "Run `ultra-infer prepare` with the same settings on this kind of machine."
            )

    @property
    def writable(self) -> bool:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.root):
                return True
        except OSError:
            return False

    def entries(self) -> list[CacheEntry]:
        """All entries, the most recently used first."""
        found = []
        for path in self.root.glob(f"*/*/{MANIFEST}"):
            folder, manifest = path.parent, _manifest(path.parent)
            if _KEY.fullmatch(folder.name):
                size = sum(file["size"] for file in manifest.get("files", {}).values())
                with contextlib.suppress(OSError):
                    used = path.stat().st_mtime
                    found.append(CacheEntry(folder.parent.name, folder, manifest.get("label", ""), size, used))
        return sorted(found, key=lambda entry: -entry.last_used)

    def clear(self) -> None:
        """Removes every entry, and nothing else that the folder may hold."""
        for entry in self.entries():
            _remove(entry.path)
        self._remove_abandoned()

    def _evict(self, keep: Path) -> None:
        self._remove_abandoned()
        entries = self.entries()
        excess = sum(entry.size for entry in entries) - self.limit
        # Small values, such as verdicts, cost time to make again and free no room: they go last.
        for entry in sorted(entries, key=lambda entry: (entry.size < 4096, entry.last_used)):
            if excess > 0 and entry.path != keep and _remove(entry.path):
                excess -= entry.size

    def _remove_abandoned(self) -> None:
        """Removes what killed builds left. A live build holds its lock."""
        for partial in self.root.glob("*/*.partial"):
            if _KEY.fullmatch(partial.stem):
                _remove(partial)


def _limit_in_bytes() -> int:
    text = os.environ.get("ULTRA_INFER_CACHE_LIMIT") or str(DEFAULT_LIMIT_GB)
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise ConfigError(f"ULTRA_INFER_CACHE_LIMIT must be a number of gigabytes, such as 20; got {text!r}")


def _name(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True, default=repr).encode()).hexdigest()[:32]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _lock(folder: Path, timeout: float = -1) -> filelock.BaseFileLock:
    return filelock.FileLock(folder.with_suffix(".lock"), timeout=timeout)


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) else {}


def _is_untouched(stat: os.stat_result, listed: dict[str, Any]) -> bool:
    return (stat.st_size, stat.st_mtime) == (listed["size"], listed["mtime"])


def _is_whole(folder: Path) -> bool:
    try:
        for name, listed in _manifest(folder)["files"].items():
            if not _is_untouched((folder / name).stat(), listed) and _sha256(folder / name) != listed["sha256"]:
                logger.warning("the cache entry %s is damaged", folder)
                return False
    except (OSError, KeyError):
        return False
    return True


def _fill(folder: Path, build: Callable[[Path], object], label: str) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        build(partial)
        # A whole second survives a container's layers, and one in the past shows up any later write.
        date = int(time.time()) - 10
        files = {}
        for path in sorted(path for path in partial.rglob("*") if path.is_file()):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            os.utime(path, (date, date))
            listed = {"size": path.stat().st_size, "mtime": date, "sha256": _sha256(path)}
            files[path.relative_to(partial).as_posix()] = listed
        with replacing(partial / MANIFEST) as manifest:
            manifest.write_text(json.dumps({"label": label, "files": files}))
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _remove(folder: Path) -> bool:
    try:
        with _lock(folder, timeout=0):
            shutil.rmtree(folder)
    except OSError:
        return False
    return True


_spare_roots: list[Path] = []


@functools.cache
def _spare_root(root: Path) -> Path:
    """A stand-in for a read-only cache, which lasts as long as this process."""
    try:
        spare = Path(tempfile.mkdtemp(prefix="ultra-infer-"))
    except OSError as error:
        raise ConfigError(
            f"neither the cache at {root} nor a temporary folder can be written. "
            "Run `ultra-infer prepare` beforehand, or point ULTRA_INFER_CACHE at a writable folder."
        ) from error
    logger.warning("the cache at %s cannot be written, so this work will be repeated at each start", root)
    owner = os.getpid()
    atexit.register(lambda: shutil.rmtree(spare, ignore_errors=True) if os.getpid() == owner else None)
    _spare_roots.append(spare)
    return spare
